//! Writes GGUF files: first the keys and the list of tensors, then their data as a stream.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use super::header::{DEFAULT_ALIGNMENT, MAGIC, VERSION};
use super::value::{Value, write_string};
use crate::error::{ensure, error};
use crate::quant::Format;
use crate::{Error, Result};

const ALIGNMENT: usize = DEFAULT_ALIGNMENT as usize;

#[derive(Clone)]
struct Declared {
    name: String,
    shape: Vec<usize>,
    format: Format,
}

impl Declared {
    fn bytes(&self) -> usize {
        self.format.bytes(self.shape.iter().product())
    }
}

/// Collects a header. [`Writer::create`] writes it and returns the place for the tensors' data.
#[derive(Clone, Default)]
pub struct Writer {
    keys: Vec<(String, Value)>,
    tensors: Vec<Declared>,
}

impl Writer {
    /// Adds a key, or replaces its value.
    pub fn key(&mut self, name: impl Into<String>, value: impl Into<Value>) -> &mut Self {
        let name = name.into();
        self.keys.retain(|(other, _)| *other != name);
        self.keys.push((name, value.into()));
        self
    }

    /// Declares the next tensor. `shape` has the fastest axis first, a whole number of blocks long.
    pub fn tensor(&mut self, name: impl Into<String>, shape: &[usize], format: Format) -> &mut Self {
        self.tensors.push(Declared { name: name.into(), shape: shape.to_vec(), format });
        self
    }

    pub fn create(&self, path: &Path) -> Result<TensorData> {
        let file = File::create(path).map_err(|cause| unwritable(path, cause))?;
        let pending = self.tensors.iter().map(Declared::bytes).collect();
        let mut data = TensorData { path: path.to_owned(), output: BufWriter::new(file), position: 0, pending };
        data.put(&self.header())?;
        data.pad()?;
        Ok(data)
    }

    /// Writes `<stem>-00001-of-0000N.gguf` and its siblings, with as many tensors in each as `counts` says.
    /// `data` is that of all tensors, one after another.
    #[cfg(test)]
    pub fn write_split(&self, stem: &Path, counts: &[usize], mut data: &[u8]) -> Result<Vec<PathBuf>> {
        use super::split;

        let mut tensors = self.tensors.iter().cloned();
        let write_shard = |(index, &count): (usize, &usize)| {
            let keys = if index == 0 { self.keys.clone() } else { Vec::new() };
            let mut shard = Self { keys, tensors: tensors.by_ref().take(count).collect() };
            shard.key(split::INDEX_KEY, index as u16).key(split::COUNT_KEY, counts.len() as u16);
            shard.key(split::TENSORS_KEY, self.tensors.len() as i32);
            let (own, rest) = data.split_at(shard.tensors.iter().map(Declared::bytes).sum());
            data = rest;
            let path = split::shard_path(stem.as_os_str(), index, counts.len());
            let mut output = shard.create(&path)?;
            output.write(own)?;
            output.finish().map(|()| path)
        };
        counts.iter().enumerate().map(write_shard).collect()
    }

    fn header(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.extend(VERSION.to_le_bytes());
        out.extend((self.tensors.len() as u64).to_le_bytes());
        out.extend((self.keys.len() as u64).to_le_bytes());
        for (name, value) in &self.keys {
            write_string(name, &mut out);
            out.extend(value.type_id().to_le_bytes());
            value.write(&mut out);
        }
        let mut offset = 0;
        for tensor in &self.tensors {
            write_string(&tensor.name, &mut out);
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            out.extend(tensor.shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
            out.extend((tensor.format as u32).to_le_bytes());
            out.extend((offset as u64).to_le_bytes());
            offset += tensor.bytes().next_multiple_of(ALIGNMENT);
        }
        out
    }
}

/// Takes the tensors' bytes in the order declared, in pieces of any size, and pads between tensors.
pub struct TensorData {
    path: PathBuf,
    output: BufWriter<File>,
    position: usize,
    /// The bytes that each unfinished tensor still lacks.
    pending: VecDeque<usize>,
}

impl TensorData {
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let path = self.path.display();
            let lacking =
                self.pending.pop_front().ok_or_else(|| error!(Internal, "{path}: more data than declared"))?;
            let (own, rest) = bytes.split_at(lacking.min(bytes.len()));
            self.put(own)?;
            match lacking - own.len() {
                0 => self.pad()?,
                lacking => self.pending.push_front(lacking),
            }
            bytes = rest;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let lacking: usize = self.pending.iter().sum();
        ensure!(lacking == 0, Internal, "{}: {lacking} bytes of tensor data were never written", self.path.display());
        self.output.flush().map_err(|cause| unwritable(&self.path, cause))
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.position += bytes.len();
        self.output.write_all(bytes).map_err(|cause| unwritable(&self.path, cause))
    }

    fn pad(&mut self) -> Result<()> {
        self.put(&[0; ALIGNMENT][..self.position.next_multiple_of(ALIGNMENT) - self.position])
    }
}

fn unwritable(path: &Path, cause: std::io::Error) -> Error {
    error!(File, "{}: {cause}", path.display())
}
