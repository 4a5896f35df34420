//! JSON laid out as by Python's `json.dumps`.

use std::io;

use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

/// The most bytes of a level's indentation, or of a separator.
pub const MAX_INDENT: usize = 16;

/// The options of `json.dumps` that bear on the text.
pub struct Style<'a> {
    pub indent: Option<&'a str>,
    pub item_separator: &'a str,
    pub key_separator: &'a str,
    /// The characters to write as `\uXXXX`, besides those that JSON demands.
    pub escapes: fn(char) -> bool,
}

/// One line, with a space after each comma and colon.
pub fn to_json(value: &Value) -> String {
    Style { indent: None, item_separator: ", ", key_separator: ": ", escapes: |_| false }.write(value)
}

impl Style<'_> {
    pub fn write(&self, value: &Value) -> String {
        let mut bytes = Vec::new();
        let formatter = Dumps { style: self, depth: 0, is_empty: true };
        value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter)).expect("writing to memory cannot fail");
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

struct Dumps<'a> {
    style: &'a Style<'a>,
    depth: usize,
    /// Whether the innermost list or object has no item so far.
    is_empty: bool,
}

impl Dumps<'_> {
    fn open<W: ?Sized + io::Write>(&mut self, writer: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.is_empty = true;
        writer.write_all(bracket)
    }

    fn close<W: ?Sized + io::Write>(&mut self, writer: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if !std::mem::take(&mut self.is_empty) {
            self.break_line(writer)?;
        }
        writer.write_all(bracket)
    }

    fn break_line<W: ?Sized + io::Write>(&self, writer: &mut W) -> io::Result<()> {
        self.style.indent.map_or(Ok(()), |indent| write!(writer, "\n{}", indent.repeat(self.depth)))
    }
}

impl Formatter for Dumps<'_> {
    fn begin_array<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.open(writer, b"[")
    }

    fn end_array<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.close(writer, b"]")
    }

    fn begin_object<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.open(writer, b"{")
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.close(writer, b"}")
    }

    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.is_empty = false;
        writer.write_all(if first { b"" } else { self.style.item_separator.as_bytes() })?;
        self.break_line(writer)
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.style.key_separator.as_bytes())
    }

    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        for piece in fragment.split_inclusive(self.style.escapes) {
            let plain = piece.strip_suffix(self.style.escapes).unwrap_or(piece);
            writer.write_all(plain.as_bytes())?;
            piece[plain.len()..].encode_utf16().try_for_each(|unit| write!(writer, "\\u{unit:04x}"))?;
        }
        Ok(())
    }
}
