//! The C library as its users get it: laid out in a prefix by the installer, and called from C, C++ and Python.

#![cfg(unix)]

mod examples;
mod interface;
mod prefix;
mod programs;
