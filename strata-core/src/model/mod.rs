//! A model file bound to a [`Backend`], and its passes. `docs/models.md` gives the arithmetic.

mod architectures;
mod attention;
mod binder;
mod delta_net;
mod feed_forward;
mod latent_attention;
mod layer_embedding;
mod lookup;
mod ngram;
mod outline;
mod parallel;
mod rope;
#[cfg(test)]
pub mod tests;
mod transformer;
mod unbound;
mod vision;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use self::architectures::Architecture;
use self::binder::Binder;
use self::lookup::Table;
use self::ngram::NgramTable;
pub use self::outline::Outline;
use self::transformer::{Mtp, Stack};
pub use self::vision::{Encoder, ImageId, PromptImage, is_image_token};
use self::vision::{Vision, WithImages, as_text};
use crate::backend::{
    Backend, Embeddings, Footprint, Head, Loader, MAX_TENTATIVE, MAX_WINDOW, Ops, Pass, Progress, Row, Stage, Target,
};
use crate::config::Settings;
use crate::error::{ensure, error};
use crate::gguf::{Gguf, Snapshot};
use crate::{Log, Result};

/// An architecture's weights, bound to a backend.
struct Bound {
    target: Stack,
    mtp: Option<Mtp>,
    embeddings: Table,
    ngrams: Option<NgramTable>,
}

impl Bound {
    /// `draft` is the file with the MTP head, if that is wanted.
    fn new<'a>(
        binder: &mut Binder<'a>,
        architecture: &Architecture,
        draft: Option<&'a Gguf>,
        log: &Log,
    ) -> Result<Self> {
        (architecture.check)(binder, log)?;
        let scales = (architecture.scales)(binder)?;
        let (embeddings, matrix) = binder.vocabulary(scales.embedding)?;
        let layers =
            (0..binder.layers()?).map(|index| binder.layer(index, |binder| (architecture.layer)(binder, index)));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let ngrams = match layers.iter().any(|layer| layer.ngram.is_some()) {
            true => Some(NgramTable::bind(binder)?),
            false => layers[0].embedding.as_ref().map(|_| layer_embedding::table(binder)).transpose()?,
        };
        let output = (architecture.output)(binder)?;
        let head = Head { matrix, scale: scales.logits, soft_cap: scales.logit_soft_cap };
        // Only an MTP head needs the hidden state to outlast the next pass's first branch.
        let names = ["residual", if draft.is_some() { "hidden" } else { "x" }];
        let target = Stack::new(binder, names, layers, output, head, scales.branch);
        let mtp = draft.zip(architecture.mtp).map(|(file, bind)| {
            binder.draft_layer(file, |binder, index| {
                let (layer, output) = bind(binder, index)?;
                Mtp::bind(binder, &target, layer, output)
            })
        });
        Ok(Self { mtp: mtp.transpose()?, target, embeddings, ngrams })
    }
}

/// The new tokens of one conversation in a pass.
#[derive(Debug, Clone, Copy)]
pub struct Run<'a> {
    pub slot: usize,
    /// The whole conversation, the new tokens included.
    pub tokens: &'a [u32],
    /// The first new position.
    pub start: usize,
    /// Whether the rows wait for [`Backend::commit`].
    pub tentative: bool,
}

/// A model on a backend or, until it is loaded, on a [`Loader`].
pub struct Model<Device = Box<dyn Backend>> {
    backend: Device,
    bound: Bound,
    /// Where the MTP head has its own.
    draft_embeddings: Option<Table>,
    vision: Option<Vision>,
    files: Vec<Arc<Snapshot>>,
    // Kept from pass to pass, so that decoding allocates nothing.
    rows: Vec<Row>,
    /// Whether `rows` are a chunk, and one of a short prompt.
    is_chunk: bool,
    is_short_prompt: bool,
}

impl Model<Box<dyn Loader>> {
    /// Checks the file's keys and tensors and declares them to the backend. The matrices are not read yet.
    pub fn declare(
        gguf: &Gguf,
        draft_file: Option<&Gguf>,
        want_draft: bool,
        mut backend: Box<dyn Loader>,
        log: &Log,
    ) -> Result<Self> {
        let mut binder = Binder::new(gguf, backend.as_mut())?;
        let architecture = Architecture::of(&binder)?;
        let draft = if want_draft { binder.find_draft(architecture.mtp.is_some(), draft_file)? } else { None };
        let bound = Bound::new(&mut binder, architecture, draft, log)?;
        let draft_embeddings = match draft {
            Some(file) => binder.draft_embeddings(file, bound.embeddings.len())?,
            None => None,
        };
        binder.finish(draft, log)?;
        let ngram_width = bound.ngrams.as_ref().map_or(0, NgramTable::width);
        backend.declare_inputs(bound.embeddings.width(), ngram_width, bound.target.residual);
        backend.place_weights(bound.embeddings.len())?;
        Ok(Self {
            backend,
            bound,
            draft_embeddings,
            vision: None,
            files: [gguf].into_iter().chain(draft_file).flat_map(Gguf::snapshots).cloned().collect(),
            rows: Vec::new(),
            is_chunk: false,
            is_short_prompt: false,
        })
    }

