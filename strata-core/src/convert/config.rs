//! A checkpoint's config.json. It notes which keys were read, so that [`options`](super::options) can judge the others.

use std::cell::RefCell;
use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Result;
use crate::error::{ensure, error};

/// No width or count of a real model comes near this, and a product of three such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;

pub struct Config {
    /// Those of `text_config` go before the others.
    values: Map<String, Value>,
    read: RefCell<HashSet<String>>,
}

impl Config {
    pub fn new(json: &Value) -> Self {
        let entries = [json, &json["text_config"]].into_iter().filter_map(Value::as_object).flatten();
        Self { values: entries.map(|(key, value)| (key.clone(), value.clone())).collect(), read: RefCell::default() }
    }

    /// Null if the key is absent. It does not count as read.
    pub fn peek(&self, key: &str) -> &Value {
        self.values.get(key).unwrap_or(&Value::Null)
    }

    pub fn unread(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.values.iter().filter(|(key, _)| !self.read.borrow().contains(*key))
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.read.borrow_mut().insert(key.into());
        serde_json::from_value(self.peek(key).clone()).map_err(|cause| error!(File, "{key}: {cause}"))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| error!(File, "it has no {key}"))
    }

    /// A count that is 0 if it is absent.
    pub fn count(&self, key: &str) -> Result<usize> {
        let count = self.optional(key)?.unwrap_or(0);
        ensure!(count <= MAX_SIZE, File, "{key} is {count}, and the limit is {MAX_SIZE}");
        Ok(count)
    }

    /// A width or a count that cannot be 0.
    pub fn size(&self, key: &str) -> Result<usize> {
        ensure!(self.require::<usize>(key)? > 0, File, "{key} is 0");
        self.count(key)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if self.peek(key).is_null() { Ok(default) } else { self.size(key) }
    }

    /// Refuses a key that is there with any other value.
    pub fn expect(&self, key: &str, expected: impl Into<Value>) -> Result<()> {
        let expected = expected.into();
        let value = self.optional(key)?.unwrap_or_else(|| expected.clone());
        let is_same = value == expected || value.is_number() && value.as_f64() == expected.as_f64();
        ensure!(is_same, File, "{key} is {:.200}, which is not supported", value.to_string());
        Ok(())
    }

    /// Whether each layer has the kind `special` in `layer_types`, and not full attention.
    pub fn layers_of_type(&self, special: &str, default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let layers = self.size("num_hidden_layers")?;
        let Some(kinds) = self.optional::<Vec<String>>("layer_types")? else {
            return Ok((0..layers).map(default).collect());
        };
        ensure!(kinds.len() == layers, File, "layer_types lists {} of {layers} layers", kinds.len());
        let is_special = |kind: &String| {
            ensure!(kind == special || kind == "full_attention", File, "the layer type {kind:.50} is not supported");
            Ok(kind == special)
        };
        kinds.iter().map(is_special).collect()
    }
}
