//! Settings, and the layers that they come from.
//!
//! Later wins: built-in default, architecture default, run config, its `[env]`, process environment, [`Config::set`].

mod architecture;
mod environment;
mod file;
mod original;
mod syntax;
mod table;

pub use architecture::Architecture;
pub use file::read_run_config;
pub(crate) use syntax::Prefill;
pub(crate) use table::{BackendChoice, KvChoice, Pooling, Settings, SimdChoice};

use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::error;
use crate::os::expand_home;
use table::TABLE;

const PREFIX: &str = "STRATA_";
/// Variables with our prefix that choose the config or speak to the installer or the server.
const OTHER_VARIABLES: &[&str] =
    &["STRATA_CONFIG", "STRATA_NVCC", "STRATA_ROCM_VERSION", "STRATA_API_KEY", "STRATA_API_KEYS"];

/// Where a setting's value came from. A later source wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// The built-in default.
    Default,
    /// The default for the GPU's architecture.
    Architecture,
    /// The run config.
    Config,
    /// The run config's `[env]` table.
    ConfigEnv,
    /// The process environment.
    Environment,
    /// [`Config::set`], which is `--set` on the command line.
    Set,
}

impl Source {
    /// The word that `strata settings` prints.
    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Architecture => "architecture",
            Self::Config => "config",
            Self::ConfigEnv => "config env",
            Self::Environment => "environment",
            Self::Set => "set",
        }
    }
}

/// What changing a setting can do to the text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Nothing: the bits are the same.
    Same,
    /// Sums are rounded differently, so the text may part at a near tie.
    Rounding,
    /// The computation is a different one.
    Lossy,
}

impl Effect {
    /// The word that `strata settings` prints.
    pub fn name(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Rounding => "rounding",
            Self::Lossy => "lossy",
        }
    }
}

/// One setting and its present value.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Setting {
    /// Its name in the run config and in [`Config::set`].
    pub key: &'static str,
    /// Its name in the environment.
    pub env: String,
    /// The value as text that [`Config::set`] accepts.
    pub value: String,
    /// What it can be set to, for people.
    pub accepts: String,
    /// Where the value came from.
    pub source: Source,
    /// What changing it can do to the text.
    pub output: Effect,
    /// What it does.
    pub help: &'static str,
}

/// A value for one row of the table, as its source spelled it.
#[derive(Debug, Clone)]
struct Assignment {
    row: usize,
    text: String,
    /// Where relative paths start.
    base: PathBuf,
    source: Source,
}

impl Assignment {
    fn apply(&self, settings: &mut Settings) -> Result<()> {
        let definition = &TABLE[self.row];
        (definition.assign)(settings, &self.text, &self.base).ok_or_else(|| {
            let from_variable = matches!(self.source, Source::ConfigEnv | Source::Environment);
            let name = if from_variable { variable_name(definition.key) } else { definition.key.into() };
            error!(Config, "{name} cannot be {:?}: expected {}", self.text, (definition.expected)())
        })?;
        settings.sources[self.row] = self.source;
        Ok(())
    }
}

/// The settings for an engine. They belong to that engine alone, never to the process.
#[derive(Debug, Clone)]
pub struct Config {
    path: Option<PathBuf>,
    assignments: Vec<Assignment>,
    environment: Vec<(String, String)>,
    server_options: Vec<(String, String)>,
    warnings: Vec<(Source, String)>,
    chat_template: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl Config {
    /// The defaults and the process's `STRATA_*` variables as they are now. It reads no file.
    pub fn new() -> Self {
        let mut config = Self {
            path: None,
            assignments: Vec::new(),
            environment: Vec::new(),
            server_options: Vec::new(),
            warnings: Vec::new(),
            chat_template: None,
        };
        let base = working_folder();
        for (name, value) in std::env::vars_os() {
            config.add_variable(&name.to_string_lossy(), &value.to_string_lossy(), &base, Source::Environment);
        }
        config
    }

    /// [`Config::new`] and a run config. Without a path it is the file in `STRATA_CONFIG`, else `../etc/strata.toml`
    /// beside the running program or library, else the default prefix's, else none.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let mut config = Self::new();
        if let Some(path) = path.map(Path::to_owned).or_else(file::find) {
            let path = working_folder().join(expand_home(&path));
            config.add_file(&path).map_err(|error| error.about(path.display()))?;
            config.path = Some(path);
        }
        Ok(config)
    }

