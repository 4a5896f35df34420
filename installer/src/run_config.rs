//! `etc/strata.toml`: setup refreshes the values that it wrote itself, and leaves all else as the user has it.
//!
//! The table `[setup]` holds a fingerprint of each value as setup wrote it. One that no longer matches is the user's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use derive_more::Display;
use strata_core::Config;
use strata_core::files::read_run_config;
use toml_edit::{DocumentMut, Item, TableLike, Value};

use crate::detect::{Machine, System, Variables};
use crate::error::{refusal, require};
use crate::tree::KERNELS;
use crate::{files, os};

pub const CONFIG: &str = "etc/strata.toml";
const TEMPLATE: &str = include_str!("../templates/strata.toml");
pub const ENV: &str = "env.";

/// A value for the run config. Its reason becomes the comment after it.
#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    pub value: Value,
    pub reason: String,
}

impl Entry {
    pub fn new(key: &str, value: impl Into<Value>, reason: impl Into<String>) -> Self {
        Self { key: key.into(), value: value.into(), reason: reason.into() }
    }
}

/// Which part of setup wrote a value, shown as the key of its record. Each refreshes only its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
pub enum Writer {
    #[display("planned")]
    Plan,
    #[display("calibrated")]
    Calibration,
}

/// Keys under `[env]` are named `env.NAME` here.
#[derive(Clone, Display)]
#[display("{document}")]
pub struct RunConfig {
    pub path: PathBuf,
    prefix: PathBuf,
    document: DocumentMut,
    /// The document as it was read, if there was one.
    saved: Option<String>,
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.clone().decorated("", "").to_string(), str::to_owned)
}

/// `max_context` for `Max-Context` and `STRATA_MAX_CONTEXT` too, as the engine reads them.
fn plain_key(key: &str) -> String {
    key.trim_start_matches("STRATA_").to_lowercase().replace('-', "_")
}

fn fingerprint(value: &Value) -> String {
    files::cache_key([text_of(value)])[..6].into()
}

/// `text` with the line ends of an earlier file. If that had a byte order mark, it gets UTF-8's, without which Windows
/// PowerShell would read it in the local code page.
fn in_form_of(earlier: &[u8], text: &str) -> String {
    let mark = if earlier.first().is_some_and(|byte| !byte.is_ascii()) { "\u{feff}" } else { "" };
    let has_returns = strata_core::files::read_text_from(earlier, u64::MAX).is_ok_and(|text| text.contains("\r\n"));
    mark.to_owned() + &text.replace("\r\n", "\n").replace('\n', if has_returns { "\r\n" } else { "\n" })
}

/// The engine's built-in settings, whatever the environment says.
pub fn defaults() -> Config {
    let mut config = Config::new();
    config.ignore_environment();
    config
}

/// A setting's text as the TOML value that a person would write.
pub fn typed(text: &str) -> Value {
    let plain = text.parse::<Value>().ok().filter(|value| value.is_integer() || value.is_float() || value.is_bool());
    plain.unwrap_or_else(|| text.into())
}

impl RunConfig {
    /// Reads a prefix's config, or starts a new one. One that the engine would refuse is an error.
    pub fn open(prefix: &Path) -> Result<Self> {
        let path = files::join(prefix, CONFIG);
        if !path.exists() {
            return Ok(Self { path, prefix: prefix.into(), document: TEMPLATE.parse()?, saved: None });
        }
        Config::load(Some(&path))
            .map_err(|error| refusal!("{error}\nhint: correct the file, or delete it for a new one"))?;
        let document: DocumentMut = read_run_config(&path)?.parse()?;
        Ok(Self { path, prefix: prefix.into(), saved: Some(document.to_string()), document })
    }

    /// The config of an existing install, and the same as the engine reads it.
    pub fn installed(prefix: &Path) -> Result<(Self, Config)> {
        let config = Self::open(prefix)?;
        require!(config.saved.is_some(), "{} is missing\nhint: run strata-setup", config.path.display());
        let settings = Config::load(Some(&config.path))?;
        settings.settings()?;
        Ok((config, settings))
    }

    pub fn kernel_root(&self) -> PathBuf {
        self.paths("kernel_dir").pop().unwrap_or(files::join(&self.prefix, KERNELS))
    }

