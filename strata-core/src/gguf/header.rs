//! Reads one file's header, trusting no count or length before checking it.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use super::value::{self, ARRAY, FromValue, STRING, Value};
use super::{Snapshot, mistakes};
use crate::error::{ensure, error};
use crate::os::At;
use crate::quant::Format;
use crate::{Error, Result};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const VERSION: u32 = 3;
pub(super) const DEFAULT_ALIGNMENT: u64 = 32;

// The largest real header has 11 MB, some 60 keys, 750,000 items in its lists and 1,224 tensors.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_ITEMS: u64 = 1 << 23;
const MAX_TENSORS: u64 = 1 << 17;
const MAX_RANK: u32 = 4;
const MAX_VALUES: u64 = 1 << 48;

const REFUSED_FORMATS: [(u32, &str); 7] =
    [(9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64")];

#[derive(Debug)]
pub(super) struct TensorEntry {
    pub shape: Vec<usize>,
    format_id: u32,
    /// From the start of the file.
    pub offset: u64,
}

impl TensorEntry {
    pub fn format(&self) -> Result<Format> {
        Format::from_id(self.format_id).ok_or_else(|| {
            let refused = REFUSED_FORMATS.iter().find(|(id, _)| *id == self.format_id);
            let name = refused.map_or_else(|| format!("number {}", self.format_id), |(_, name)| name.to_string());
            error!(File, "the format {name} is not supported; choose another quantisation of this model")
        })
    }

    /// Zero for a format that Strata does not read: that is an error only once the tensor is wanted.
    fn bytes(&self) -> Result<u64> {
        let Ok(format) = self.format() else { return Ok(0) };
        let columns = self.shape.first().copied().unwrap_or(1);
        let (name, block) = (format.name(), format.block_values());
        ensure!(columns % block == 0, File, "rows of {columns} values cannot hold {name} blocks of {block}");
        Ok(format.bytes(self.shape.iter().product()) as u64)
    }
}

pub(super) struct Header {
    pub snapshot: Snapshot,
    pub keys: HashMap<String, Value>,
    pub tensors: Vec<(String, TensorEntry)>,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path).map_err(|error| mistakes::in_path(path).unwrap_or(error).about(path.display()))
    }

    pub fn get<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        value::lookup(&self.keys, key).map_err(|error| error.about(self.snapshot.shard.path.display()))
    }

    fn parse(path: &Path) -> Result<Self> {
        // Checked before opening, which would block on a pipe.
        let metadata = fs::metadata(path).map_err(|cause| error!(File, "{cause}; check the path"))?;
        ensure!(!metadata.is_dir(), File, "this is a folder; give the path of a .gguf file");
        ensure!(metadata.is_file(), File, "this is not a regular file; give the path of a .gguf file");
        let snapshot = Snapshot::open(path).map_err(unreadable)?;
        let length = snapshot.length;

        let input = BufReader::with_capacity(1 << 16, At(&snapshot.shard.file, 0));
        let mut reader = Reader { input, length, position: 0, items: 0 };
        reader.preamble()?;
        let tensor_count = reader.count(MAX_TENSORS, "tensors")?;
        let key_count = reader.count(MAX_KEYS, "keys")?;
        let keys = (0..key_count).map(|_| reader.key()).collect::<Result<HashMap<_, _>>>()?;
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

        let alignment = value::lookup::<u32>(&keys, "general.alignment")?.map_or(DEFAULT_ALIGNMENT, u64::from);
        ensure!(alignment.is_power_of_two(), File, "general.alignment is {alignment}, not a power of two");
        let data_start = reader.position.next_multiple_of(alignment);
        let mut end = 0;
        for (name, entry) in &mut tensors {
            let bytes = entry.bytes().map_err(|error| error.about(format!("tensor {name}")))?;
            entry.offset = entry.offset.saturating_add(data_start);
            end = end.max(entry.offset.saturating_add(bytes));
        }
        ensure!(
            end <= length,
            File,
            "the file is cut short: {} bytes are missing (it has {length} of {end}); download it again",
            end - length
        );
        Ok(Self { snapshot, keys, tensors })
    }
}

