//! The command line.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, value_parser};
use clap_complete::Shell;
use serde_json::json;
use strata_core::Precision;

use crate::build::{compiler, rtc};
use crate::detect::{System, runtime};
use crate::error::{self, require};
use crate::install::{self, Request, Setup, doctor, import, ship, uninstall, upkeep};
use crate::models::{self, Model, ModelFiles};
use crate::network::Network;
use crate::os::{self, service};
use crate::progress::Audience;
use crate::tune::{bench, calibrate, check, gemm, report};
use crate::{environment, files, prompt};

/// Installs Strata for this machine: detects, plans, builds, fetches a model and proves the result.
#[derive(Parser)]
#[command(name = "strata-setup", version)]
#[command(
    after_help = "Examples:\n  strata-setup\n  strata-setup --yes --model smollm2 --ask \"Why is the sky blue?\""
)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[arg(help = format!("Where to install [default: {}]", os::DEFAULT_PREFIX))]
    #[arg(long, global = true, value_name = "DIR", help_heading = "General")]
    prefix: Option<PathBuf>,
    #[command(flatten)]
    request: Request,
    /// Never use the network
    #[arg(long, global = true, help_heading = "General")]
    offline: bool,
    /// Read the system's files below this folder, as if it were the root
    #[arg(long, global = true, value_name = "DIR", help_heading = "General")]
    sysroot: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Show what an install would do, and change nothing
    #[command(after_help = example("plan --model qwen-q2_0 --set max_context=65536"))]
    Plan {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List the models that --model knows by name, and whether each is downloaded and fits
    #[command(after_help = example("models --json"))]
    Models {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Switch to another model, and fetch it if need be
    #[command(after_help = example("use smollm2"))]
    Use {
        /// As for --model
        name: String,
    },
    /// Delete a downloaded model
    #[command(after_help = example("remove granite"))]
    Remove {
        /// A name from `strata-setup models`, or a hub name
        name: String,
    },
    /// Print the path of a downloaded model, and that of its draft head if it has one
    #[command(after_help = example("locate smollm2"))]
    Locate {
        /// As for --model
        name: String,
        /// On a terminal, offer to fetch a model of the catalogue that is not here
        #[arg(long)]
        offer: bool,
    },
    /// Only fetch a model, and print its path
    #[command(after_help = example("download unsloth/Qwen3.5-9B-GGUF:Q4_K_M"))]
    Download {
        /// As for --model
        #[arg(required_unless_present = "model")]
        name: Option<String>,
        /// Print progress and the result as JSON lines
        #[arg(long)]
        json: bool,
    },
    /// Convert a safetensors checkpoint to GGUF
    #[command(after_help = example("convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --type f16"))]
    Convert {
        /// A hub name or a folder
        source: String,
        /// The GGUF file to write
        output: PathBuf,
        /// f16, q8_0 (8.5 bits a weight, nearly lossless) or q4_k (about 5 bits, with Q6_K where it matters most)
        #[arg(long = "type", value_name = "TYPE", default_value = "q8_0", value_parser = models::precision)]
        precision: Precision,
    },
    /// Install from a JSON run config of the original Strata
    #[command(after_help = example("import run.json"))]
    Import {
        /// The run config
        file: PathBuf,
    },
    /// Compare this card's arithmetic with the CPU's, and turn off what is wrong on it
    #[command(after_help = example("check --report check.txt"))]
    Check {
        /// Where to write the report
        #[arg(long, value_name = "FILE", default_value = "strata-check.txt")]
        report: PathBuf,
    },
    /// Find the fastest settings for this machine and model
    #[command(after_help = example("calibrate --tokens 256"))]
    Calibrate {
        /// The length of each timed answer
        #[arg(long, default_value_t = calibrate::USUAL_TOKENS, value_parser = value_parser!(u16).range(8..=4096))]
        tokens: u16,
    },
    /// Check and time this card, and write one file about it with no personal data
    #[command(after_help = example("report --out my-card.txt"))]
    Report {
        /// Where to write it
        #[arg(long, value_name = "FILE", default_value = "strata-report.txt")]
        out: PathBuf,
        /// The length of each timed answer
        #[arg(long, default_value_t = calibrate::USUAL_TOKENS, value_parser = value_parser!(u16).range(8..=4096))]
        tokens: u16,
    },
    #[command(about = service::ABOUT, after_help = example("service --remove"))]
    Service {
        /// Remove the service
        #[arg(long)]
        remove: bool,
    },
    /// Measure one part of the engine on this card
    #[command(subcommand)]
    #[command(after_help = example("tune gemm"))]
    Tune(Tune),
    /// Explain what is wrong with an install
    #[command(after_help = example("doctor --prefix ~/strata"))]
    Doctor,
    /// Remove what was installed
    #[command(after_help = example("uninstall --purge"))]
    Uninstall {
        /// Also remove cached builds, compilers and converted models
        #[arg(long)]
        purge: bool,
    },
    /// Build the kernels for --arch. It needs no such card
    #[command(after_help = example("kernels --arch gfx1201 --out kernels"))]
    Kernels {
        /// The modules go into a folder per architecture here, as `kernel_dir` expects
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Make a release archive with kernels for each --arch, or else with those that are installed
    #[command(after_help = example("package --arch sm_86,sm_89,gfx1100"))]
    Package {
        /// A .tar.gz or .zip file, or else a folder [default: a .tar.gz for Linux or a .zip for Windows, here]
        #[arg(long, value_name = "PATH")]
        out: Option<PathBuf>,
        /// Take the engine from this folder of cargo's, such as target/release, which may be built for the other system
        #[arg(long, value_name = "DIR")]
        binaries: Option<PathBuf>,
    },
    /// Print a shell's completions for this command
    #[command(after_help = example("completions zsh > ~/.zfunc/_strata-setup"))]
    Completions { shell: Shell },
    #[command(subcommand, hide = true)]
    Step(Step),
}

#[derive(Subcommand)]
enum Tune {
    /// Find this card's fastest kernels for the matmuls of prefill
    #[command(after_help = example("tune gemm --tokens 512,4096"))]
    Gemm(gemm::Options),
}

/// Work that setup gives to a child process. These are no part of its interface.
#[derive(Subcommand)]
pub enum Step {
    Cmake { generator: String, source: PathBuf, scratch: PathBuf, definitions: Vec<String> },
    Compile { library: PathBuf, source: PathBuf, output: PathBuf, flags: Vec<String> },
    ListRadeons { folder: PathBuf },
    Check { config: PathBuf, overrides: Vec<String> },
    Time { config: PathBuf, overrides: Vec<String> },
    TimeKernels { config: PathBuf, overrides: Vec<String> },
}

fn example(words: &str) -> String {
    format!("Example:\n  strata-setup {words}")
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // SAFETY: no thread has been started yet.
    unsafe { environment::unset_stale() };
    let is_asking = !arguments.request.yes && matches!(arguments.command, None | Some(Command::Uninstall { .. }));
    let status = match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            environment::blame(&format!("{error:#}")).inspect(|hint| eprintln!("hint: {hint}"));
            error::exit_status(&error).into()
        }
    };
    if is_asking && io::stdin().is_terminal() && os::is_console_own() {
        prompt::pause();
    }
    status
}

