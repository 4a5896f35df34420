//! A request's items, with those that it takes from stored responses.

use serde::Deserialize;
use serde_json::{Value, json};

use super::store::ResponseStore;
use crate::Result;
use crate::error::{Detail, error};
use crate::prefill::Scope;
use crate::protocol::fields::OneOrMany;
use crate::protocol::json::read;

pub struct Items {
    pub all: Vec<Value>,
    /// How many of them come from `previous_response_id`.
    pub inherited: usize,
}

#[derive(Deserialize)]
struct WireItems {
    previous_response_id: Option<String>,
    input: Option<OneOrMany<Value>>,
}

impl Items {
    /// `reserve` is shown each stored text before it is parsed.
    pub fn new(
        request: &Value,
        store: &ResponseStore,
        scope: Scope,
        mut reserve: impl FnMut(&str) -> Result<()>,
    ) -> Result<Self> {
        let WireItems { previous_response_id, input } = read("", request)?;
        let mut parse = |text: &str| -> Result<Vec<Value>> {
            reserve(text)?;
            serde_json::from_str(text)
                .map_err(|cause| error!(InvalidInput, "a stored response cannot be read: {cause}"))
        };

        let mut all = Vec::new();
        if let Some(id) = previous_response_id {
            let unknown = error!(
                InvalidInput,
                "Previous response with id '{id:.100}' not found. Only the latest are kept; send the whole input instead"
            );
            let stored = store.find(scope, &id).ok_or(unknown.with(Detail::UnknownResponse))?;
            all = parse(&stored.input)?;
            all.extend(parse(&stored.output)?);
        }
        let inherited = all.len();
        let input = match input.unwrap_or_default() {
            OneOrMany::Text(text) => vec![json!({"role": "user", "content": text})],
            items => items.into_vec(),
        };
        for (index, item) in input.into_iter().enumerate() {
            let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
            let Some(id) = item["id"].as_str().filter(|_| is_reference) else {
                all.push(item);
                continue;
            };
            let stored = id.split('_').nth(1).and_then(|response| store.find(scope, &format!("resp_{response}")));
            let output = stored.map(|stored| parse(&stored.output)).transpose()?.unwrap_or_default();
            let item = output.into_iter().find(|item| item["id"] == id);
            all.push(item.ok_or_else(|| error!(InvalidInput, "input[{index}]: no stored item has the id {id:.100}"))?);
        }
        Ok(Self { all, inherited })
    }
}