    /// Writes the file if it has changed, and says whether it had.
    pub fn save(&mut self) -> Result<bool> {
        let text = self.to_string();
        if self.saved.as_ref() == Some(&text) {
            return Ok(false);
        }
        match fs_err::read(&self.path) {
            Ok(earlier) => files::rewrite(&self.path, in_form_of(&earlier, &text).as_bytes())?,
            Err(_) => files::put(&self.path, text.as_bytes())?,
        }
        self.saved = Some(text);
        Ok(true)
    }

    fn value(&self, key: &str) -> Option<&Value> {
        match key.strip_prefix(ENV) {
            Some(name) => self.document.get("env")?.get(name)?.as_value(),
            None => self.document.get(&self.spelling(key))?.as_value(),
        }
    }

    pub fn number(&self, key: &str) -> Option<i64> {
        self.value(key)?.as_integer()
    }

    /// A setting's key as this file spells it.
    fn spelling(&self, key: &str) -> String {
        self.document.iter().map(|(own, _)| own).filter(|own| plain_key(own) == key).last().unwrap_or(key).to_owned()
    }

    fn variables(&self) -> impl Iterator<Item = (&str, &Item)> {
        self.document.get("env").and_then(Item::as_table_like).into_iter().flat_map(TableLike::iter)
    }

    /// The machine as an engine with this config finds it, or as it would if setup had not written to `[env]` yet.
    pub fn machine(&self, system: &System, with_planned: bool) -> Machine {
        let is_kept = |name: &str| with_planned || !self.is_written_by(Writer::Plan, &format!("{ENV}{name}"));
        let variables = self.variables().filter(|(name, _)| is_kept(name));
        let variables = variables.filter_map(|(name, item)| Some((name.into(), text_of(item.as_value()?))));
        Machine::detect(system, &self.paths("library_dirs"), &Variables(variables.collect()))
    }

    fn table(&mut self, name: &str) -> &mut dyn TableLike {
        let item = self.document.entry(name).or_insert_with(toml_edit::table);
        item.as_table_like_mut().expect("the engine accepts this name only for a table")
    }

    fn place(&mut self, key: &str) -> (&mut dyn TableLike, String) {
        let spelling = self.spelling(key);
        match key.strip_prefix(ENV) {
            Some(name) => (self.table("env"), name.to_owned()),
            None => (self.document.as_table_mut(), spelling),
        }
    }

    /// Something that setup remembers between runs.
    pub fn memo(&self, key: &str) -> Option<&str> {
        self.document.get("setup")?.get(key)?.as_str()
    }

    /// Remembers `text`, or with an empty one forgets.
    pub fn set_memo(&mut self, key: &str, text: &str) {
        match (self.memo(key).unwrap_or_default() == text, text) {
            (true, _) => {}
            (false, "") => drop(self.table("setup").remove(key)),
            (false, _) => drop(self.table("setup").insert(key, toml_edit::value(text))),
        }
    }

    fn record(&self, writer: Writer) -> BTreeMap<String, String> {
        let memo = self.memo(&writer.to_string()).unwrap_or_default();
        let pairs = memo.split(' ').filter_map(|pair| pair.split_once(':'));
        pairs.map(|(key, fingerprint)| (key.into(), fingerprint.into())).collect()
    }

    fn set_record(&mut self, writer: Writer, record: &BTreeMap<String, String>) {
        let pairs: Vec<_> = record.iter().map(|(key, fingerprint)| format!("{key}:{fingerprint}")).collect();
        self.set_memo(&writer.to_string(), &pairs.join(" "));
    }

    pub fn is_written_by(&self, writer: Writer, key: &str) -> bool {
        self.value(key).is_some_and(|value| self.record(writer).get(key) == Some(&fingerprint(value)))
    }

    /// Whether the user has given a setting or a variable its value.
    pub fn is_users(&self, key: &str) -> bool {
        let is_setups = [Writer::Plan, Writer::Calibration].iter().any(|&writer| self.is_written_by(writer, key));
        self.value(key).is_some() && !is_setups || self.users_settings().contains_key(key)
    }

    /// The settings that the user has added or changed, at the top or as `STRATA_*` under `[env]`.
    pub fn users_settings(&self) -> BTreeMap<String, String> {
        let is_users = |key: &str| ![Writer::Plan, Writer::Calibration].iter().any(|&by| self.is_written_by(by, key));
        let top = self.document.iter().filter(|(key, _)| *key != "version" && is_users(&plain_key(key)));
        let variables = self.variables().filter_map(|(name, item)| Some((name.strip_prefix("STRATA_")?, item)));
        top.chain(variables).filter_map(|(key, item)| Some((plain_key(key), text_of(item.as_value()?)))).collect()
    }

