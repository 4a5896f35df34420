//! The file of one conversation.
//!
//! It starts with [`MAGIC`], the version and the header's length, each number in 32 little-endian bits. Blocks follow:
//! the header as JSON, the tokens, each checkpoint, and each page of the KV cache. A block ends in a CRC-32 that goes
//! on from that of the header and the tokens, and covers the block's offset. So a block can be checked alone, and one
//! from another file or place does not pass.

use std::fs::File;
use std::io::Read;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use super::identity::{Bounds, Identity};
use crate::backend::{Backend, PAGE};
use crate::error::{ensure, error};
use crate::files::NewFile;
use crate::model::is_image_token;
use crate::os::At;
use crate::prefill::{Archive, Cache, Export, Prefix};
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"STRATAKV";
const VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = 16;
const CRC_BYTES: usize = 4;
const MOST_HEADER_BYTES: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
struct Header {
    identity: Identity,
    prefix: Prefix,
    tokens: usize,
}

/// The most bytes in the file of a conversation.
pub fn most_bytes(identity: &Identity, prefix: &Prefix) -> u64 {
    let blocks = state_blocks(identity, prefix).chain([MOST_HEADER_BYTES, size_of_val(&prefix.tokens[..])]);
    (PREAMBLE_BYTES + blocks.map(|bytes| bytes + CRC_BYTES).sum::<usize>()) as u64
}

/// The length of each.
fn state_blocks(identity: &Identity, prefix: &Prefix) -> impl Iterator<Item = usize> + use<> {
    let checkpoints = std::iter::repeat_n(identity.checkpoint_bytes, prefix.checkpoints.len());
    checkpoints.chain(std::iter::repeat_n(identity.page_bytes, prefix.tokens.len().div_ceil(PAGE)))
}

fn checksum(seed: u32, offset: u64, block: &[u8]) -> u32 {
    let mut hasher = Hasher::new_with_initial(seed);
    hasher.update(&offset.to_le_bytes());
    hasher.update(block);
    hasher.finalize()
}

/// Writes a file that only its owner can read, whole or not at all. An error of `go_on` ends the writing.
pub fn write(
    path: &Path,
    identity: &Identity,
    export: &Export,
    backend: &mut dyn Backend,
    go_on: impl Fn() -> Result<()>,
) -> Result<()> {
    let unwritable = |cause: io::Error| error!(File, "{}: {cause}", path.display());
    let tokens = &export.prefix.tokens;
    let header = Header { identity: identity.clone(), prefix: export.prefix.clone(), tokens: tokens.len() };
    let header = serde_json::to_vec(&header).expect("its keys are strings");
    let new = NewFile::create_private(path)?;
    let mut file = new.file();
    let preamble = [&MAGIC[..], &VERSION.to_le_bytes(), &(header.len() as u32).to_le_bytes()].concat();
    file.write_all(&preamble).map_err(unwritable)?;
    let mut offset = PREAMBLE_BYTES as u64;
    let mut put = |seed: u32, block: &[u8]| {
        go_on()?;
        let crc = checksum(seed, offset, block);
        offset += (block.len() + CRC_BYTES) as u64;
        file.write_all(block).and_then(|()| file.write_all(&crc.to_le_bytes())).map(|()| crc).map_err(unwritable)
    };
    let seed = put(0, &header)?;
    let seed = put(seed, bytemuck::cast_slice(tokens))?;
    export.copy(backend, |block| put(seed, block).map(drop))?;
    new.publish()
}

/// A file whose header and tokens have been read and checked.
pub struct SavedFile {
    pub prefix: Prefix,
    path: PathBuf,
    file: File,
    seed: u32,
    /// The offset and length of each block of the state, unless another kind of engine computed that.
    blocks: Option<Vec<(u64, usize)>>,
}

impl SavedFile {
    pub fn open(path: &Path, identity: &Identity, bounds: Bounds) -> Result<Self> {
        Self::read(path, identity, bounds).map_err(|error| error.about(path.display()))
    }

