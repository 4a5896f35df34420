//! What is different on Windows. All that both systems do alike is tested on Linux.

mod install;
mod models;
mod plans;