    /// The reason goes after the value, so that the lines above it are the user's to comment in.
    fn put(&mut self, Entry { key, value, reason }: &Entry) {
        if self.value(key).is_some_and(|present| text_of(present) == text_of(value)) {
            return;
        }
        let value = value.clone().decorated(" ", format!("  # {}", reason.replace(char::is_control, " ")));
        let (table, name) = self.place(key);
        *table.entry(&name).or_insert(Item::None) = Item::Value(value);
    }

    /// Removes a value. A comment above it moves to the end of the file.
    fn remove(&mut self, key: &str) {
        let (table, name) = self.place(key);
        let above = table.key(&name).and_then(|key| key.leaf_decor().prefix()?.as_str()).unwrap_or_default().to_owned();
        table.remove(&name);
        if above.contains('#') {
            self.document.set_trailing(format!("{}{above}", self.document.trailing().as_str().unwrap_or_default()));
        }
    }

    fn forget(&mut self, key: &str) {
        for writer in [Writer::Plan, Writer::Calibration] {
            let mut record = self.record(writer);
            record.remove(key);
            self.set_record(writer, &record);
        }
    }

    /// Writes a value that counts as the user's from now on.
    pub fn set_users(&mut self, entry: &Entry) {
        self.put(entry);
        self.forget(&entry.key);
    }

    /// Hands a key back to the plan, whoever has set or deleted it.
    pub fn release(&mut self, key: &str) {
        self.forget(key);
        let mut record = self.record(Writer::Plan);
        record.extend(self.value(key).map(|value| (key.to_owned(), fingerprint(value))));
        self.set_record(Writer::Plan, &record);
    }

    /// Makes `entries` all that `writer` has in the file, but for values that the user has changed or deleted.
    pub fn refresh(&mut self, writer: Writer, entries: &[Entry]) {
        let mut record = self.record(writer);
        for key in record.clone().into_keys().filter(|key| entries.iter().all(|entry| entry.key != *key)) {
            if self.is_written_by(writer, &key) {
                self.remove(&key);
            }
            record.remove(&key);
        }
        for entry in entries {
            let is_new = self.value(&entry.key).is_none() && !record.contains_key(&entry.key);
            // What was measured on this machine goes before what the plan expects of it.
            let takes_over = writer == Writer::Calibration && self.is_written_by(Writer::Plan, &entry.key);
            if is_new || takes_over || self.is_written_by(writer, &entry.key) {
                if takes_over {
                    self.forget(&entry.key);
                }
                self.put(entry);
                record.insert(entry.key.clone(), fingerprint(&entry.value));
            }
        }
        self.set_record(writer, &record);
    }

    /// Whether the file holds any value or comment line that setup did not write.
    pub fn has_edits(&self) -> bool {
        let is_own = |key: &str| self.is_written_by(Writer::Plan, key);
        !self.users_settings().is_empty()
            || !self.variables().all(|(name, _)| is_own(&format!("{ENV}{name}")))
            || self.to_string().lines().any(|line| line.starts_with('#') && !TEMPLATE.contains(line))
    }

