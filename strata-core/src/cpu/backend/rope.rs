//! Rotary positions, and the norms that come before them.

use super::ops::{Normaliser, Runner};
use crate::backend::{Pairing, Rope};

/// Sets `out` to a head's values, normalised if there is a norm, and turned by `rotation`, which may be empty.
pub fn place_head(out: &mut [f32], head: &[f32], norm: Option<Normaliser>, rope: &Rope, rotation: &[[f32; 2]]) {
    match norm {
        Some(norm) => norm.apply(out, head),
        None => out.copy_from_slice(head),
    }
    let turn = |a: &mut f32, b: &mut f32, &[cos, sin]: &[f32; 2]| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    match rope.pairing {
        Pairing::Neighbours => out.as_chunks_mut().0.iter_mut().zip(rotation).for_each(|([a, b], by)| turn(a, b, by)),
        Pairing::Halves => {
            let (first, second) = out.split_at_mut(rotation.len());
            first.iter_mut().zip(second).zip(rotation).for_each(|((a, b), by)| turn(a, b, by));
        }
    }
}

impl Runner<'_> {
    pub(super) fn compute_rotations(&mut self, rope: &Rope) {
        if self.workspace.rope.as_ref() != Some(rope) {
            self.workspace.rope = Some(rope.clone());
            self.workspace.rotations.clear();
            self.workspace
                .rotations
                .extend(self.pass.rows.iter().flat_map(|row| rope.rotation(row.position, row.lags.own)));
        }
    }
}
