//! Jinja's filters for HTML and URLs.

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};

use super::python::{Arguments, is_space, to_text};
use super::{add_filter, size};

pub fn register(environment: &mut Environment) {
    for name in ["escape", "e"] {
        add_filter(environment, name, &[], |_, value, _| Ok(Value::from_safe_string(escape_unless_safe(value))));
    }
    add_filter(environment, "forceescape", &[], |_, value, _| Ok(Value::from_safe_string(escape(&to_text(value)))));
    add_filter(environment, "striptags", &[], |_, value, _| Ok(minijinja_contrib::filters::striptags(to_text(value))));
    add_filter(environment, "xmlattr", &["autospace"], |_, dict, given| {
        let shown = pairs(dict)?.into_iter().filter(|[_, value]| !value.is_none() && !value.is_undefined());
        let attribute =
            |pair: [Value; 2]| format!(" {}=\"{}\"", escape_unless_safe(&pair[0]), escape_unless_safe(&pair[1]));
        let text: String = shown.map(attribute).collect();
        Ok(Value::from_safe_string(if given.flag("autospace", true) { text } else { text.trim_start().into() }))
    });
    add_filter(environment, "urlencode", &[], |_, value, _| {
        if !matches!(value.kind(), ValueKind::Map | ValueKind::Seq) {
            return Ok(percent_encode(value, "/"));
        }
        let field = |pair: [Value; 2]| pair.map(|part| percent_encode(&part, " ").replace(' ', "+")).join("=");
        Ok(Vec::from_iter(pairs(value)?.into_iter().map(field)).join("&"))
    });
    add_filter(environment, "urlize", &["trim_url_limit", "nofollow", "target", "rel"], urlize);
}

/// With the entities that MarkupSafe writes.
fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    entities.into_iter().fold(text.to_owned(), |text, (character, entity)| text.replace(character, entity))
}

pub fn escape_unless_safe(value: &Value) -> String {
    if value.is_safe() { value.to_string() } else { escape(&to_text(value)) }
}

/// The items of a dict, or of a list of pairs.
pub fn pairs(value: &Value) -> Result<Vec<[Value; 2]>, Error> {
    let pair = |item: Value| match value.kind() {
        ValueKind::Map => Ok([item.clone(), value.get_item(&item)?]),
        _ => Ok([item.get_item_by_index(0)?, item.get_item_by_index(1)?]),
    };
    value.try_iter()?.map(pair).collect()
}

fn percent_encode(value: &Value, kept: &str) -> String {
    let is_kept =
        |character: char| character.is_ascii_alphanumeric() || "_.-~".contains(character) || kept.contains(character);
    let encode = |byte: u8| if is_kept(byte.into()) { char::from(byte).into() } else { format!("%{byte:02X}") };
    to_text(value).bytes().map(encode).collect()
}

/// Makes a link of each word that starts like a web address.
fn urlize(state: &mut State, value: &Value, given: Arguments) -> Result<String, Error> {
    let mut relations = Vec::from_iter(given.get::<&str>("rel")?.unwrap_or_default().split_whitespace());
    relations.extend(given.flag("nofollow", false).then_some("nofollow").into_iter().chain(["noopener"]));
    relations.sort_unstable();
    relations.dedup();
    let target = given.get::<&str>("target")?.map(|target| format!(" target=\"{}\"", escape(target)));
    let attributes = format!(" rel=\"{}\"{}", escape(&relations.join(" ")), target.unwrap_or_default());
    let most = given.get("trim_url_limit")?.unwrap_or(usize::MAX);
    let mut linked = String::new();
    for word in escape_unless_safe(value).split_inclusive(is_space) {
        let rest = word.trim_start_matches('(');
        let address = rest.trim_end_matches(|last| is_space(last) || ".,)".contains(last));
        if !["http://", "https://", "www."].iter().any(|start| address.starts_with(start)) {
            linked += word;
            continue;
        }
        size::charge(state, size::ITEM_BYTES * 2 + attributes.len())?;
        let scheme = if address.starts_with("www.") { "https://" } else { "" };
        let dots = if address.chars().count() > most { "..." } else { "" };
        let link =
            format!("<a href=\"{scheme}{address}\"{attributes}>{address:.0$}{dots}</a>", most.min(u16::MAX.into()));
        linked.extend([&word[..word.len() - rest.len()], &link, &rest[address.len()..]]);
    }
    Ok(linked)
}