    /// Lets it take images, if there is an encoder.
    pub fn with_encoder(mut self, encoder: Option<Arc<Encoder>>, settings: &Settings) -> Self {
        let Some(encoder) = encoder else { return self };
        self.backend.declared().encoder = Some(encoder.shape);
        self.bound.ngrams.iter_mut().for_each(|ngrams| ngrams.pad = encoder.pad);
        Self { vision: Some(Vision::new(encoder, settings)), ..self }
    }

    pub fn footprint(&self) -> Result<Footprint> {
        self.backend.footprint(self.vocabulary())
    }

    pub fn describe(&self) -> String {
        self.backend.describe()
    }

    pub fn load(self, progress: Progress) -> Result<Model> {
        let Self { backend, bound, draft_embeddings, vision, files, rows, is_chunk, is_short_prompt } = self;
        let loaded = backend.load(bound.embeddings.len(), progress);
        // A file that changed is the cause of any failure.
        let backend = files.iter().try_for_each(|file| file.check()).and(loaded)?;
        Ok(Model { backend, bound, draft_embeddings, vision, files, rows, is_chunk, is_short_prompt })
    }
}

impl<Device> Model<Device> {
    /// Fails, and from then on always, once one of the model's files has been written to. Every pass reads from them.
    pub fn check_files(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.check())
    }

    pub fn vocabulary(&self) -> usize {
        self.bound.embeddings.len()
    }

    pub fn layers(&self) -> usize {
        self.bound.target.layers.len()
    }

    /// The most RAM that it holds of images, beside what the backend takes to encode one.
    pub fn image_bytes(&self) -> u64 {
        self.vision.as_ref().map_or(0, |vision| vision.most_bytes as u64)
    }

    pub fn images_encoded(&self) -> u64 {
        self.vision.as_ref().map_or(0, |vision| vision.encoded)
    }

    /// Says where the images of a slot's conversation are, and returns those that it had.
    pub fn replace_images(&mut self, slot: usize, images: Vec<PromptImage>) -> Vec<PromptImage> {
        self.vision.as_mut().map_or_else(Vec::new, |vision| vision.replace(slot, images))
    }

    /// Whether [`Model::draft`] can be called.
    pub fn has_draft(&self) -> bool {
        self.bound.mtp.is_some()
    }
}

impl Model {
    pub fn backend(&mut self) -> &mut dyn Backend {
        self.backend.as_mut()
    }

    /// Takes the runs' new tokens through the target as one pass. `outputs` counts rows over all runs.
    pub fn forward(&mut self, runs: &[Run], outputs: Range<usize>) -> Result<()> {
        self.select(runs, None)?;
        self.is_chunk = self.has_long_run();
        self.is_short_prompt = false;
        self.run(Stage::Target, 0..self.layers(), outputs, None)
    }

    /// [`Model::forward`] as a chunk, however few the rows, and through only some `layers` as [`Target`] allows. It may
    /// end early with an error once the flag is set.
    pub fn prefill(
        &mut self,
        runs: &[Run],
        layers: Range<usize>,
        is_short_prompt: bool,
        outputs: Range<usize>,
        cancelled: Option<&AtomicBool>,
    ) -> Result<()> {
        self.select(runs, cancelled)?;
        self.is_chunk = true;
        self.is_short_prompt = is_short_prompt;
        self.run(Stage::Target, layers, outputs, cancelled)
    }

    /// Whether a conversation has more rows than it may in a window.
    fn has_long_run(&self) -> bool {
        self.rows.chunk_by(|a, b| a.slot == b.slot).any(|run| run.len() > MAX_WINDOW)
    }

    /// Sets the rows of the next target pass, and their inputs.
    fn select(&mut self, runs: &[Run], cancelled: Option<&AtomicBool>) -> Result<()> {
        self.rows.clear();
        for &Run { slot, tokens, start, tentative } in runs {
            ensure!(!tentative || tokens.len() - start <= MAX_TENTATIVE, Internal, "too many tentative rows");
            self.rows.extend((start..tokens.len()).map(|position| Row { slot, position, tentative, ..Row::default() }));
            if let Some(vision) = &mut self.vision {
                // The draft layer takes the token after the last as well.
                vision.encode(self.backend.as_mut(), slot, start..tokens.len() + 1, cancelled)?;
            }
        }
        let pad = self.place_rows();
        let tokens = runs.iter().flat_map(|run| &run.tokens[run.start..]);
        self.bound.embeddings.select(tokens.map(|&token| as_text(token, pad) as usize))?;
        self.bound.ngrams.as_mut().map_or(Ok(()), |ngrams| ngrams.select(runs))
    }

