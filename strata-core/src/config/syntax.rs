//! The kinds of value that a setting can have: how each is read from text and written back.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use derive_more::Display;

use crate::input::parse_flag;
use crate::os::{PATH_SEPARATOR, expand_home};

/// How one setting's value is spelled. It displays as what it accepts.
pub trait Syntax: std::fmt::Display {
    type Value;

    /// Reads trimmed text. Relative paths start at `base`.
    fn parse(&self, text: &str, base: &Path) -> Option<Self::Value>;
    fn show(&self, value: &Self::Value) -> String;

    fn has_paths(&self) -> bool {
        false
    }

    /// Completes "expected ...".
    fn expected(&self) -> String {
        self.to_string()
    }
}

#[derive(Display)]
#[display("true or false")]
pub struct Flag;

impl Syntax for Flag {
    type Value = bool;

    fn parse(&self, text: &str, _: &Path) -> Option<bool> {
        parse_flag(text)
    }

    fn show(&self, value: &bool) -> String {
        value.to_string()
    }
}

#[derive(Display)]
#[display("a whole number from {} to {}", _0.start(), _0.end())]
pub struct Whole(pub RangeInclusive<usize>);

impl Syntax for Whole {
    type Value = usize;

    fn parse(&self, text: &str, _: &Path) -> Option<usize> {
        text.strip_suffix(".0").unwrap_or(text).replace('_', "").parse().ok().filter(|value| self.0.contains(value))
    }

    fn show(&self, value: &usize) -> String {
        value.to_string()
    }
}

/// One number or more: `0,1` or `[0, 1]`.
#[derive(Display)]
#[display("{_0}, or a list of them")]
pub struct Numbers<S>(pub S);

impl<S: Syntax> Syntax for Numbers<S> {
    type Value = Vec<S::Value>;

    fn parse(&self, text: &str, base: &Path) -> Option<Self::Value> {
        text.trim_matches(['[', ']']).split([',', ':', ';']).map(|part| self.0.parse(part.trim(), base)).collect()
    }

    fn show(&self, value: &Self::Value) -> String {
        value.iter().map(|number| self.0.show(number)).collect::<Vec<_>>().join(",")
    }
}

#[derive(Display)]
#[display("a number from {} to {}", _0.start(), _0.end())]
pub struct Real(pub RangeInclusive<f32>);

impl Syntax for Real {
    type Value = f32;

    fn parse(&self, text: &str, _: &Path) -> Option<f32> {
        text.parse().ok().filter(|value| self.0.contains(value))
    }

    fn show(&self, value: &f32) -> String {
        value.to_string()
    }
}

/// Another syntax, or `auto`, which is `None`.
#[derive(Display)]
#[display("auto, or {_0}")]
pub struct Auto<S>(pub S);

impl<S: Syntax> Syntax for Auto<S> {
    type Value = Option<S::Value>;

    fn parse(&self, text: &str, base: &Path) -> Option<Self::Value> {
        if text.eq_ignore_ascii_case("auto") { Some(None) } else { self.0.parse(text, base).map(Some) }
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map_or_else(|| "auto".into(), |value| self.0.show(value))
    }
}

/// One of a few words.
#[derive(Display)]
#[display("one of {}", Vec::from_iter(_0.iter().map(|&(word, _)| word)).join(", "))]
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Syntax for Choice<T> {
    type Value = T;

    fn parse(&self, text: &str, _: &Path) -> Option<T> {
        self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|&(_, value)| value)
    }

    fn show(&self, value: &T) -> String {
        self.0.iter().find(|(_, other)| other == value).map_or("", |(word, _)| word).into()
    }
}

/// A file or folder. Empty text is `None`.
#[derive(Display)]
#[display("a path")]
pub struct Location;

impl Syntax for Location {
    type Value = Option<PathBuf>;

    fn has_paths(&self) -> bool {
        true
    }

    fn parse(&self, text: &str, base: &Path) -> Option<Self::Value> {
        Some((!text.is_empty()).then(|| base.join(expand_home(text.as_ref()))))
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map(|path| path.display().to_string()).unwrap_or_default()
    }
}

/// Any text. Empty text is `None`.
#[derive(Display)]
#[display("{_0}")]
pub struct Text(pub &'static str);

impl Syntax for Text {
    type Value = Option<String>;

    fn parse(&self, text: &str, _: &Path) -> Option<Self::Value> {
        Some((!text.is_empty()).then(|| text.into()))
    }

    fn show(&self, value: &Self::Value) -> String {
        value.clone().unwrap_or_default()
    }
}

/// Files or folders as in `PATH`: with colons between them on Linux, and semicolons on Windows.
#[derive(Display)]
#[display("a list of {_0}")]
pub struct Paths(pub &'static str);

impl Syntax for Paths {
    type Value = Vec<PathBuf>;

    fn has_paths(&self) -> bool {
        true
    }

    fn parse(&self, text: &str, base: &Path) -> Option<Self::Value> {
        text.split(PATH_SEPARATOR).filter(|part| !part.is_empty()).map(|part| Location.parse(part, base)?).collect()
    }

    fn show(&self, value: &Self::Value) -> String {
        value.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(PATH_SEPARATOR)
    }
}

/// How many prompt tokens go through the model in one pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Prefill {
    /// As many as the backend finds best, up to this limit.
    Auto(usize),
    Fixed(usize),
}

impl Prefill {
    const MOST: usize = 32_768;
    const AUTO: usize = 8192;

    /// The most tokens in a pass.
    pub fn limit(self) -> usize {
        match self {
            Self::Auto(tokens) | Self::Fixed(tokens) => tokens,
        }
    }
}

#[derive(Display)]
#[display("auto, N or auto:N, with N from 1 to {}", Prefill::MOST)]
pub struct PrefillSyntax;

impl Syntax for PrefillSyntax {
    type Value = Prefill;

    fn parse(&self, text: &str, base: &Path) -> Option<Prefill> {
        let tokens = |text| Whole(1..=Prefill::MOST).parse(text, base);
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Prefill::Auto(Prefill::AUTO)),
            "0" => Some(Prefill::Fixed(1)),
            text => text
                .strip_prefix("auto:")
                .map_or_else(|| tokens(text).map(Prefill::Fixed), |limit| tokens(limit).map(Prefill::Auto)),
        }
    }

    fn show(&self, value: &Prefill) -> String {
        match *value {
            Prefill::Auto(Prefill::AUTO) => "auto".into(),
            Prefill::Auto(limit) => format!("auto:{limit}"),
            Prefill::Fixed(tokens) => tokens.to_string(),
        }
    }
}

/// A list that may be empty.
#[derive(Display)]
#[display("none, or {_0}")]
pub struct OrNone(pub Numbers<Whole>);

impl Syntax for OrNone {
    type Value = Vec<usize>;

    fn parse(&self, text: &str, base: &Path) -> Option<Vec<usize>> {
        let is_empty = ["", "[]", "none"].iter().any(|word| word.eq_ignore_ascii_case(text));
        if is_empty { Some(Vec::new()) } else { self.0.parse(text, base) }
    }

    fn show(&self, value: &Vec<usize>) -> String {
        if value.is_empty() { "none".into() } else { self.0.show(value) }
    }
}