    fn read(path: &Path, identity: &Identity, Bounds { context, vocabulary }: Bounds) -> Result<Self> {
        ensure!(path.metadata().map_err(unreadable)?.is_file(), File, "this is not a regular file");
        let file = File::open(path).map_err(unreadable)?;
        let mut preamble = [0; PREAMBLE_BYTES];
        let is_ours = At(&file, 0).read_exact(&mut preamble).is_ok() && preamble.starts_with(&MAGIC);
        ensure!(is_ours, File, "this is not a saved conversation");
        let [version, header_bytes] = bytemuck::pod_read_unaligned::<[u32; 2]>(&preamble[MAGIC.len()..]);
        ensure!(version == VERSION, File, "the file has version {version}, but this Strata reads only {VERSION}");

        let mut end = PREAMBLE_BYTES as u64;
        let mut place = |bytes: usize| {
            let offset = end;
            end += (bytes + CRC_BYTES) as u64;
            (offset, bytes)
        };
        let (header, seed) = read_block(&file, 0, place((header_bytes as usize).min(MOST_HEADER_BYTES)))?;
        let Header { identity: saved, mut prefix, tokens } = serde_json::from_slice(&header).map_err(|_| damaged())?;
        ensure!(saved.model == identity.model, File, "it was saved with another model file, MTP head or adapter");
        ensure!(tokens <= context, File, "it has {tokens} tokens, more than the context of {context}");
        let (ids, seed) = read_block(&file, seed, place(tokens * size_of::<u32>()))?;
        prefix.tokens = bytemuck::pod_collect_to_vec(&ids);
        if tokens == 0 || prefix.tokens.iter().any(|&token| token as usize >= vocabulary && !is_image_token(token)) {
            return Err(damaged());
        }
        if saved != *identity {
            // The file has no pixels to compute an image's state from.
            prefix.tokens.truncate(prefix.tokens.iter().take_while(|&&token| !is_image_token(token)).count());
            ensure!(!prefix.tokens.is_empty(), File, "it starts with an image, and another kind of engine saved it");
            return Ok(Self { prefix, path: path.into(), file, seed, blocks: None });
        }
        let blocks = Some(state_blocks(identity, &prefix).map(&mut place).collect());

        let last_checkpoint = (identity.checkpoint_bytes > 0).then_some(tokens);
        let is_sound = prefix.checkpoints.is_sorted() && prefix.checkpoints.last().copied() == last_checkpoint;
        if !is_sound || file.metadata().map_err(unreadable)?.len() != end {
            return Err(damaged());
        }
        Ok(Self { prefix, path: path.into(), file, seed, blocks })
    }

    /// Without it, only the tokens are of use.
    pub fn has_usable_state(&self) -> bool {
        self.blocks.is_some()
    }

    /// [`Cache::import`] for the conversation up to `position`. Only checked blocks reach the backend.
    pub fn restore(
        &self,
        cache: &mut Cache,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        position: usize,
    ) -> Result<bool> {
        let blocks = self.blocks.as_ref().ok_or_else(|| error!(File, "{} has been replaced", self.path.display()))?;
        cache.import(backend, archive, &self.prefix, position, |block| {
            let read = read_block(&self.file, self.seed, blocks[block]);
            read.map(|(bytes, _)| bytes).map_err(|error| error.about(self.path.display()))
        })
    }
}

/// A block and its CRC.
fn read_block(file: &File, seed: u32, (offset, length): (u64, usize)) -> Result<(Vec<u8>, u32)> {
    let mut bytes = vec![0; length + CRC_BYTES];
    At(file, offset).read_exact(&mut bytes).map_err(unreadable)?;
    let stored = bytes.split_off(length);
    let crc = checksum(seed, offset, &bytes);
    if stored == crc.to_le_bytes() { Ok((bytes, crc)) } else { Err(damaged()) }
}

fn unreadable(cause: io::Error) -> Error {
    if cause.kind() == io::ErrorKind::UnexpectedEof { damaged() } else { error!(File, "{cause}") }
}

fn damaged() -> Error {
    error!(File, "the saved conversation is damaged or cut short")
}
