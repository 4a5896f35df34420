//! How much each expert has been used, and the file that keeps that between runs.
//!
//! Our file is little-endian: `STEP`, a u32 version, a u32 number of layers, a u32 number of experts for each, and
//! then an f32 count of rows for every expert. The original's `STRP` files hold only a ranking, and are only read.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::error::{ensure, error};
use crate::{Result, os};

/// One layer's routed experts.
#[derive(Debug, Clone, Copy)]
pub struct Layer {
    pub experts: usize,
    /// The size of each one's slot. Offsets are sums of these, so they share its alignment.
    pub expert_bytes: usize,
}

const MAGIC: &[u8; 4] = b"STEP";
const VERSION: u32 = 1;
const ORIGINAL_MAGIC: &[u8; 4] = b"STRP";
/// The rows that an average expert starts with: enough to damp the first windows' noise, and then forgotten.
const UNIFORM_ROWS: f32 = 1.0;
/// The same for a ranking, which is worth about as much as a few conversations.
const RANKED_ROWS: f32 = 100.0;
/// Use falls off with rank as `exp(-SKEW * rank / experts)`, which gives the best sixth the reported 63% of all rows.
const SKEW: f32 = 6.0;
/// Far above any count that is saved, and small enough that sums stay finite.
const MOST_ROWS: f32 = 1e20;

/// The rows that went to each expert, layer after layer.
#[derive(Debug, Clone, PartialEq)]
pub struct Profile {
    layers: Vec<usize>,
    counts: Vec<f32>,
}

impl Profile {
    pub(super) fn new(layers: Vec<usize>, counts: Vec<f32>) -> Self {
        Self { layers, counts }
    }

    /// Knows nothing, and so spreads the slots evenly over the layers.
    pub fn uniform(layers: &[Layer]) -> Self {
        let layers: Vec<_> = layers.iter().map(|layer| layer.experts).collect();
        Self { counts: vec![UNIFORM_ROWS; layers.iter().sum()], layers }
    }

    /// Reads a profile for these layers. Where no file exists yet, it is [`uniform`](Self::uniform).
    pub fn load(path: &Path, layers: &[Layer]) -> Result<Self> {
        let mut profile = Self::uniform(layers);
        let learned = learned_path(path);
        let path = if learned.exists() { &learned } else { path };
        // Either format fits in this, less the table at the end of the original's, which is not needed.
        let most_bytes = 64 + 4 * (profile.layers.len() + profile.counts.len()) as u64;
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(most_bytes).read_to_end(&mut bytes)) {
            Ok(_) => profile.parse(&bytes),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(cause) => Err(error!(File, "cannot read the expert profile: {cause}")),
        }
        .map_err(|error| error.about(path.display()))?;
        Ok(profile)
    }

    /// Replaces the file in one step. A file of the original's stays, and gets `.learned` beside it.
    pub fn save(&self, path: &Path) -> Result<()> {
        let header = [VERSION, self.layers.len() as u32].into_iter().chain(self.layers.iter().map(|&n| n as u32));
        let words = header.chain(self.counts.iter().map(|count| count.to_bits()));
        let bytes: Vec<_> = MAGIC.iter().copied().chain(words.flat_map(u32::to_le_bytes)).collect();
        let path = learned_path(path);
        let write = || {
            let folder = path.parent().unwrap_or(Path::new(""));
            std::fs::create_dir_all(folder)?;
            let mut scratch = tempfile::Builder::new().make_in(folder, os::open_private)?;
            scratch.write_all(&bytes)?;
            scratch.as_file().sync_data()?;
            os::replace(scratch.path(), &path)
        };
        write().map_err(|cause| error!(File, "{}: cannot save the expert profile: {cause}", path.display()))
    }

    pub(super) fn counts(&self) -> &[f32] {
        &self.counts
    }

    /// The counts of each layer.
    pub fn layers(&self) -> impl Iterator<Item = &[f32]> {
        self.layers.iter().scan(&self.counts[..], |rest, &experts| rest.split_off(..experts))
    }

    /// Indices into the counts, best first. Among equals, the layers take turns.
    pub fn ranking(&self) -> Vec<usize> {
        let numbers: Vec<_> = self.layers.iter().flat_map(|&experts| 0..experts).collect();
        let mut ranking: Vec<_> = (0..self.counts.len()).collect();
        ranking.sort_by(|&a, &b| self.counts[b].total_cmp(&self.counts[a]).then(numbers[a].cmp(&numbers[b])));
        ranking
    }

    pub(super) fn parse(&mut self, bytes: &[u8]) -> Result<()> {
        let mut words = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let magic = words.next().unwrap_or(0).to_le_bytes();
        ensure!([MAGIC, ORIGINAL_MAGIC].contains(&&magic), File, "this is not an expert profile");
        let mut next = || words.next().ok_or_else(|| error!(File, "the expert profile is cut short"));
        let version = next()?;
        ensure!(version == VERSION, File, "the expert profile has version {version}, and Strata reads {VERSION}");
        if &magic == MAGIC { self.parse_counts(next) } else { self.parse_ranking(next) }
    }

    fn parse_counts(&mut self, mut next: impl FnMut() -> Result<u32>) -> Result<()> {
        expect("layers", next()?, self.layers.len())?;
        self.layers.iter().try_for_each(|&experts| expect("experts in a layer", next()?, experts))?;
        for count in &mut self.counts {
            *count = f32::from_bits(next()?);
            ensure!(count.is_sign_positive() && *count <= MOST_ROWS, File, "the expert profile is damaged");
        }
        Ok(())
    }

    fn parse_ranking(&mut self, mut next: impl FnMut() -> Result<u32>) -> Result<()> {
        let [layers, experts, _slots, ranked] = [next()?, next()?, next()?, next()?];
        // The original's profiles leave out a draft layer that follows the model's own.
        if layers as usize + 1 != self.layers.len() {
            expect("layers", layers, self.layers.len())?;
        }
        self.layers[..layers as usize].iter().try_for_each(|&own| expect("experts in a layer", experts, own))?;
        let all = layers as usize * experts as usize;
        self.counts[..all].fill(0.0);
        self.counts[all..].fill(RANKED_ROWS);
        for rank in 0..ranked {
            let pair = next()?;
            let (layer, expert) = (pair & 0xffff, pair >> 16);
            ensure!(layer < layers && expert < experts, File, "the profile ranks expert {expert} of layer {layer}");
            let count = &mut self.counts[layer as usize * experts as usize + expert as usize];
            *count = count.max(RANKED_ROWS * SKEW * (-SKEW * rank as f32 / all as f32).exp());
        }
        Ok(())
    }
}

fn expect(what: &str, found: u32, own: usize) -> Result<()> {
    ensure!(found as usize == own, File, "the expert profile is for a model with {found} {what}, and this has {own}");
    Ok(())
}

/// Where our own format is kept for the profile at `path`.
fn learned_path(path: &Path) -> PathBuf {
    let mut magic = [0; 4];
    let is_original =
        File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && &magic == ORIGINAL_MAGIC;
    if is_original { path.with_added_extension("learned") } else { path.to_owned() }
}
