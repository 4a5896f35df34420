//! Operations that share one backend, since opening a GPU takes longer than most of them do, and their passes.

use std::collections::HashSet;
use std::mem::discriminant;
use std::ops::Range;

use super::compare::{Reading, SINGLE};
use super::encoder;
use super::inputs::conversation;
use super::operation::{KvLayout, Operation};
use super::workload::{Output, Workload};
use crate::Result;
use crate::backend::*;
use crate::config::{Prefill, Settings};
use crate::error::ensure;

/// Keeps a batch small enough for any card.
const MOST_WEIGHTS: usize = 96 << 20;
/// The rows of a pass that get logits.
const MOST_OUTPUTS: usize = 3;
/// Too few for a conversation, so that cached positions are replaced.
const RESIDENT_POSITIONS: usize = 24;
/// With capacity for more than 1,024 blocks, a window chooses among them as it does in a long context.
const SPARSE_CONTEXT: usize = 4200;

/// How many rows to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// Enough to fill a GPU's tiles, and to cross their edges.
    Full,
    /// For slow code.
    Brief,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Window,
    /// A window whose rows wait for a commit, which accepts this many.
    Drafts(usize),
    /// A chunk of a short prompt, with whose experts the CPU helps.
    ShortPrompt,
    LongPrompt,
}

/// A pass, with the new positions of the first conversation and of the second. Both have the same inputs.
type Step = (Kind, [Range<usize>; 2]);

type Trial = Box<dyn Fn(Box<dyn Loader>) -> Result<Vec<Reading>>>;

pub struct Batch(pub Vec<Operation>);

impl Batch {
    /// Leaves out those that repeat an earlier one.
    pub fn gather(operations: Vec<Operation>) -> Vec<Self> {
        let mut seen = HashSet::new();
        let mut batches = Vec::<Self>::new();
        for operation in operations.into_iter().filter(|operation| seen.insert(format!("{operation:?}"))) {
            match batches.iter_mut().find(|batch| batch.takes(&operation)) {
                Some(batch) => batch.0.push(operation),
                None => batches.push(Self(vec![operation])),
            }
        }
        batches
    }

    fn takes(&self, operation: &Operation) -> bool {
        let first = &self.0[0];
        let is_alike = match (first, operation) {
            // A backend has one vocabulary, and one layout of the KV cache.
            (Operation::Head(_) | Operation::Attention(..) | Operation::Encoder(_), _) => false,
            (Operation::Tiles(..), Operation::Tiles(..)) => true,
            (Operation::Moe(first), Operation::Moe(other)) if first.all_in_vram != other.all_in_vram => false,
            _ => discriminant(first) == discriminant(operation) && first.input_width() == operation.input_width(),
        };
        is_alike && self.0.iter().chain([operation]).map(Operation::weights).sum::<usize>() <= MOST_WEIGHTS
    }

    /// The user's settings, but for those that are lossy or about the user's model.
    pub fn settings(&self, settings: &Settings) -> Settings {
        let offloaded = |operation: &Operation| match operation {
            Operation::Moe(mixture) if !mixture.all_in_vram => Some(mixture.experts()),
            _ => None,
        };
        let kv = if let Operation::Attention(_, kv) = self.0[0] { kv } else { KvLayout::default() };
        Settings {
            expert_cache: self.0.iter().map(offloaded).sum::<Option<usize>>().map(|experts| experts / 3),
            expert_profile: None,
            pcie_frac: Some(0.5),
            prefill_cpu_share: Some(0.5),
            route_resident: 0.0,
            route_tail_skip: 0,
            prefill: Prefill::Fixed(PAGE),
            kv: kv.format,
            kv_resident: if kv.paged { RESIDENT_POSITIONS } else { 0 },
            ..settings.clone()
        }
    }

    pub fn capacity(&self) -> Capacity {
        let is_sparse = matches!(&self.0[0], Operation::Attention(layer, _) if layer.shape.indexer.is_some());
        Capacity::new(2, if is_sparse { SPARSE_CONTEXT } else { 2 * PAGE })
    }

    fn steps(&self, extent: Extent) -> Vec<Step> {
        use Kind::*;
        if !matches!(self.0[0], Operation::DeltaNet(..) | Operation::Attention(..) | Operation::Ngram(..)) {
            // Without state: one row, more than a kernel takes at once, a graph's second launch, and a short chunk.
            let brief = [(Window, 0..1), (Window, 1..10), (Window, 10..11), (ShortPrompt, 11..18)];
            let long = (extent == Extent::Full).then_some((LongPrompt, 18..88));
            return brief.into_iter().chain(long).map(|(kind, positions)| (kind, [positions, 0..0])).collect();
        }
        let end = match &self.0[0] {
            _ if extent == Extent::Brief => 50,
            // Sparse attention is cheap enough to go on into the second page of the KV cache.
            Operation::Attention(layer, _) if layer.shape.indexer.is_some() => PAGE - 2,
            // A sliding window goes on until its oldest entries have been replaced.
            Operation::Attention(layer, _) if layer.shape.window.is_some() => PAGE + 34,
            _ => 82,
        };
        vec![
            (Window, [0..1, 0..0]),
            (ShortPrompt, [1..41, 0..0]),
            (Drafts(3), [41..46, 0..0]),
            (Window, [44..46, 0..3]),
            (Drafts(1), [46..48, 0..0]),
            (LongPrompt, [47..end, 3..8]),
            (Drafts(1), [end..end + 1, 0..0]),
            (Window, [end + 1..end + 7, 8..10]),
        ]
    }

