//! Runs the real `strata-setup` on made-up machines, with made-up tools and a hub on the loopback address.

#![cfg(unix)]

mod cards;
mod downloads;
mod files;
mod gpu;
mod install;
mod kernels;
mod plans;
mod release;
mod support;
mod upkeep;
