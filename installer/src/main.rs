//! The `strata-setup` command.

fn main() -> std::process::ExitCode {
    strata_setup::cli::main()
}