    /// A setting that holds paths, with relative ones resolved as the engine does.
    pub fn paths(&self, key: &str) -> Vec<PathBuf> {
        let Some(value) = self.value(&format!("{ENV}STRATA_{}", key.to_uppercase())).or(self.value(key)) else {
            return Vec::new();
        };
        let texts: Vec<_> = match (value.as_array(), value.as_str()) {
            (Some(list), _) => list.iter().filter_map(Value::as_str).collect(),
            (_, Some(text)) if key == "library_dirs" => text.split(os::PATH_SEPARATOR).collect(),
            (_, text) => text.into_iter().collect(),
        };
        let base = self.path.parent().unwrap_or(&self.path);
        let resolve = |text: &str| {
            if text.starts_with('~') { files::typed_path(text.as_ref()).ok() } else { Some(files::join(base, text)) }
        };
        texts.into_iter().map(str::trim).filter(|text| !text.is_empty()).filter_map(resolve).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refreshed(prefix: &Path, entries: &[(&str, i64)]) -> String {
        let mut config = RunConfig::open(prefix).unwrap();
        let entries: Vec<_> = entries.iter().map(|&(key, value)| Entry::new(key, value, "why")).collect();
        config.refresh(Writer::Plan, &entries);
        config.save().unwrap();
        std::fs::read_to_string(config.path).unwrap()
    }

    #[test]
    fn a_refresh_keeps_edits_deletions_additions_and_comments() {
        let prefix = tempfile::tempdir().unwrap();
        let first = [("max_context", 1), ("gpu", 1), ("spec", 1), ("parallel", 1), ("env.A", 1), ("env.B", 1)];
        let edited = refreshed(prefix.path(), &first)
            .replace("max_context = 1", "threads = 3 # mine\nmax_context = 77")
            .replace("gpu = 1", "# about the card\ngpu = 1")
            .replace("spec = 1  # why\n", "")
            .replace("parallel = 1", "# about a value that goes\nparallel = 1")
            .replace("B = 1", "B = 5");
        std::fs::write(prefix.path().join(CONFIG), edited).unwrap();
        let text =
            refreshed(prefix.path(), &[("max_context", 2), ("gpu", 2), ("spec", 2), ("threads", 2), ("env.A", 2)]);
        for kept in
            ["threads = 3 # mine\nmax_context = 77", "# about the card\ngpu = 2", "A = 2", "B = 5", "# about a value"]
        {
            assert!(text.contains(kept), "{kept} is not in\n{text}");
        }
        assert!(!text.contains("spec =") && !text.contains("parallel ="), "{text}");
        let users = RunConfig::open(prefix.path()).unwrap().users_settings();
        assert_eq!(Vec::from_iter(users.keys()), ["max_context", "threads"]);
    }

    #[test]
    fn a_calibrated_value_replaces_the_plans_until_it_is_dropped() {
        let prefix = tempfile::tempdir().unwrap();
        let calibrated = |entries: &[Entry]| {
            let mut config = RunConfig::open(prefix.path()).unwrap();
            config.refresh(Writer::Calibration, entries);
            config.save().unwrap();
            refreshed(prefix.path(), &[("env.QUEUES", 2)])
        };
        assert!(calibrated(&[]).contains("QUEUES = 2"));
        assert!(calibrated(&[Entry::new("env.QUEUES", 4, "faster")]).contains("QUEUES = 4"));
        assert!(calibrated(&[]).contains("QUEUES = 2"));
    }

    #[test]
    fn a_key_in_another_spelling_is_still_the_users() {
        let prefix = tempfile::tempdir().unwrap();
        let own = "Model = 'm.gguf'\nmax-context = 77\n";
        files::put(&prefix.path().join(CONFIG), own.as_bytes()).unwrap();
        assert_eq!(refreshed(prefix.path(), &[("max_context", 2)]), own);
        let config = RunConfig::open(prefix.path()).unwrap();
        assert_eq!(config.users_settings()["max_context"], "77");
        assert_eq!(config.paths("model"), [prefix.path().join("etc/m.gguf")]);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same_and_keeps_its_line_ends() {
        let prefix = tempfile::tempdir().unwrap();
        let path = prefix.path().join(CONFIG);
        let [first, second] = [1, 2].map(|gpu| format!("# Zoë's\n{}", refreshed(prefix.path(), &[("gpu", gpu)])));
        for (mark, line_end, is_utf_16) in [("", "\r\n", false), ("\u{feff}", "\n", false), ("\u{feff}", "\r\n", true)]
        {
            let [first, second] = [&first, &second].map(|text| format!("{mark}{}", text.replace('\n', line_end)));
            let saved =
                if is_utf_16 { first.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { first.into_bytes() };
            std::fs::write(&path, &saved).unwrap();
            let mut config = RunConfig::open(prefix.path()).unwrap();
            config.refresh(Writer::Plan, &[Entry::new("gpu", 1, "why")]);
            assert!(!config.save().unwrap() && std::fs::read(&path).unwrap() == saved);
            assert_eq!(refreshed(prefix.path(), &[("gpu", 2)]), second);
        }
    }

    #[test]
    fn a_windows_path_pasted_between_double_quotes_stays_that_path() {
        let prefix = tempfile::tempdir().unwrap();
        files::put(&prefix.path().join(CONFIG), br#"model = "D:\new\tiny.gguf""#).unwrap();
        refreshed(prefix.path(), &[("gpu", 1)]);
        assert_eq!(RunConfig::open(prefix.path()).unwrap().users_settings()["model"], r"D:\new\tiny.gguf");
    }
}
