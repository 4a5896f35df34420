//! Runs the real `strata-setup` on made-up machines, with made-up tools and a hub on the loopback address.

#[cfg(unix)]
mod cards;
#[cfg(unix)]
mod downloads;
#[cfg(unix)]
mod files;
#[cfg(unix)]
mod gpu;
#[cfg(unix)]
mod install;
#[cfg(unix)]
mod kernels;
#[cfg(unix)]
mod plans;
#[cfg(unix)]
mod release;
mod support;
#[cfg(unix)]
mod upkeep;
#[cfg(windows)]
mod windows;
