//! Builds the simulator for Windows, whose tests cannot do that themselves.

fn main() {
    strata_sim::build_for_windows();
}
