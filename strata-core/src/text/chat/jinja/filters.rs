//! The filters and tests of Jinja and of transformers that MiniJinja lacks, or that differ there.

use minijinja::value::{Kwargs, Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use minijinja_contrib::filters as contrib;

use super::python::{Arguments, center, code_units, is_float, is_space, repr, split_lines, to_text};
use super::{add_filter, cost, failure, methods, size};
use crate::text::chat::escape::ESCAPE;
use crate::text::json::{MAX_INDENT, Style};

type ByKeyword = fn(&State, Value, Kwargs) -> Result<Value, Error>;
type ByPosition = fn(&State, Value, usize, Option<Value>) -> Result<Value, Error>;

pub fn register(environment: &mut Environment) {
    // Jinja takes every argument by position or by keyword.
    let by_keyword: [(_, &[_], ByKeyword); 4] = [
        ("sort", &["reverse", "case_sensitive", "attribute"], filters::sort),
        ("min", &["case_sensitive", "attribute"], filters::min),
        ("max", &["case_sensitive", "attribute"], filters::max),
        ("unique", &["case_sensitive", "attribute"], filters::unique),
    ];
    for (name, names, filter) in by_keyword {
        add_filter(environment, name, names, move |state, value, given| {
            filter(state, value.clone(), given.into_keywords())
        });
    }
    let by_position: [(_, &[_], ByPosition); 2] =
        [("batch", &["linecount", "fill_with"], filters::batch), ("slice", &["slices", "fill_with"], filters::slice)];
    for (name, names, filter) in by_position {
        add_filter(environment, name, names, move |state, value, given| {
            let count: usize = given.require(names[0])?;
            cost::charge_call(state, name, value, &[count.into()])?;
            filter(state, value.clone(), count, given.get("fill_with")?)
        });
    }
    for name in ["default", "d"] {
        add_filter(environment, name, &["default_value", "boolean"], |_, value, given| {
            let is_missing = value.is_undefined() || given.flag("boolean", false) && !value.is_true();
            Ok(if is_missing { given.value("default_value").cloned().unwrap_or("".into()) } else { value.clone() })
        });
    }
    add_filter(environment, "int", &["default", "base"], |state, value, given| {
        let default = given.value("default").cloned().unwrap_or(0.into());
        filters::int(state, &trimmed(value), Some(default), given.get("base")?, Kwargs::from_iter::<[(&str, _); 0]>([]))
    });
    add_filter(environment, "float", &["default"], |state, value, given| {
        let default = given.value("default").cloned().unwrap_or(0.0.into());
        filters::float(state, &trimmed(value), Some(default), Kwargs::from_iter::<[(&str, _); 0]>([]))
    });
    add_filter(environment, "string", &[], |_, value, _| {
        Ok(if value.as_str().is_some() { value.clone() } else { to_text(value).into() })
    });
    let join = Value::from_function(filters::join);
    add_filter(environment, "join", &["d", "attribute"], move |state, value, given| {
        let as_text = |item: Value| if is_float(&item) { to_text(&item).into() } else { item };
        let items =
            if value.kind() == ValueKind::Seq { value.try_iter()?.map(as_text).collect() } else { value.clone() };
        join.call(state, &[items, given.into_keywords().into()])
    });
    add_filter(environment, "trim", &["chars"], |_, value, given| {
        Ok(Value::from(methods::strip(&to_text(value), given.get("chars")?, "strip")))
    });
    add_filter(environment, "center", &["width"], |state, value, given| {
        center(state, &to_text(value), given.get("width")?.unwrap_or(80), ' ')
    });
    add_filter(environment, "truncate", &["length", "killwords", "end", "leeway"], |state, value, given| {
        contrib::truncate(state, value, given.into_keywords())
    });
    add_filter(environment, "filesizeformat", &["binary"], |state, value, given| {
        let bytes = f64::try_from(state.apply_filter("float", std::slice::from_ref(value))?)?;
        Ok(contrib::filesizeformat(bytes, Some(given.flag("binary", false))))
    });
    add_filter(environment, "wordcount", &[], |_, value, _| {
        let is_gap = |character: char| !character.is_alphanumeric() && character != '_';
        Ok(to_text(value).split(is_gap).filter(|word| !word.is_empty()).count())
    });
    add_filter(environment, "pprint", &[], |_, value, _| Ok(repr(value, true)));
    add_filter(environment, "dictsort", &["case_sensitive", "by", "reverse"], dictsort);
    add_filter(environment, "indent", &["width", "first", "blank"], indent);
    add_filter(environment, "wordwrap", &["width", "break_long_words", "wrapstring", "break_on_hyphens"], wordwrap);
    add_filter(environment, "tojson", &["ensure_ascii", "indent", "separators", "sort_keys"], tojson);
    add_filter(environment, "random", &[], |_, items, _| {
        items.get_item_by_index(fastrand::usize(..items.len().unwrap_or(0).max(1)))
    });

    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined)
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("callable", |value: &Value| {
        value.kind() == ValueKind::Plain || size::is_of_type(value, "::Macro") || size::is_of_type(value, "::Loop")
    });
}

