//! Text as people save it, flags as they type them, and JSON as their programs write it.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// UTF-8, or UTF-16 after a byte order mark, less that mark. What is neither becomes U+FFFD.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// All the text of a source: UTF-8, or UTF-16 after a byte order mark. More than `limit` bytes are an error.
pub fn read_text_from(source: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(limit.saturating_add(1)).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("it is longer than the limit of {limit} bytes"),
        ));
    }
    match UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into()),
        (_, encoding, true) => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("it is not valid {}; save it as UTF-8", encoding.name()),
        )),
    }
}

/// The text of a file, as [`read_text_from`] reads it.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    read_text_from(File::open(path)?, limit)
}

/// A yes or a no, in any of the ways that people write them.
pub fn parse_flag(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

/// Parses JSON, and also what JavaScript and Python write beyond it. Half of a surrogate pair, which is left when
/// they shorten a string, becomes U+FFFD. Python's `NaN` and `Infinity` become strings.
pub fn parse_json(text: &str) -> serde_json::Result<Value> {
    parse_json_as(text)
}

pub fn parse_json_as<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&standard_json(text)))
}

fn standard_json(text: &str) -> String {
    let code_unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut standard = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    while let Some(character) = rest.chars().next() {
        let mut length = character.len_utf8();
        let mut replacement = None;
        match (character, in_string) {
            ('"', _) => in_string = !in_string,
            ('\\', true) => match code_unit(rest) {
                Some(0xD800..0xDC00) if matches!(code_unit(&rest[6..]), Some(0xDC00..0xE000)) => length = 12,
                Some(0xD800..0xE000) => {
                    length = 6;
                    replacement = Some("\\ufffd");
                }
                _ => length += rest[1..].chars().next().map_or(0, char::len_utf8),
            },
            (_, false) => {
                let words = ["\"NaN\"", "\"Infinity\"", "\"-Infinity\""];
                replacement = words.into_iter().find(|word| rest.starts_with(word.trim_matches('"')));
                length = replacement.map_or(length, |word| word.len() - 2);
            }
            _ => {}
        }
        standard += replacement.unwrap_or(&rest[..length]);
        rest = &rest[length..];
    }
    standard
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_reads_the_same_as_notepad_and_powershell_save_it() {
        let text = "modèle = \"模型😀\"\r\n";
        let marked = format!("\u{feff}{text}");
        let [little, big] =
            [u16::to_le_bytes, u16::to_be_bytes].map(|order| Vec::from_iter(marked.encode_utf16().flat_map(order)));
        for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!((&*read_text_from(bytes, 100).unwrap(), &*decode_lossy(bytes)), (text, text));
        }
        assert!(read_text_from(&b"mod\xe8le"[..], 100).unwrap_err().to_string().contains("not valid UTF-8"));
        assert!(read_text_from(&little[..], 10).unwrap_err().to_string().contains("limit of 10 bytes"));
    }

    #[test]
    fn what_javascript_and_python_write_is_read() {
        let text = r#"{"\udc00": ["a\ud83d", "\uD83D\ud83d\ude00\ude00\n", "\\ud83d \" NaN é", NaN, -Infinity, -1]}"#;
        let expected = json!({"�": ["a�", "�😀�\n", "\\ud83d \" NaN é", "NaN", "-Infinity", -1]});
        assert_eq!(parse_json(text).unwrap(), expected);
        for broken in [r#""\ud83"#, r#""\é""#, r#""\ud83d\uéé""#, "\"\\", "Nan"] {
            assert!(parse_json(broken).is_err(), "{broken}");
        }
    }
}