    /// Gives the rows their rotary positions, and returns the token that stands for an image's.
    fn place_rows(&mut self) -> u32 {
        let Some(vision) = &self.vision else { return u32::MAX };
        self.rows.iter_mut().for_each(|row| vision.place(row));
        vision.encoder.pad
    }

    /// Says which tokens the pass after the next will take: those from `start` on.
    pub fn expect_later(&mut self, tokens: &[u32], start: usize) {
        self.bound.ngrams.iter_mut().for_each(|ngrams| ngrams.expect_later(tokens, start));
    }

    /// Says that the next pass may take a token, given with those before it from the last to the first.
    pub fn expect(&mut self, latest_first: impl Iterator<Item = u32>) {
        if let Some(ngrams) = &mut self.bound.ngrams {
            ngrams.expect(latest_first);
        }
    }

    /// Gives logits to other rows of the last [`Model::forward`], before any [`Model::draft`].
    pub fn more_logits(&mut self, outputs: Range<usize>) -> Result<()> {
        self.run(Stage::Head, 0..0, outputs, None)
    }

    /// What the output matrix would read for the first rows of the last target pass, one after another.
    pub fn hidden_states(&mut self, rows: usize) -> Result<Vec<f32>> {
        let hidden = self.bound.target.hidden;
        let mut states = vec![0.0; rows * hidden.width];
        self.backend.read_buffer(hidden, &mut states).map(|()| states)
    }

    /// Runs the MTP head. The row at a position takes the token after that position, and the hidden state of
    /// row `source` in the last target pass (`Stage::Draft`) or the last draft pass that had outputs (`Stage::Chain`).
    pub fn draft(&mut self, stage: Stage, rows: &[(Row, u32)], outputs: Range<usize>) -> Result<()> {
        self.rows.clear();
        self.rows.extend(rows.iter().map(|&(row, _)| row));
        self.is_chunk = self.has_long_run();
        let pad = self.place_rows();
        let embeddings = self.draft_embeddings.as_mut().unwrap_or(&mut self.bound.embeddings);
        embeddings.select(rows.iter().map(|&(_, token)| as_text(token, pad) as usize))?;
        self.run(stage, 0..0, outputs, None)
    }

    /// `part` is the layers of a target pass.
    fn run(
        &mut self,
        stage: Stage,
        part: Range<usize>,
        outputs: Range<usize>,
        cancelled: Option<&AtomicBool>,
    ) -> Result<()> {
        let count = self.rows.len();
        ensure!(
            count > 0 && (!self.is_chunk || count <= self.backend.max_rows()) && outputs.end <= count,
            Internal,
            "a pass cannot have {count} rows and the outputs {outputs:?}"
        );
        let predict = !outputs.is_empty();
        let outputs = if predict { outputs } else { 0..0 };
        let none: &dyn Embeddings = &[];
        let embeddings = match stage {
            Stage::Target => &self.bound.embeddings,
            Stage::Head => none,
            Stage::Draft | Stage::Chain => self.draft_embeddings.as_ref().unwrap_or(&self.bound.embeddings),
        };
        let vision = self.vision.as_ref();
        let embeddings = &WithImages { text: embeddings, vision, rows: &self.rows, ahead: stage.is_draft().into() };
        let ngrams = self.bound.ngrams.as_ref().filter(|_| stage == Stage::Target).map_or(none, |table| table);
        let look_ahead = || self.bound.ngrams.iter().for_each(NgramTable::look_ahead);
        let pass = Pass {
            stage,
            rows: &self.rows,
            is_chunk: self.is_chunk,
            is_short_prompt: self.is_short_prompt,
            outputs,
            embeddings,
            ngrams,
            cancelled,
            meanwhile: stage.is_draft().then_some(&look_ahead),
        };
        let Bound { target, mtp, .. } = &self.bound;
        let layers = target.layers.len();
        let residual = target.residual;
        let program = &|ops: &mut dyn Ops, part: Range<usize>| {
            target.run(ops, part.clone())?;
            if part.end < layers {
                return Ok(());
            }
            target.finish(ops).and_then(|()| if predict { target.logits(ops) } else { Ok(()) })
        };
        let outcome = match stage {
            Stage::Target => self.backend.run_target(&pass, &Target { layers: 0..layers, part, residual, program }),
            Stage::Head => self.backend.run(&pass, &|ops| target.logits(ops)),
            Stage::Draft | Stage::Chain => {
                let mtp = mtp.as_ref().ok_or_else(|| error!(Internal, "the model has no MTP head"))?;
                self.backend.run(&pass, &|ops| mtp.run(ops, (stage == Stage::Draft).then_some(target), predict))
            }
        };
        // After the reads, so that no write can slip between the check and them; and first, as it is the cause.
        self.check_files().and(outcome)
    }
}