fn trimmed(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

/// A key that is kept from being a marker sorts as if it were not.
fn dictsort(state: &mut State, dict: &Value, given: Arguments) -> Result<Value, Error> {
    let pairs = dict.as_object().filter(|_| dict.kind() == ValueKind::Map).and_then(|dict| dict.try_iter_pairs());
    let mut pairs = Vec::from_iter(pairs.ok_or_else(|| failure("dictsort needs a dict"))?);
    size::charge(state, pairs.len() * size::ITEM_BYTES * pairs.len().max(1).ilog2() as usize)?;
    let by_value = given.get::<&str>("by")? == Some("value");
    pairs.sort_by_cached_key(|(key, value)| {
        let sorted = if by_value { value } else { key };
        match sorted.as_str().map(|text| text.replace(ESCAPE, "")) {
            Some(text) if given.flag("case_sensitive", false) => text.into(),
            Some(text) => text.to_lowercase().into(),
            None => sorted.clone(),
        }
    });
    if given.flag("reverse", false) {
        pairs.reverse();
    }
    Ok(pairs.into_iter().map(|(key, value)| Value::from(Tuple::from(vec![key, value]))).collect())
}

/// A string, or a number of spaces.
fn indentation(width: &Value, most: usize) -> Result<String, Error> {
    let length = width.as_str().map_or(width.as_usize().unwrap_or(0), str::len);
    if length > most {
        return Err(ErrorKind::OutOfFuel.into());
    }
    Ok(width.as_str().map_or_else(|| " ".repeat(length), str::to_owned))
}

fn indent(state: &mut State, value: &Value, given: Arguments) -> Result<String, Error> {
    let text = to_text(value) + "\n";
    let indentation = indentation(given.value("width").unwrap_or(&4.into()), u16::MAX.into())?;
    let mut indented = String::new();
    for (index, line) in split_lines(&text, false).enumerate() {
        let is_indented =
            if index == 0 { given.flag("first", false) } else { !line.is_empty() || given.flag("blank", false) };
        size::charge(state, size::ITEM_BYTES * 2 + indentation.len())?;
        indented.extend([if index == 0 { "" } else { "\n" }, if is_indented { &indentation } else { "" }, line]);
    }
    Ok(indented)
}

/// Fills each line in turn, as Python's `textwrap` does.
fn wordwrap(state: &mut State, value: &Value, given: Arguments) -> Result<String, Error> {
    let width = given.get::<usize>("width")?.unwrap_or(79).max(1);
    let line_end = given.get::<&str>("wrapstring")?.unwrap_or("\n");
    let breaks_at_hyphens = given.flag("break_on_hyphens", true);
    let is_boundary = |before: &char, after: &char| {
        is_space(*before) != is_space(*after) || breaks_at_hyphens && *before == '-' && after.is_alphabetic()
    };
    let text = to_text(value);
    size::charge(state, text.len().saturating_mul(size::ITEM_BYTES + line_end.len()))?;
    let mut lines = Vec::new();
    for paragraph in split_lines(&text, false).map(|line| Vec::from_iter(line.chars())) {
        let mut line = Vec::new();
        let mut wrapped = Vec::new();
        for mut chunk in paragraph.chunk_by(|before, after| !is_boundary(before, after)) {
            while line.len() + chunk.len() > width {
                let is_broken = chunk.len() > width && given.flag("break_long_words", true);
                let taken = if is_broken { width.saturating_sub(line.len()) } else { 0 };
                line.extend(chunk.split_off(..taken).unwrap_or_default());
                if line.is_empty() {
                    break;
                }
                wrapped.push(String::from_iter(std::mem::take(&mut line)));
            }
            if !(line.is_empty() && !wrapped.is_empty() && chunk.iter().copied().all(is_space)) {
                line.extend_from_slice(chunk);
            }
        }
        wrapped.extend((wrapped.is_empty() || !line.is_empty()).then(|| String::from_iter(line)));
        lines.extend(wrapped.iter().map(|line| line.trim_end_matches(is_space).to_owned()));
    }
    Ok(lines.join(line_end))
}

/// `json.dumps`, as in transformers. Jinja's own filter would escape `<`, `>`, `&` and `'` for HTML.
fn tojson(_: &mut State, value: &Value, given: Arguments) -> Result<String, Error> {
    let mut json = serde_json::to_value(value).map_err(failure)?;
    if given.flag("sort_keys", false) {
        json.sort_all_objects();
    }
    let indent = given.get::<&Value>("indent")?.map(|width| indentation(width, MAX_INDENT)).transpose()?;
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = given.get::<Vec<String>>("separators")?.unwrap_or(usual.into());
    let [item_separator, key_separator] = &separators[..] else { return Err(failure("tojson takes two separators")) };
    if separators.iter().any(|text| text.len() > MAX_INDENT) {
        return Err(ErrorKind::OutOfFuel.into());
    }
    let text = Style { indent: indent.as_deref(), item_separator, key_separator }.dump(&json);
    Ok(if given.flag("ensure_ascii", false) { as_ascii(&text) } else { text })
}

/// Spells all other characters of JSON as `\uXXXX`, but for the one that keeps a marker text.
fn as_ascii(json: &str) -> String {
    let mut ascii = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            ..='~' | ESCAPE => ascii.push(character),
            _ => ascii += &code_units(character),
        }
    }
    ascii
}
