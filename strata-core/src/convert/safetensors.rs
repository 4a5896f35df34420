//! A checkpoint folder: its JSON files, and where each tensor of its safetensors files lies.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::source::Stored;
use crate::error::{ensure, error};
use crate::gguf::mistakes::failed_download;
use crate::gguf::{Rows, Shard, Snapshot};
use crate::os::At;
use crate::quant::Format;
use crate::{Result, input};

const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The largest real `tokenizer.json` has some 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

pub fn read_text(path: &Path) -> Result<String> {
    input::read_text(path, MAX_TEXT_BYTES).map_err(|cause| error!(File, "{}: {cause}", path.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    serde_json::from_str(&text).map_err(|cause| {
        let mistake = failed_download(text.as_bytes(), "JSON").filter(|_| !text.trim_start().starts_with('{'));
        error!(File, "{}: {}", path.display(), mistake.unwrap_or(cause.to_string()))
    })
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub const PREPROCESSOR: &str = "preprocessor_config.json";

/// The parts of a model for images and sound have one of these in their names.
const OTHER_MEDIA: [&str; 4] = ["visual.", "vision", "audio", "multi_modal_projector."];

/// Gives the name by which a tensor is taken, or none for one of another part of the model.
type Rename<'a> = &'a dyn Fn(&str) -> Option<String>;

struct Entry {
    dtype: Dtype,
    /// Slowest axis first.
    shape: Vec<usize>,
    shard: Arc<Shard>,
    offset: u64,
}

/// The tensors of a language model that nobody has taken yet.
#[derive(Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Entry>,
    fp8_block: Option<[usize; 2]>,
    pub snapshots: Vec<Snapshot>,
}

/// Every file of a checkpoint that a conversion reads, or would read if it were there.
pub fn checkpoint_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let texts = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", PREPROCESSOR, INDEX];
    Ok(texts.iter().map(|name| folder.join(name)).chain(weight_files(folder)?).collect())
}

fn weight_files(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let index = folder.join(INDEX);
    if !index.exists() {
        return Ok([folder.join("model.safetensors")].into());
    }
    Ok(read_json::<Index>(&index)?.weight_map.values().map(|file| folder.join(file)).collect())
}

impl Checkpoint {
    pub fn open(folder: &Path, fp8_block: Option<[usize; 2]>) -> Result<Self> {
        let is_of_language = |name: &str| !OTHER_MEDIA.iter().any(|part| name.contains(part));
        Self::open_part(folder, fp8_block, &|name| is_of_language(name).then(|| name.replace("language_model.", "")))
    }

    /// The tensors of the vision encoder instead.
    pub fn open_encoder(folder: &Path) -> Result<Self> {
        Self::open_part(folder, None, &|name| Some(name.split_once("visual.")?.1.into()))
    }

    fn open_part(folder: &Path, fp8_block: Option<[usize; 2]>, rename: Rename) -> Result<Self> {
        let mut checkpoint = Self { fp8_block, ..Self::default() };
        for path in weight_files(folder)? {
            checkpoint.add_file(&path, rename).map_err(|error| error.about(path.display()))?;
        }
        Ok(checkpoint)
    }

    fn add_file(&mut self, path: &Path, rename: Rename) -> Result<()> {
        let snapshot = Snapshot::open(path).map_err(|cause| error!(File, "{cause}"))?;
        let (start, header) = read_header(&snapshot)?;
        for (name, TensorInfo { dtype, shape, data_offsets }) in header.tensors() {
            let Some(name) = rename(&name) else { continue };
            ensure!(!shape.contains(&0), File, "tensor {name} is empty: its shape is {shape:?}");
            ensure!(!self.contains(&name), File, "tensor {name} is also in another file of the checkpoint");
            let offset = start + data_offsets.0 as u64;
            self.tensors
                .insert(name, Entry { dtype: *dtype, shape: shape.clone(), shard: snapshot.shard.clone(), offset });
        }
        self.snapshots.push(snapshot);
        Ok(())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn discard(&mut self, start: &str) {
        self.tensors.retain(|name, _| !name.starts_with(start));
    }

    fn remove(&mut self, name: &str, shape: &[usize]) -> Result<Entry> {
        let entry = self.tensors.remove(name).ok_or_else(|| error!(File, "tensor {name} is missing"))?;
        let found = &entry.shape;
        ensure!(found == shape, File, "tensor {name} has shape {found:?}, but config.json implies {shape:?}");
        Ok(entry)
    }

    /// Removes a tensor of weights, which must have `shape` (slowest axis first).
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        let Entry { dtype, shard, offset, .. } = self.remove(name, shape)?;
        let mut scales = None;
        let format = match (dtype, shape, self.fp8_block) {
            (Dtype::F32, ..) => Format::F32,
            (Dtype::F16, ..) => Format::F16,
            (Dtype::BF16, ..) => Format::BF16,
            (Dtype::F8_E4M3, &[rows, columns], Some(block)) => {
                let blocks = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
                scales = Some((self.take(&format!("{name}_scale_inv"), &blocks)?.rows, block));
                Format::F8_E4M3
            }
            _ => return Err(error!(File, "tensor {name} is {dtype}, not F32, F16 or BF16")),
        };
        let columns = shape.last().copied().unwrap_or(1);
        Ok(Stored {
            rows: Rows::new(shard, name, offset, format, shape.iter().product::<usize>() / columns, columns),
            scales,
        })
    }

    /// The same for a tensor of bytes, as rows of `columns`.
    pub fn take_bytes(&mut self, name: &str, shape: &[usize], columns: usize) -> Result<Rows> {
        let Entry { dtype, shard, offset, .. } = self.remove(name, shape)?;
        ensure!(dtype == Dtype::U8, File, "tensor {name} is {dtype}, not U8");
        // They are never decoded, so any format of one byte serves.
        Ok(Rows::new(shard, name, offset, Format::F8_E4M3, shape.iter().product::<usize>() / columns, columns))
    }

    /// Fails if a tensor is left.
    pub fn finish(self) -> Result<()> {
        // Old checkpoints store the rotary frequencies, which follow from the config.
        match self.tensors.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
            Some(name) => Err(error!(File, "tensor {name} has no place in this architecture")),
            None => Ok(()),
        }
    }
}

/// Where a file's data starts, and its tensors, whose shapes and offsets agree.
fn read_header(Snapshot { shard, length, .. }: &Snapshot) -> Result<(u64, Metadata)> {
    let read_to = |end: u64| {
        ensure!(end <= *length, File, "cut short: at least {} bytes are missing; download it again", end - length);
        let mut bytes = vec![0; end as usize];
        At(&shard.file, 0).read_exact(&mut bytes).map_err(|cause| error!(File, "{cause}")).map(|()| bytes)
    };
    let opening = read_to(4096.min(*length))?;
    let header_bytes = opening.first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes));
    let mistake = || failed_download(&opening, "a safetensors file").unwrap_or("not a safetensors file".into());
    ensure!((1..=MAX_HEADER_BYTES).contains(&header_bytes), File, "{}", mistake());
    let start = 8 + header_bytes;
    let header = serde_json::from_slice::<Metadata>(&read_to(start)?[8..]);
    let header = header.map_err(|cause| error!(File, "not a safetensors file: {cause}"))?;
    let end = start.saturating_add(header.data_len() as u64);
    ensure!(end <= *length, File, "cut short: {} bytes are missing; download it again", end - length);
    Ok((start, header))
}
