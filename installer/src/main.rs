//! The `strata-setup` command.

fn main() {}