fn run(Arguments { command, prefix, mut request, offline, sysroot }: Arguments) -> Result<()> {
    let is_json = matches!(command, Some(Command::Download { json: true, .. }));
    let mut network = Network::new(offline, if is_json { Audience::Program } else { Audience::Person });
    network.may_ask = !request.yes && !is_json && io::stdin().is_terminal();
    network.trusts_cache = matches!(command, Some(Command::Plan { .. }));
    let system =
        System { root: sysroot.map(fs_err::canonicalize).transpose()?.map(|root| dunce::simplified(&root).into()) };
    let prefix = || prefix.as_deref().map_or_else(install::default_prefix, files::typed_path);
    let install =
        |request: &Request| Setup::new(request, &prefix()?, &system, &network)?.with_radeon_found()?.install();
    let Some(command) = command else { return install(&request) };
    match command {
        Command::Plan { json } => {
            let prefix = prefix()?;
            let setup = Setup::new(&request, &prefix, &system, &network)?;
            let plan = setup.plan()?;
            print(&if json { format!("{:#}\n", plan.json()) } else { plan.to_string() })
        }
        Command::Models { json } => {
            let models = Setup::new(&request, &prefix()?, &system, &network)?.models()?;
            print(&if json { format!("{:#}\n", serde_json::to_value(models)?) } else { upkeep::table(&models) })
        }
        Command::Use { name } => install(&Request { model: Some(name), ..request }),
        Command::Remove { name } => upkeep::remove(&name, &prefix()?, request.yes, &network),
        Command::Locate { name, offer } => print_model(upkeep::locate(&name, offer && network.may_ask, &network)?),
        Command::Download { name, .. } => {
            download(&name.or(request.model).unwrap_or_default(), request.mtp.as_deref(), &network)
        }
        Command::Convert { source, output, precision } => models::convert(&source, &output, precision, &network),
        Command::Import { file } => {
            let left_out = import::read(&files::typed_path(&file)?, &mut request)?;
            left_out.iter().for_each(|line| eprintln!("Not carried over: {line}"));
            install(&request)
        }
        Command::Check { report } => report::check(&prefix()?, &system, &files::typed_path(&report)?),
        Command::Calibrate { tokens } => calibrate::run(&prefix()?, tokens),
        Command::Report { out, tokens } => report::run(&prefix()?, &system, &files::typed_path(&out)?, tokens),
        Command::Service { remove: false } => service::install(&system, &prefix()?),
        Command::Service { remove: true } => {
            require!(service::remove(&system, &prefix()?)?, "no service is installed for {}", prefix()?.display());
            Ok(())
        }
        Command::Tune(Tune::Gemm(options)) => print(&gemm::command(&prefix()?, options)?),
        Command::Doctor => doctor::run(&prefix()?, &system),
        Command::Uninstall { purge } => uninstall::run(&prefix()?, &system, request.yes, purge),
        Command::Kernels { out } => print_paths(ship::kernels(&request, &files::typed_path(&out)?, &system, &network)?),
        Command::Package { out, binaries } => {
            let out = out.as_deref().map(files::typed_path).transpose()?;
            let binaries = binaries.as_deref().map(files::typed_path).transpose()?;
            print_paths([ship::package(request, out, binaries.as_deref(), &system, &network)?])
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "strata-setup", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Step(Step::Cmake { generator, source, scratch, definitions }) => {
            compiler::run_cmake(&generator, &source, &scratch, &definitions);
            Ok(())
        }
        Command::Step(Step::Compile { library, source, output, flags }) => {
            rtc::compile(&library, &source, &output, &flags)
        }
        Command::Step(Step::ListRadeons { folder }) => runtime::print_radeons(&folder),
        Command::Step(Step::Check { config, overrides }) => check::attempt(&config, &overrides),
        Command::Step(Step::Time { config, overrides }) => bench::serve(&config, &overrides),
        Command::Step(Step::TimeKernels { config, overrides }) => report::time_kernels(&config, &overrides),
    }
}

/// Writes a result. Unlike `print!`, it does not panic when the reader has gone.
fn print(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn print_paths(paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    paths.into_iter().try_for_each(|path| print(&format!("{}\n", path.display())))
}

fn print_model(ModelFiles { model, draft, encoder }: ModelFiles) -> Result<()> {
    print_paths([model].into_iter().chain(draft).chain(encoder))
}

fn download(name: &str, draft: Option<&str>, network: &Network) -> Result<()> {
    let event = |event: serde_json::Value| {
        if network.audience == Audience::Program { print(&format!("{event}\n")) } else { Ok(()) }
    };
    let fetched = Model::find(name, draft, network).and_then(|model| {
        event(json!({"event": "start", "total": model.summary.download_bytes}))?;
        model.fetch(network.audience)
    });
    let files =
        fetched.or_else(|error| event(json!({"event": "error", "message": format!("{error:#}")})).and(Err(error)))?;
    if network.audience == Audience::Program {
        return event(
            json!({"event": "done", "model": files::path_text(&files.model)?, "mtp": files.draft, "mmproj": files.encoder}),
        );
    }
    print_paths([files.model].into_iter().chain(files.draft))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_commands_help_has_its_own_options_first_and_an_example_that_parses() {
        let mut root = Arguments::command();
        root.build();
        for command in root.get_subcommands_mut().filter(|it| !it.is_hide_set() && it.get_name() != "help") {
            let help = command.render_help().to_string();
            let (_, options) = help.split_once("\nOptions:\n").expect(&help);
            let (own, _) = options.split_once("\n\n").expect(&help);
            assert!(!own.contains("--prefix") && !own.contains("--backend") && !own.contains("--compiler"), "{help}");
            let (_, example) = help.split_once("Example:\n").expect(&help);
            let words = Vec::from_iter(example.split_whitespace().take_while(|&word| word != ">"));
            assert!(words[1] == command.get_name() && Arguments::try_parse_from(words).is_ok(), "{help}");
        }
    }
}
