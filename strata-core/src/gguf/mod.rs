//! The GGUF container: a model's keys and tensors, in one file or split over several.

mod fingerprint;
mod header;
pub mod mistakes;
mod read_ahead;
mod rows;
mod scales;
mod snapshot;
mod split;
#[cfg(test)]
mod tests;
mod value;
mod writer;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

pub use fingerprint::Fingerprint;
use header::{Header, TensorEntry};
pub use read_ahead::ReadAhead;
pub use rows::{MappedRows, Rows, Shard};
pub use snapshot::Snapshot;
pub use value::{FromValue, Value};
pub use writer::Writer;

use crate::Result;
use crate::error::{ensure, error};

/// A tensor that lies whole within its file, in a format that Strata reads.
#[derive(Debug, Clone)]
pub struct Tensor {
    /// Fastest axis first, without trailing ones: a single value has an empty shape.
    pub shape: Vec<usize>,
    /// Every row; the experts of a stack come one after another.
    pub rows: Rows,
}

/// The headers of a model's files. No tensor data is read.
#[derive(Debug)]
pub struct Gguf {
    keys: HashMap<String, Value>,
    tensors: HashMap<String, (Arc<Shard>, TensorEntry)>,
    snapshots: Vec<Arc<Snapshot>>,
    /// These stand in for the files' own.
    replaced: HashMap<String, Tensor>,
}

impl Gguf {
    /// Opens a model, given its only file or any one of its shards.
    pub fn open(path: &Path) -> Result<Self> {
        let mut headers = split::gather(Header::read(path)?)?;
        let keys = std::mem::take(&mut headers[0].keys);
        let mut gguf = Self { keys, tensors: HashMap::new(), snapshots: Vec::new(), replaced: HashMap::new() };
        for Header { snapshot, tensors, .. } in headers {
            let path = snapshot.shard.path.display();
            for (name, entry) in tensors {
                ensure!(
                    !gguf.tensors.contains_key(&name),
                    File,
                    "{path}: the model already has a tensor named {name}, so a file is damaged or another model's; download it again"
                );
                gguf.tensors.insert(name, (snapshot.shard.clone(), entry));
            }
            gguf.snapshots.push(Arc::new(snapshot));
        }
        Ok(gguf)
    }

    /// The file that holds the keys: the first shard of a split model.
    pub fn path(&self) -> &Path {
        &self.snapshots[0].shard.path
    }

    /// One for each of the model's files.
    pub fn snapshots(&self) -> &[Arc<Snapshot>] {
        &self.snapshots
    }

    /// The RAM that the keys take, nearly all of it for the vocabulary.
    pub fn key_bytes(&self) -> usize {
        self.keys.values().map(Value::bytes).sum()
    }

    /// The name that the model gives itself, or else that of its file without the shard's number.
    pub fn name(&self) -> Result<String> {
        let file = self.path().file_name().unwrap_or_default().to_string_lossy();
        let count = self.get(split::COUNT_KEY)?;
        let endings = [split::suffix(0, count.unwrap_or(1)), ".gguf".into()];
        let stem = endings.iter().find_map(|ending| file.strip_suffix(ending)).unwrap_or(&file);
        Ok(self.get("general.name")?.unwrap_or_else(|| stem.to_owned()))
    }

    /// Every key, and the name of every tensor.
    #[cfg(test)]
    pub fn contents(&self) -> (&HashMap<String, Value>, impl Iterator<Item = &String>) {
        (&self.keys, self.tensors.keys())
    }

    pub fn keys(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.keys.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// Changes a key, but not the file.
    pub fn replace_key(&mut self, name: &str, value: Value) {
        self.keys.insert(name.into(), value);
    }

    /// Changes where a tensor is read, but not the file.
    pub fn replace_tensor(&mut self, name: &str, tensor: Tensor) {
        self.replaced.insert(name.into(), tensor);
    }

    /// Tells these files from others without reading them all. How text becomes tokens does not count.
    pub fn fingerprint(&self, hasher: &mut Fingerprint) {
        self.snapshots.iter().for_each(|file| file.fingerprint(hasher));
        let mut keys = Vec::from_iter(self.keys().filter(|(name, _)| !name.starts_with("tokenizer.")));
        keys.sort_unstable_by_key(|&(name, _)| name);
        let mut bytes = Vec::new();
        for (name, value) in keys {
            value::write_string(name, &mut bytes);
            value.write(&mut bytes);
        }
        hasher.add(bytes);
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn key_names(&self) -> impl Iterator<Item = &str> {
        self.keys.keys().map(String::as_str)
    }

    /// Whether a key is absent, zero, false or empty, or a list of such values.
    pub fn is_off(&self, key: &str) -> bool {
        self.keys.get(key).is_none_or(Value::is_off)
    }

    /// A key's value, or `None` if the file lacks the key. A value of another type is an error.
    pub fn get<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        value::lookup(&self.keys, key).map_err(|error| error.about(self.path().display()))
    }

    pub fn require<T: FromValue>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| error!(File, "{}: the key {key} is missing", self.path().display()))
    }

    /// A scale that [`Rows`] apply by themselves does not count as a tensor.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str).filter(|name| !self.is_implied(name))
    }

    /// The tensor of that name in any shard. One in a format that Strata does not read is an error.
    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        if let Some(tensor) = self.replaced.get(name) {
            return Ok(Some(tensor.clone()));
        }
        self.stored(name)?.filter(|_| !self.is_implied(name)).map(|tensor| self.with_scales(tensor)).transpose()
    }

    fn stored(&self, name: &str) -> Result<Option<Tensor>> {
        let Some((shard, entry)) = self.tensors.get(name) else { return Ok(None) };
        let format = entry.format().map_err(|error| error.about(format!("{}: tensor {name}", shard.path.display())))?;
        let columns = entry.shape.first().copied().unwrap_or(1);
        let count = entry.shape.iter().skip(1).product();
        let rows = Rows::new(shard.clone(), name, entry.offset, format, count, columns);
        Ok(Some(Tensor { shape: entry.shape.clone(), rows }))
    }
}
