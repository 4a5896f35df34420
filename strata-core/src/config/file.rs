//! The run config: where it is found and how its TOML is read.

use std::io;
use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item, Value};

use super::{TABLE, normal_key, original};
use crate::error::{ensure, error};
use crate::input::read_text;
use crate::{Result, os};

const VERSION: &str = "1";
const MOST_BYTES: u64 = 1 << 20;

/// A run config's entries as text, in the file's order.
#[derive(Default)]
pub struct Entries {
    pub settings: Vec<(String, String)>,
    pub environment: Vec<(String, String)>,
    pub server: Vec<(String, String)>,
}

/// The run config that applies when the caller names none.
pub fn find() -> Option<PathBuf> {
    if let Some(path) = std::env::var_os("STRATA_CONFIG").filter(|path| !path.is_empty()) {
        return Some(path.into());
    }
    let prefixes = [os::installed_prefix(), os::default_prefix()];
    prefixes.into_iter().flatten().map(|prefix| prefix.join("etc/strata.toml")).find(|path| path.is_file())
}

/// A run config as TOML. A Windows path that was pasted between double quotes gets the escapes that it lacks.
pub fn read_run_config(path: &Path) -> io::Result<String> {
    Ok(read_text(path, MOST_BYTES)?.split_inclusive('\n').map(escape_pasted_paths).collect())
}

fn escape_pasted_paths(line: &str) -> String {
    let key = line.split_once('=').map(|(key, _)| normal_key(key));
    let has_paths = TABLE.iter().any(|row| (row.has_paths)() && key.as_deref() == Some(row.key));
    let is_pasted = |text: &str| match text.as_bytes() {
        [drive, b':', b'\\', next, ..] => drive.is_ascii_alphabetic() && *next != b'\\',
        [b'\\', b'\\', next, rest @ ..] => *next != b'\\' && rest.contains(&b'\\') && !text[2..].contains(r"\\"),
        _ => false,
    };
    let parts = line.split('"').enumerate().map(|(index, text)| match has_paths && index % 2 == 1 && is_pasted(text) {
        true => text.replace('\\', r"\\"),
        false => text.into(),
    });
    Vec::from_iter(parts).join("\"")
}

pub fn read(path: &Path) -> Result<Entries> {
    let text = read_run_config(path).map_err(|cause| error!(Config, "cannot read the run config: {cause}"))?;
    let document: DocumentMut = text.parse().map_err(|cause| error!(Config, "{}", format!("{cause}").trim_end()))?;

    if let Some(version) = document.get("version") {
        let version = text_of("version", version)?;
        ensure!(version == VERSION, Config, "version is {version}, but this Strata reads only version {VERSION}");
    }
    let mut entries = Entries::default();
    for (key, item) in document.iter() {
        match (key, item.as_table_like()) {
            // `[setup]` is the installer's own record.
            ("version", _) | ("setup", Some(_)) => {}
            ("env", Some(variables)) => {
                for (name, item) in variables.iter() {
                    let value = text_of(name, item)?;
                    let usable = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
                    ensure!(usable, Config, "[env] {name:?} cannot be an environment variable");
                    entries.environment.push((name.into(), value));
                }
            }
            ("serve", Some(options)) => {
                for (name, item) in options.iter() {
                    let values = parts_of(name, item)?;
                    entries.server.extend(values.into_iter().map(|value| (normal_key(name), value)));
                }
            }
            (_, Some(_)) => {
                return Err(error!(Config, "unknown table [{key}]; settings go at the top, before [serve] and [env]"));
            }
            (_, None) => entries.settings.push((key.into(), text_of(key, item)?)),
        }
    }
    migrate(&mut entries);
    Ok(entries)
}

/// Brings what an earlier release stored up to date. The file itself stays as it is.
fn migrate(entries: &mut Entries) {
    // Release 0.1.0 took these keys with any value, and they changed nothing.
    entries.settings.retain(|(key, _)| original::explain(&normal_key(key)).is_none());
}

/// A value as it would be typed after `--set key=`.
fn text_of(key: &str, item: &Item) -> Result<String> {
    Ok(parts_of(key, item)?.join(os::PATH_SEPARATOR))
}

/// A list's items, or the one value.
fn parts_of(key: &str, item: &Item) -> Result<Vec<String>> {
    fn scalar(value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(text.value().clone()),
            Value::Integer(number) => Some(number.value().to_string()),
            Value::Float(number) => Some(number.value().to_string()),
            Value::Boolean(flag) => Some(flag.value().to_string()),
            _ => None,
        }
    }
    let parts = match item.as_array() {
        Some(list) => list.iter().map(scalar).collect(),
        None => item.as_value().and_then(scalar).map(|text| vec![text]),
    };
    parts.ok_or_else(|| error!(Config, "{key} must be a string, a number, a boolean or a list of them"))
}
