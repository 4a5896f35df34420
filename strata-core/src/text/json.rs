//! JSON laid out as by Python's `json.dumps`.

use std::io::{self, Write};

use serde_json::Value;

/// The most bytes of a level's indentation, or of a separator.
pub const MAX_INDENT: usize = 64;

/// The options of `json.dumps` that bear on the layout.
pub struct Style<'a> {
    pub indent: Option<&'a str>,
    pub item_separator: &'a str,
    pub key_separator: &'a str,
}

/// One line, with a space after each comma and colon.
pub fn to_json(value: &Value) -> String {
    Style { indent: None, item_separator: ", ", key_separator: ": " }.dump(value)
}

/// Python gives an exponent its sign, and at least two digits.
pub fn float_repr(value: f64) -> String {
    let text = format!("{value:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

impl Style<'_> {
    pub fn dump(&self, value: &Value) -> String {
        let mut bytes = Vec::new();
        self.write(&mut bytes, value, 0).expect("writing to memory cannot fail");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn write(&self, out: &mut Vec<u8>, value: &Value, depth: usize) -> io::Result<()> {
        let ([open, close], items): (_, &mut dyn Iterator<Item = _>) = match value {
            Value::Array(items) if !items.is_empty() => (["[", "]"], &mut items.iter().map(|item| (None, item))),
            Value::Object(fields) if !fields.is_empty() => {
                (["{", "}"], &mut fields.iter().map(|(key, item)| (Some(key), item)))
            }
            Value::Number(number) if let Some(float) = number.as_f64().filter(|_| number.is_f64()) => {
                return out.write_all(float_repr(float).as_bytes());
            }
            _ => return Ok(serde_json::to_writer(out, value)?),
        };
        let line_break = |depth| self.indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        for (index, (key, item)) in items.enumerate() {
            write!(out, "{}{}", if index == 0 { open } else { self.item_separator }, line_break(depth + 1))?;
            if let Some(key) = key {
                serde_json::to_writer(&mut *out, key)?;
                out.extend(self.key_separator.as_bytes());
            }
            self.write(out, item, depth + 1)?;
        }
        write!(out, "{}{close}", line_break(depth))
    }
}