fn unreadable(cause: std::io::Error) -> Error {
    error!(File, "{cause}")
}

struct Reader<'a> {
    input: BufReader<At<'a>>,
    length: u64,
    position: u64,
    /// The items of all lists so far.
    items: u64,
}

impl Reader<'_> {
    fn preamble(&mut self) -> Result<()> {
        let start = self.input.fill_buf().map_err(unreadable)?;
        ensure!(start.starts_with(MAGIC) || MAGIC.starts_with(start), File, "{}", mistakes::not_gguf(start));
        self.array::<4>()?;
        // Version 2 has the same layout.
        let version = self.u32()?;
        ensure!(version != VERSION.swap_bytes(), File, "big-endian files are not supported; get a little-endian one");
        let is_known = matches!(version, 2 | VERSION);
        ensure!(is_known, File, "GGUF version {version} is not supported; get a file of version 2 or 3");
        Ok(())
    }

    /// Checks that the header can go on for this many bytes.
    fn expect(&self, bytes: u64) -> Result<()> {
        let end = self.position.saturating_add(bytes);
        ensure!(end <= MAX_HEADER_BYTES, File, "the header is larger than the limit of {MAX_HEADER_BYTES} bytes");
        ensure!(
            end <= self.length,
            File,
            "the file is cut short: it ends within its header, and all after its {} bytes is missing; download it again",
            self.length
        );
        Ok(())
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.expect(out.len() as u64)?;
        self.position += out.len() as u64;
        self.input.read_exact(out).map_err(unreadable)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, limit: u64, what: &str) -> Result<u64> {
        let count = self.u64()?;
        ensure!(count <= limit, File, "the header declares {count} {what}, more than the limit of {limit}");
        Ok(count)
    }

    fn string(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.expect(length)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| error!(File, "a string in the header is not UTF-8; the file is damaged"))
    }

    fn key(&mut self) -> Result<(String, Value)> {
        let name = self.string()?;
        let value = match self.u32()? {
            ARRAY => self.list(),
            type_id => self.item(type_id),
        };
        let value = value.map_err(|error| error.about(format!("key {name:.100}")))?;
        Ok((name, value))
    }

    fn list(&mut self) -> Result<Value> {
        let type_id = self.u32()?;
        ensure!(type_id != ARRAY, File, "lists within lists are not supported");
        let count = self.count(MAX_ITEMS, "items")?;
        self.items += count;
        ensure!(self.items <= MAX_ITEMS, File, "the header's lists hold more than the limit of {MAX_ITEMS} items");
        self.expect(count)?;
        let mut items = Vec::with_capacity(count as usize);
        for _ in 0..count {
            items.push(self.item(type_id)?);
        }
        Ok(Value::Array(items))
    }

    fn item(&mut self, type_id: u32) -> Result<Value> {
        if type_id == STRING {
            self.string().map(Value::String)
        } else {
            Value::read_scalar(type_id, |out| self.fill(out))
        }
    }

    fn tensor(&mut self) -> Result<(String, TensorEntry)> {
        let name = self.string()?;
        let rank = self.u32()?;
        ensure!(rank <= MAX_RANK, File, "tensor {name:.100} has {rank} axes, more than the limit of {MAX_RANK}");
        let mut shape = (0..rank).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        let values = shape.iter().fold(1_u64, |product, &size| product.saturating_mul(size.max(1) as u64));
        ensure!(values <= MAX_VALUES, File, "tensor {name:.100} has the impossible shape {shape:?}");
        while shape.last() == Some(&1) {
            shape.pop();
        }
        Ok((name, TensorEntry { shape, format_id: self.u32()?, offset: self.u64()? }))
    }
}
