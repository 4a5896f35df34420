//! The arguments of a call in a history. Templates need an object, but a client replays whatever a model once wrote.

use serde_json::{Map, Value};

use crate::input::parse_json;

/// The object in `text`, even if it was cut off or encoded twice. Anything else is kept under the key `arguments`.
pub(super) fn as_object(text: &str) -> Map<String, Value> {
    let kept = |value| Map::from_iter([("arguments".to_owned(), value)]);
    match parse_json(text).or_else(|_| parse_json(&completed(text))) {
        _ if text.trim().is_empty() => Map::new(),
        Ok(Value::Object(arguments)) => arguments,
        Ok(Value::Null) => Map::new(),
        Ok(Value::String(inner)) if inner.starts_with('{') => as_object(&inner),
        Ok(other) => kept(other),
        Err(_) => kept(text.into()),
    }
}

/// Closes the string and the brackets that are open at the end.
fn completed(text: &str) -> String {
    let mut owed = Vec::new();
    let mut end = text.len();
    let mut characters = text.char_indices();
    while let Some((offset, character)) = characters.next() {
        match (character, owed.last() == Some(&'"')) {
            ('\\', true) => {
                let escaped = characters.next();
                if escaped.is_none_or(|(_, kind)| kind == 'u' && characters.nth(3).is_none()) {
                    end = offset;
                }
            }
            ('"', true) | ('}' | ']', false) => _ = owed.pop(),
            ('"', false) => owed.push('"'),
            ('{', false) => owed.push('}'),
            ('[', false) => owed.push(']'),
            _ => {}
        }
    }
    let text = if owed.last() == Some(&'"') { &text[..end] } else { text.trim_end().trim_end_matches(',') };
    text.chars().chain(owed.into_iter().rev()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_text_becomes_an_object_that_keeps_it() {
        for (text, expected) in [
            (" ", json!({})),
            ("null", json!({})),
            (r#"{"a": "Dear {Ro"#, json!({"a": "Dear {Ro"})),
            (r#"{"a": [{"b": 1}, "#, json!({"a": [{"b": 1}]})),
            (r#"{"a": "x\"#, json!({"a": "x"})),
            (r#"{"a": "x\ud83d\ude"#, json!({"a": "x�"})),
            (r#""{\"a\": 1}""#, json!({"a": 1})),
            ("[1]", json!({"arguments": [1]})),
            (r#"{"a": tr"#, json!({"arguments": r#"{"a": tr"#})),
            ("{'a': 1}", json!({"arguments": "{'a': 1}"})),
            ("{}{}", json!({"arguments": "{}{}"})),
        ] {
            assert_eq!(Value::from(as_object(text)), expected, "{text}");
        }
    }
}
