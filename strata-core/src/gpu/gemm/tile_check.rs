//! For the self-check: runs a prompt's matmul on every tile that could be chosen for it.

use super::tile_trial::{Specimen, TileTrial};
use super::trial::Trial;
use crate::backend::Capacity;
use crate::config::Settings;
use crate::error::ensure;
use crate::gguf::Rows;
use crate::gpu::Context;
use crate::{Log, Result};

/// More than the widest tile takes at once, and a multiple of none.
const TOKENS: usize = 133;
/// A layer's experts, and those that a token uses. One then gets every token, and one only a few.
const ROUTING: (usize, usize) = (3, 3);

pub struct TileCheck(Context);

impl TileCheck {
    pub fn open(settings: &Settings) -> Result<Self> {
        // Only so do the warpgroup tiles for Q2_0 take a short prompt.
        let settings = &Settings { reproducible: true, ..settings.clone() };
        Context::open(settings, Capacity::new(1, 1), &Log::default()).map(Self)
    }

    /// Demands the default tile's bits from each of the others, and returns the number of tiles.
    pub fn compare(&self, source: Rows, is_routed: bool) -> Result<usize> {
        let specimen = Specimen { source, routing: is_routed.then_some(ROUTING) };
        let mut trial = TileTrial::new(&self.0, &specimen, TOKENS)?;
        let (mut expected, mut found) = (Vec::new(), Vec::new());
        ensure!(trial.compute(None, &mut expected)?, Numeric, "the default tile writes outside its output");
        let others = trial.candidates()?;
        for &tile in &others {
            ensure!(trial.compute(Some(tile), &mut found)?, Numeric, "the tile {tile} writes outside its output");
            ensure!(TileTrial::agree(&found, &expected), Numeric, "the tile {tile} and the default differ");
        }
        Ok(others.len() + 1)
    }
}
