//! Another Rust static library, with its own copy of Rust's runtime.

use std::panic;
use std::sync::atomic::{AtomicU32, Ordering};

static PANICS: AtomicU32 = AtomicU32::new(0);

#[unsafe(no_mangle)]
extern "C" fn neighbour_start() {
    panic::set_hook(Box::new(|_| _ = PANICS.fetch_add(1, Ordering::Relaxed)));
}

/// Panics, recovers, and returns how many panics its hook has seen.
#[unsafe(no_mangle)]
extern "C" fn neighbour_panic() -> u32 {
    panic::catch_unwind(|| panic!()).map_or_else(|_| PANICS.load(Ordering::Relaxed), |()| 0)
}
