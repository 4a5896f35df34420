//! The methods of Python's strings, lists and dicts that `minijinja_contrib::pycompat` lacks or has only in part.

use minijinja::value::{Kwargs, Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::python::{Arguments, center, is_space, pad, split_lines};
use super::{cost, failure, size};

pub fn call(state: &mut State, subject: &Value, method: &str, given: &[Value]) -> Result<Value, Error> {
    if let Some(text) = subject.as_str()
        && let Some(result) = of_string(state, text, method, given)?
    {
        return Ok(result);
    }
    match (subject.kind(), method, given) {
        // Nothing can change a list or a dict.
        (ValueKind::Seq | ValueKind::Map, "copy", []) => Ok(subject.clone()),
        (ValueKind::Seq, "index", [wanted]) => {
            let index = subject.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| failure("the item is not in the list"))
        }
        _ => pycompat::unknown_method_callback(state, subject, method, given),
    }
}

fn of_string(state: &mut State, text: &str, method: &str, given: &[Value]) -> Result<Option<Value>, Error> {
    let bind = |names| Arguments::bind(given, names);
    let from_end = method.starts_with('r');
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => strip(text, bind(&["chars"])?.get("chars")?, method).into(),
        "split" | "rsplit" => {
            let arguments = bind(&["sep", "maxsplit"])?;
            let most = arguments.get::<i64>("maxsplit")?.and_then(|most| usize::try_from(most).ok());
            split(text, arguments.get("sep")?, most.map_or(usize::MAX, |most| most + 1), from_end)?
                .into_iter()
                .collect()
        }
        "splitlines" => split_lines(text, bind(&["keepends"])?.flag("keepends", false)).collect(),
        "partition" | "rpartition" => {
            let arguments = bind(&["sep"])?;
            let separator: &str = arguments.require("sep")?;
            let parts = match if from_end { text.rsplit_once(separator) } else { text.split_once(separator) } {
                Some((before, after)) => [before, separator, after],
                None if from_end => ["", "", text],
                None => [text, "", ""],
            };
            Tuple::from(Vec::from(parts.map(Value::from))).into()
        }
        "removeprefix" => text.strip_prefix(bind(&["prefix"])?.require::<&str>("prefix")?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(bind(&["suffix"])?.require::<&str>("suffix")?).unwrap_or(text).into(),
        "index" | "rindex" => search(state, text, method, &bind(&["sub", "start", "end"])?)?,
        "find" | "rfind" | "count" | "startswith" | "endswith" if given.len() > 1 => {
            search(state, text, method, &bind(&["sub", "start", "end"])?)?
        }
        "center" | "ljust" | "rjust" => {
            let arguments = bind(&["width", "fillchar"])?;
            let width = arguments.require("width")?;
            let fill = arguments.get("fillchar")?.unwrap_or(' ');
            match method {
                "center" => center(state, text, width, fill)?.into(),
                _ => pad(state, text, width, fill, |missing| if from_end { missing } else { 0 })?.into(),
            }
        }
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            let width = bind(&["width"])?.require::<i64>("width")?.saturating_sub(sign.len() as i64);
            [sign, &pad(state, digits, width, '0', |missing| missing)?].concat().into()
        }
        "expandtabs" => expand_tabs(state, text, bind(&["tabsize"])?.get("tabsize")?.unwrap_or(8))?.into(),
        "title" => recase(text, |previous, _| !previous.is_some_and(is_cased)).into(),
        "swapcase" => recase(text, |_, letter| letter.is_lowercase()).into(),
        "casefold" => text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect::<String>().into(),
        "istitle" => {
            (text.contains(is_cased) && recase(text, |previous, _| !previous.is_some_and(is_cased)) == text).into()
        }
        "isdecimal" => pycompat::unknown_method_callback(state, &text.into(), "isdigit", given)?,
        "isprintable" => {
            (!text.contains(|letter: char| letter.is_control() || letter != ' ' && is_space(letter))).into()
        }
        "isidentifier" => {
            let is_word = text.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
            (is_word && text.starts_with(|first: char| !first.is_numeric())).into()
        }
        "format_map" if let [fields] = given => {
            let field = |key: Value| Ok((key.to_string(), fields.get_item(&key)?));
            let keywords = [fields.try_iter()?.map(field).collect::<Result<Kwargs, Error>>()?.into()];
            cost::charge_call(state, "format", &text.into(), &keywords)?;
            pycompat::unknown_method_callback(state, &text.into(), "format", &keywords)?
        }
        _ => return Ok(None),
    }))
}

/// `method` says which ends.
pub fn strip<'a>(text: &'a str, characters: Option<&str>, method: &str) -> &'a str {
    let is_stripped = |character| characters.map_or(is_space(character), |listed| listed.contains(character));
    match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }
}

/// At most `most` parts, of which the last from that end holds the rest.
fn split<'a>(text: &'a str, separator: Option<&str>, most: usize, from_end: bool) -> Result<Vec<&'a str>, Error> {
    let mut parts: Vec<&str> = match separator {
        Some("") => return Err(failure("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(most, separator).collect(),
        Some(separator) => text.splitn(most, separator).collect(),
        None => {
            let mut parts = Vec::new();
            let mut rest = text;
            while let trimmed = strip(rest, None, if from_end { "rstrip" } else { "lstrip" })
                && !trimmed.is_empty()
            {
                let cut = match from_end {
                    true => trimmed.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
                    false => trimmed.split_once(is_space),
                };
                let word;
                (word, rest) = cut.filter(|_| parts.len() + 1 < most).unwrap_or((trimmed, ""));
                parts.push(word);
            }
            parts
        }
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// A search within the characters from `start` to `end`.
fn search(state: &mut State, text: &str, method: &str, arguments: &Arguments) -> Result<Value, Error> {
    let length = text.chars().count() as i64;
    let place = |name, default| {
        let index: i64 = arguments.get(name)?.unwrap_or(default);
        Ok::<_, Error>(if index < 0 { index + length } else { index }.clamp(0, length) as usize)
    };
    let start = place("start", 0)?;
    let part: String = text.chars().take(place("end", length)?).skip(start).collect();
    let sought = [arguments.require("sub")?];
    let found = pycompat::unknown_method_callback(state, &part.into(), &method.replace("index", "find"), &sought)?;
    match found.as_usize() {
        Some(index) if method.ends_with("find") || method.ends_with("index") => Ok((start + index).into()),
        None if method.ends_with("index") => Err(failure("the substring is not found")),
        _ => Ok(found),
    }
}

fn expand_tabs(state: &State, text: &str, tab: usize) -> Result<String, Error> {
    size::charge(state, text.matches('\t').count().saturating_mul(tab))?;
    let mut expanded = String::new();
    let mut column = 0;
    for character in text.chars() {
        let (shown, count) = if character == '\t' { (' ', tab - column % tab.max(1)) } else { (character, 1) };
        expanded.extend(std::iter::repeat_n(shown, count));
        column = if matches!(character, '\n' | '\r') { 0 } else { column + count };
    }
    Ok(expanded)
}

fn is_cased(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase()
}

/// `is_upper` is given each character after the one before it.
fn recase(text: &str, is_upper: impl Fn(Option<char>, char) -> bool) -> String {
    let mut recased = String::new();
    let mut previous = None;
    for letter in text.chars() {
        match is_upper(previous.replace(letter), letter) {
            true => recased.extend(letter.to_uppercase()),
            false => recased.extend(letter.to_lowercase()),
        }
    }
    recased
}