    /// Makes up the weights and the inputs. The result runs them on a backend, and reads every output after every pass.
    pub fn prepare(&self, extent: Extent) -> Result<Trial> {
        match self.0[0] {
            Operation::Encoder(head_width) => Ok(Box::new(encoder::prepare(head_width, extent == Extent::Full)?)),
            _ => Ok(Box::new(self.prepare_passes(extent)?)),
        }
    }

    fn prepare_passes(&self, extent: Extent) -> Result<impl Fn(Box<dyn Loader>) -> Result<Vec<Reading>> + use<>> {
        let steps = self.steps(extent);
        let positions = steps.iter().map(|(_, [first, _])| first.end).max().unwrap_or(0);
        let width = self.0[0].input_width();
        let vocabulary = if let Operation::Head(head) = self.0[0] { head.matrix.rows } else { 0 };
        let indexer = if let Operation::Attention(layer, _) = &self.0[0] { layer.shape.indexer } else { None };
        let block = indexer.map_or(1, |indexer| indexer.block);
        let mut workload = Workload::new(&self.0)?;
        let inputs = conversation(positions, width, &mut workload.choices)?;
        Ok(move |mut loader: Box<dyn Loader>| {
            *loader.declared() = workload.declared.clone();
            let mut backend = loader.load(vocabulary.max(1), &|_, _| Ok(()))?;
            let mut readings = Vec::new();
            for step @ &(kind, _) in &steps {
                let rows = &rows(step, block);
                ensure!(rows.len() <= backend.max_rows(), OutOfMemory, "too little VRAM is free for the self-check");
                let x = Vec::from_iter(rows.iter().flat_map(|row| &inputs[row.position * width..][..width]).copied());
                let pass = Pass {
                    stage: Stage::Target,
                    rows,
                    is_chunk: matches!(kind, Kind::ShortPrompt | Kind::LongPrompt),
                    is_short_prompt: kind == Kind::ShortPrompt,
                    outputs: if vocabulary > 0 { rows.len().saturating_sub(MOST_OUTPUTS)..rows.len() } else { 0..0 },
                    embeddings: &x,
                    ngrams: &[],
                    cancelled: None,
                    meanwhile: None,
                };
                run_pass(backend.as_mut(), &workload, pass, &mut readings)?;
                if let Kind::Drafts(accepted) = kind {
                    backend.commit(0, accepted);
                }
            }
            Ok(readings)
        })
    }
}

/// `block` is the positions in a block of the indexer.
fn rows((kind, positions): &Step, block: usize) -> Vec<Row> {
    let tentative = matches!(kind, Kind::Drafts(_));
    let run = |slot: usize| positions[slot].clone().map(move |position| (slot, position));
    // A draft pass gathers the target's rows in reverse.
    let sources = (0..positions.iter().map(Range::len).sum()).rev();
    let places = run(0).chain(run(1)).zip(sources);
    // As within an image, each axis of a rotary position is behind by an amount of its own.
    let behind = |position: usize| [2, 3, 5].map(|share| (position / share) as u32);
    let lags = |position| Lags { own: behind(position), block: behind(position - position % block) };
    places.map(|((slot, position), source)| Row { slot, position, tentative, source, lags: lags(position) }).collect()
}

fn run_pass(backend: &mut dyn Backend, workload: &Workload, pass: Pass, readings: &mut Vec<Reading>) -> Result<()> {
    let is_chunk = pass.is_chunk;
    for (stage, steps) in [(Stage::Target, &workload.target), (Stage::Draft, &workload.draft)] {
        if !steps.is_empty() {
            backend.run(&Pass { stage, ..pass.clone() }, &|ops| steps.iter().try_for_each(|step| step(ops)))?;
        }
    }
    for &Output { operation, name, buffer, tolerances } in &workload.outputs {
        let mut values = vec![0.0; pass.rows.len() * buffer.width];
        backend.read_buffer(buffer, &mut values)?;
        let tolerance = tolerances[usize::from(is_chunk)];
        readings.push(Reading { operation, name, is_chunk, tolerance, width: buffer.width, values });
    }
    // Logits have the same bits everywhere, so even their ties are broken alike.
    for output in 0..pass.outputs.len() {
        let mut add = |name, tolerance, values: Vec<f32>| {
            readings.push(Reading { operation: 0, name, is_chunk, tolerance, width: values.len().max(1), values });
        };
        add("logits", 0.0, backend.logits(output)?.to_vec());
        let summary = backend.summary(output);
        add("best tokens", 0.0, summary.best.iter().map(|best| best.token as f32).collect());
        add("best logits", 0.0, summary.best.iter().map(|best| best.logit).collect());
        add("log-sum-exp", SINGLE, vec![summary.log_sum_exp]);
    }
    Ok(())
}
