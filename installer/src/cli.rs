//! The command line.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::error::{self, refusal};
use crate::files;
use crate::models::checkpoint::{self, WeightType};
use crate::models::hub::{self, Repository};
use crate::network::Network;
use crate::progress::Audience;

/// Installs Strata for this machine.
#[derive(Parser)]
#[command(name = "strata-setup", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Never use the network
    #[arg(long, global = true)]
    offline: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Convert a safetensors checkpoint to GGUF
    Convert {
        /// A hub name or a folder
        source: PathBuf,
        /// The GGUF file to write
        output: PathBuf,
        #[arg(long = "type", value_name = "TYPE", default_value = "q8_0", ignore_case = true)]
        weights: WeightType,
    },
}

pub fn main() -> ExitCode {
    let Arguments { command: Command::Convert { source, output, weights }, offline } = Arguments::parse();
    match convert(&source, &output, weights, &Network::new(offline, Audience::Person)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            error::exit_status(&error).into()
        }
    }
}

fn convert(source: &Path, output: &Path, weights: WeightType, network: &Network) -> Result<()> {
    let mut folder = files::typed_path(source)?;
    if let Some(name) = source.to_str().filter(|name| !folder.exists() && hub::is_plain_path(name)) {
        let repository = Repository::new(name, network)?;
        let found = checkpoint::hub_files(&repository)?;
        folder = checkpoint::fetch(&repository, &found.ok_or_else(|| refusal!("{name} has no safetensors files"))?)?;
    }
    checkpoint::convert(&folder, &files::typed_path(output)?, weights, network.audience)
}