    /// Sets one value, above every other source. On an error nothing changes.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.add_setting(key, value, &working_folder(), Source::Set)
    }

    /// Sets the Jinja source of a chat template, above the model's own and the setting `chat_template`.
    pub fn set_chat_template(&mut self, source: Option<&str>) {
        self.chat_template = source.map(str::to_owned);
    }

    pub(crate) fn chat_template(&self) -> Option<&str> {
        self.chat_template.as_deref()
    }

    /// Forgets whatever came from the process environment.
    pub fn ignore_environment(&mut self) {
        self.assignments.retain(|assignment| assignment.source != Source::Environment);
        self.warnings.retain(|&(source, _)| source != Source::Environment);
    }

    /// The run config that was read.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The run config's `[env]` table. Its `STRATA_*` entries already count as settings. The others speak to the GPU's
    /// runtime, and the host must put them into the process environment before the first engine opens.
    pub fn environment(&self) -> &[(String, String)] {
        &self.environment
    }

    /// The run config's `[serve]` table, with an entry for each item of a list. The engine makes no use of it.
    pub fn server_options(&self) -> &[(String, String)] {
        &self.server_options
    }

    /// Likely mistakes that are not errors, such as a misspelt variable. An engine logs them as it opens.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.warnings.iter().map(|(_, warning)| warning.as_str())
    }

    /// Every setting with its value, or the error for a bad value in the environment.
    pub fn settings(&self) -> Result<Vec<Setting>> {
        Ok(self.resolve()?.list())
    }

    /// One setting with its value.
    pub fn get(&self, key: &str) -> Result<Setting> {
        let key = normal_key(key);
        self.settings()?.into_iter().find(|setting| setting.key == key).ok_or_else(|| unknown_setting(&key))
    }

    pub(crate) fn resolve(&self) -> Result<Settings> {
        let mut layers: Vec<_> = self.assignments.iter().collect();
        layers.sort_by_key(|assignment| assignment.source);
        let (from_file, above) = layers.split_at(layers.partition_point(|layer| layer.source <= Source::ConfigEnv));
        let resolve = |file_layers: &[&Assignment], upper_layers: &[&Assignment]| {
            let mut settings = Settings::default();
            file_layers.iter().chain(upper_layers).try_for_each(|layer| layer.apply(&mut settings)).map(|()| settings)
        };

        let settings = resolve(from_file, above)?;
        let identity = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
        match resolve(from_file, &[])?.model.as_ref().map(identity) {
            Some(installed) if settings.model.as_ref().map(identity).as_ref() != Some(&installed) => {
                let general: Vec<_> = from_file.iter().copied().filter(|layer| !TABLE[layer.row].for_model).collect();
                resolve(&general, above)
            }
            _ => Ok(settings),
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let entries = file::read(path)?;
        let base = path.parent().unwrap_or(path);
        for (key, value) in &entries.settings {
            self.add_setting(key, value, base, Source::Config)?;
        }
        for (name, value) in &entries.environment {
            if let Some(assignment) = self.add_variable(name, value, base, Source::ConfigEnv) {
                assignment.apply(&mut Settings::default())?;
            } else if row_of(name).is_some() {
                // A line appended to the file lands under its last table.
                let warning = format!("{name} stands under [env] in {}, where it sets nothing", path.display());
                self.warnings.push((Source::ConfigEnv, warning));
            }
        }
        self.environment = entries.environment;
        self.server_options = entries.server;
        Ok(())
    }

    fn add_setting(&mut self, key: &str, value: &str, base: &Path, source: Source) -> Result<()> {
        let key = normal_key(key);
        let row = row_of(&key).ok_or_else(|| unknown_setting(&key))?;
        let assignment = Assignment { row, text: unquote(value).into(), base: base.into(), source };
        assignment.apply(&mut Settings::default())?;
        self.assignments.retain(|other| (other.row, other.source) != (row, source));
        self.assignments.push(assignment);
        Ok(())
    }

    /// Notes a variable if it is a setting. An empty one counts as unset.
    fn add_variable(&mut self, name: &str, value: &str, base: &Path, source: Source) -> Option<&Assignment> {
        let key = name.strip_prefix(PREFIX).filter(|_| !value.is_empty())?.to_ascii_lowercase();
        let Some(row) = row_of(&key) else {
            if !OTHER_VARIABLES.contains(&name) {
                let suggestion = || nearest_key(&key).map(|key| format!("did you mean {}?", variable_name(key)));
                let hint = original::explain(&key).or_else(suggestion).map(|hint| format!("; {hint}"));
                let warning = format!("{name} is not a setting and is ignored{}", hint.unwrap_or_default());
                self.warnings.push((source, warning));
            }
            return None;
        };
        self.assignments.push(Assignment { row, text: unquote(value).into(), base: base.into(), source });
        self.assignments.last()
    }
}

impl Settings {
    pub fn list(&self) -> Vec<Setting> {
        let settings = TABLE.iter().zip(&self.sources).map(|(row, &source)| Setting {
            key: row.key,
            env: variable_name(row.key),
            value: (row.show)(self),
            accepts: (row.expected)(),
            source,
            output: row.effect,
            help: row.help,
        });
        settings.collect()
    }
}

fn working_folder() -> PathBuf {
    std::env::current_dir().unwrap_or_default()
}

fn variable_name(key: &str) -> String {
    format!("{PREFIX}{}", key.to_ascii_uppercase())
}

/// `max_context` for `--max-context` and `STRATA_MAX_CONTEXT` too.
fn normal_key(key: &str) -> String {
    let key = key.trim().trim_start_matches('-');
    key.strip_prefix(PREFIX).unwrap_or(key).to_ascii_lowercase().replace('-', "_")
}

fn unquote(value: &str) -> &str {
    let value = value.trim();
    ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

fn row_of(key: &str) -> Option<usize> {
    TABLE.iter().position(|definition| definition.key == key)
}

fn nearest_key(key: &str) -> Option<&'static str> {
    let keys = TABLE.iter().map(|definition| definition.key);
    let likeness = |known: &str| {
        let is_part = key.len() >= 4 && known.contains(key);
        strsim::normalized_damerau_levenshtein(key, known).max(if is_part { 0.6 } else { 0.0 })
    };
    let alike = keys.map(|known| (known, likeness(known))).filter(|&(_, likeness)| likeness >= 0.5);
    alike.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(known, _)| known)
}

fn unknown_setting(key: &str) -> crate::Error {
    match (original::explain(key), nearest_key(key)) {
        (Some(explanation), _) => error!(Config, "{key} is not needed; {explanation}"),
        (None, Some(known)) => error!(Config, "unknown setting {key:?}; did you mean {known}?"),
        (None, None) => error!(Config, "unknown setting {key:?}; `strata settings` lists them"),
    }
}
