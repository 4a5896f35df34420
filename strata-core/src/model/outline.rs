//! A model that is declared and never loaded, for those who only need its shapes.

use super::Bound;
use super::architectures::Architecture;
use super::binder::Binder;
use crate::backend::{Declare, Ops};
use crate::gguf::Gguf;
use crate::{Log, Result};

pub struct Outline(Bound);

impl Outline {
    /// The arguments are those of [`Model::declare`](super::Model::declare).
    pub fn new(gguf: &Gguf, draft_file: Option<&Gguf>, want_draft: bool, notes: &mut dyn Declare) -> Result<Self> {
        let mut binder = Binder::new(gguf, notes)?;
        let architecture = Architecture::of(&binder)?;
        let draft = if want_draft { binder.find_draft(architecture.mtp.is_some(), draft_file)? } else { None };
        Bound::new(&mut binder, architecture, draft, &Log::default()).map(Self)
    }

    pub fn vocabulary(&self) -> usize {
        self.0.embeddings.len()
    }

    /// Calls the operations of a target pass, and then those of a draft pass.
    pub fn run(&self, ops: &mut dyn Ops) -> Result<()> {
        let Bound { target, mtp, .. } = &self.0;
        target.run(ops, 0..target.layers.len())?;
        target.finish(ops)?;
        target.logits(ops)?;
        mtp.iter().try_for_each(|mtp| mtp.run(ops, Some(target), true))
    }
}
