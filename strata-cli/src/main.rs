//! The `strata` command. Results go to stdout, progress and logs to stderr.

mod answer;
mod bench;
mod chat;
mod console;
mod constraint;
mod facts;
mod model_name;
mod os;
mod piped;
mod run;
mod sampling;
mod score;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueHint};
use clap_complete::Shell;
use strata_core::{Config, Engine, Error, ErrorKind, Log, Result, Source};

/// Runs large mixture-of-experts models on one GPU plus RAM.
#[derive(Parser)]
#[command(name = "strata", version)]
#[command(after_help = "Examples:\n  strata chat\n  \
        strata serve --model smollm2\n\n\
        `strata-setup` lists, fetches, switches and removes models.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Answer one prompt or request
    #[command(after_help = "Examples:\n  strata run \"Why is the sky blue?\"\n  \
        git diff | strata run --temperature 0 \"Find the bug.\"")]
    Run(With<run::Arguments>),
    /// Talk with the model
    #[command(after_help = "Example:\n  strata chat --model smollm2 --system \"Answer briefly.\"")]
    Chat(With<chat::Arguments>),
    /// Serve a chat page, and the OpenAI and Anthropic APIs
    #[command(after_help = "Example:\n  strata serve --port 8080 --set parallel=4")]
    Serve(With<serve::Arguments>),
    /// Print the log-probabilities and perplexity of some token ids
    #[command(after_help = "Example:\n  strata tokenize < essay.txt | strata score --ids -")]
    Score(With<score::Arguments>),
    /// Print standard input as a JSON array of token ids
    #[command(after_help = "Example:\n  echo Hello | strata tokenize")]
    Tokenize(Options),
    /// Show where the model would run, how much memory it would take and whether that fits, without loading it
    #[command(after_help = "Example:\n  strata plan --set max_context=65536")]
    Plan(With<facts::Format>),
    /// List every setting with its value and where that came from
    #[command(after_help = "Example:\n  strata settings | grep expert")]
    Settings(With<facts::Format>),
    /// Measure prompt and decode speed
    #[command(after_help = "Example:\n  strata bench --prompt 256,4096 --compare spec=1,8")]
    Bench(With<bench::Arguments>),
    /// Print a shell's completions for this command
    #[command(
        after_help = "Examples:\n  strata completions bash > ~/.local/share/bash-completion/completions/strata\n  \
        strata completions fish > ~/.config/fish/completions/strata.fish"
    )]
    Completions { shell: Shell },
}

/// A command's own arguments, and the options that may also stand before its name.
#[derive(Args)]
struct With<A: Args> {
    #[command(flatten)]
    own: A,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
#[command(next_help_heading = "Engine")]
struct Options {
    /// The run config [default: $STRATA_CONFIG, else the installed one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The model, in place of the config's: a GGUF file, or a name that `strata-setup models` lists
    #[arg(long, value_name = "FILE|NAME", value_hint = ValueHint::FilePath)]
    model: Option<String>,
    /// Change a setting; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    set: Vec<(String, String)>,
    /// Also log details
    #[arg(long, short)]
    verbose: bool,
}

impl Options {
    /// With those that stand after the command's name.
    fn and(&self, after: Self) -> Self {
        Self {
            config: after.config.or(self.config.clone()),
            model: after.model.or(self.model.clone()),
            set: [self.set.clone(), after.set].concat(),
            verbose: self.verbose || after.verbose,
        }
    }
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

/// What every command starts from.
struct Context {
    config: Config,
    log: Log,
}

impl Context {
    fn new(options: &Options) -> Result<Self> {
        Self::without_model(options)?.with_model(options)
    }

    fn without_model(options: &Options) -> Result<Self> {
        let mut config = Config::load(options.config.as_deref())?;
        options.set.iter().try_for_each(|(key, value)| config.set(key, value))?;
        // SAFETY: the process has no other thread yet.
        unsafe { config.apply_environment() };
        Ok(Self { config, log: console::log(options.verbose) })
    }

    /// Applies `--model`, which yields to `--set model`.
    fn with_model(&self, options: &Options) -> Result<Self> {
        let mut config = self.config.clone();
        if let Some(model) = &options.model
            && config.get("model")?.source != Source::Set
        {
            model_name::choose(&mut config, model)?;
        }
        Ok(Self { config, log: self.log.clone() })
    }

    fn open(&self) -> Result<Engine> {
        self.open_unless(|| false)
    }

    fn open_unless(&self, is_cancelled: impl Fn() -> bool) -> Result<Engine> {
        Engine::open_with(&self.config, self.log.clone(), |done, total| {
            console::progress("Loading", done, total, console::size);
            !is_cancelled()
        })
    }
}

fn execute(matches: &ArgMatches) -> Result<()> {
    let Arguments { command, options: before } =
        Arguments::from_arg_matches(matches).unwrap_or_else(|error| error.exit());
    let context = |after| Context::new(&before.and(after));
    match command {
        Command::Run(With { own, options }) => run::run(&context(options)?, &own),
        Command::Chat(With { own, options }) => chat::chat(&context(options)?, &own),
        Command::Serve(With { options, .. }) => {
            let options = before.and(options);
            // Added models must not get the draft head that comes with a short name.
            let shared = Context::without_model(&options)?;
            let given = matches.subcommand_matches("serve").expect("it is the command");
            serve::serve(shared.with_model(&options)?, shared.config, given)
        }
        Command::Score(With { own, options }) => score::score(&context(options)?, &own),
        Command::Tokenize(options) => facts::tokenize(&context(options)?),
        Command::Plan(With { own, options }) => facts::plan(&context(options)?, &own),
        Command::Settings(With { own, options }) => facts::settings(&context(options)?, &own),
        Command::Bench(With { own, options }) => bench::bench(&context(options)?, &own),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "strata", &mut script);
            console::print(String::from_utf8_lossy(&script))
        }
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// What is wrong with a flag's value, without the usage.
fn complaint(error: &clap::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
}

fn main() -> ExitCode {
    match execute(&Arguments::command().get_matches()) {
        Err(error) if error.kind() != ErrorKind::Cancelled => {
            console::note(format_args!("error: {error}"));
            ExitCode::from(if error.kind().is_user_error() { 2 } else { 1 })
        }
        // A signal or a closed pipe asked for the end.
        _ => ExitCode::SUCCESS,
    }
}
