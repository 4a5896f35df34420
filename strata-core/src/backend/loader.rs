//! What a model declares, and the device that loads it.

use std::collections::{BTreeMap, BTreeSet};

use super::experts::{ExpertLayer, ExpertRows};
use super::layers::{AttentionShape, DeltaShape, Ffn, MemoryShape, Mixer, Moe};
use super::{Backend, Buffer, Experts, Footprint, MAX_WINDOW, Matrix, Memory, PAGE, Vector};
use crate::Result;
use crate::gguf::Rows;
use crate::quant::arithmetic::Activation;
use crate::quant::decode;

/// How much a backend must hold. It is fixed when the loader is made.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// Conversations that can be held at once.
    pub slots: usize,
    /// Positions in each of them.
    pub context: usize,
    /// The most pages in the KV caches of them all; at least those of one context.
    pub pages: usize,
    /// The most rows in a window, and the most that get logits from one pass; at least [`MAX_WINDOW`].
    pub window_rows: usize,
    /// The bytes of RAM that were available when the load began.
    pub ram: u64,
}

impl Capacity {
    /// With no limit on pages or RAM.
    pub const fn new(slots: usize, context: usize) -> Self {
        Self { slots, context, pages: usize::MAX, window_rows: MAX_WINDOW, ram: u64::MAX }
    }

    pub fn pages_per_slot(self) -> usize {
        self.context.div_ceil(PAGE)
    }

    pub fn most_pages(self) -> usize {
        self.pages.min(self.slots * self.pages_per_slot())
    }
}

/// Told the bytes loaded so far and in all. An error, such as a cancellation, ends the load.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) -> Result<()> + Sync);

/// All that a model needs of one device. Everything is listed in the order of its handle's id.
#[derive(Clone, Default)]
pub struct Declared {
    pub matrices: Vec<Rows>,
    pub vectors: Vec<Vec<f32>>,
    pub buffer_widths: Vec<usize>,
    /// The ids of the [temporary](Declare::declare_temporary) buffers of each kind of block.
    pub temporaries: BTreeMap<&'static str, BTreeSet<usize>>,
    pub expert_layers: Vec<ExpertLayer>,
    pub memories: Vec<MemoryShape>,
    pub ffns: Vec<Ffn>,
    pub mixers: Vec<Mixer>,
    /// The output matrix of all draft passes.
    pub draft_head: Option<Matrix>,
    /// The values that a target pass brings along for each row, or 0 if the model has not said.
    pub input_width: usize,
    /// What a GPU has no VRAM for: the networks that it computes as experts, and the ids of the matrices that stay in RAM.
    pub sliced_ffns: Vec<(Ffn, Moe)>,
    pub in_ram: BTreeSet<usize>,
    pub encoder: Option<EncoderShape>,
}

impl Declared {
    pub fn attention_shapes(&self) -> impl Iterator<Item = AttentionShape> {
        self.memories.iter().filter_map(|memory| match *memory {
            MemoryShape::Attention(shape) => Some(shape),
            _ => None,
        })
    }

    pub fn delta_shapes(&self) -> impl Iterator<Item = DeltaShape> {
        self.memories.iter().filter_map(|memory| match *memory {
            MemoryShape::DeltaNet(shape) => Some(shape),
            _ => None,
        })
    }

    /// The matrices that have not been sliced into experts, with their ids.
    pub fn whole_matrices(&self) -> impl Iterator<Item = (usize, &Rows)> {
        let sliced = self.sliced_ffns.iter().flat_map(|(ffn, _)| [ffn.gate.id, ffn.up.id, ffn.down.id]);
        let sliced = BTreeSet::from_iter(sliced);
        self.matrices.iter().enumerate().filter(move |(id, _)| !sliced.contains(id))
    }

    /// The bytes of all matrices in the model's files.
    pub fn file_bytes(&self) -> u64 {
        let experts = self.expert_layers.iter().flat_map(|layer| &layer.sources).flat_map(ExpertRows::parts);
        experts.chain(self.whole_matrices().map(|(_, matrix)| matrix)).map(|matrix| matrix.bytes() as u64).sum()
    }

    /// The routed experts of all layers.
    pub fn expert_count(&self) -> usize {
        self.expert_layers.iter().map(|layer| layer.sources.len()).sum()
    }

    /// The largest `size` of any expert layer.
    pub fn most(&self, size: impl Fn(&ExpertLayer) -> usize) -> usize {
        self.expert_layers.iter().map(size).max().unwrap_or(0)
    }
}

/// All that a backend's memory for an image follows from.
#[derive(Debug, Clone, Copy)]
pub struct EncoderShape {
    /// The pixels along a patch's side.
    pub patch: usize,
    /// Of the residual.
    pub width: usize,
    pub heads: usize,
    /// Of the widest input or output, for each patch.
    pub widest: usize,
    /// The most weights in a matrix.
    pub largest_matrix: usize,
    /// The values in all vectors.
    pub vector_values: usize,
    /// In the largest image.
    pub most_patches: usize,
}

impl EncoderShape {
    /// `weights` are those of a whole encoder.
    pub fn new(weights: &Declared, patch: usize, width: usize, heads: usize, most_patches: usize) -> Self {
        Self {
            patch,
            width,
            heads,
            widest: weights.buffer_widths.iter().copied().max().unwrap_or(0),
            largest_matrix: weights.matrices.iter().map(|matrix| matrix.count * matrix.columns).max().unwrap_or(0),
            vector_values: weights.vectors.iter().map(Vec::len).sum(),
            most_patches,
        }
    }

    pub fn head_width(&self) -> usize {
        self.width / self.heads
    }
}

/// An open device that takes a model's declarations, and is consumed to give the [`Backend`] that runs them.
///
/// Declaring only takes notes, so that [`Loader::footprint`] can answer before anything is read.
pub trait Loader: Declare + Send {
    /// The device, for people: "CPU (AVX2, 8 threads)".
    fn describe(&self) -> String;
    /// Says that all is declared. The device may then choose where the dense weights lie.
    fn place_weights(&mut self, _vocabulary: usize) -> Result<()> {
        Ok(())
    }
    /// What [`Loader::load`] would take, or why the declarations do not fit. `vocabulary` sizes the logits.
    fn footprint(&self, vocabulary: usize) -> Result<Footprint>;
    /// Allocates and reads everything declared.
    fn load(self: Box<Self>, vocabulary: usize, progress: Progress) -> Result<Box<dyn Backend>>;
}

/// Takes notes of what a model needs, and gives handles for it.
pub trait Declare {
    /// Where the next declaration is noted.
    fn declared(&mut self) -> &mut Declared;

    /// Says which layer the next declarations belong to, if any.
    fn declare_layer(&mut self, _layer: Option<usize>) {}

    /// Whether layers may lie on different devices, between which only the residual passes.
    fn spans_devices(&self) -> bool {
        false
    }

    fn declare_matrix(&mut self, source: Rows) -> Matrix {
        Matrix { rows: source.count, columns: source.columns, id: enlist(&mut self.declared().matrices, source) }
    }

    fn declare_vector(&mut self, values: Vec<f32>) -> Vector {
        Vector { len: values.len(), id: enlist(&mut self.declared().vectors, values) }
    }

    fn declare_buffer(&mut self, width: usize) -> Buffer {
        Buffer { width, id: enlist(&mut self.declared().buffer_widths, width) }
    }

    /// Says that a buffer is written and read within one kind of `block`, with no mixer, feed-forward network or other
    /// block between. A backend may give those the same memory.
    fn declare_temporary(&mut self, block: &'static str, buffer: Buffer) {
        self.declared().temporaries.entry(block).or_default().insert(buffer.id);
    }

    /// The experts of one layer agree in shape and formats, and a row is routed to `used` of them.
    fn declare_experts(&mut self, sources: Vec<ExpertRows>, used: usize, activation: Activation) -> Experts {
        Experts {
            count: sources.len(),
            width: sources[0].gate.count,
            id: enlist(&mut self.declared().expert_layers, ExpertLayer { sources, used, activation }),
        }
    }

    fn declare_memory(&mut self, shape: MemoryShape) -> Memory {
        Memory { id: enlist(&mut self.declared().memories, shape) }
    }

    /// Says that declared matrices form this network, so that one which cannot run is refused before the load.
    fn declare_ffn(&mut self, ffn: &Ffn) {
        self.declared().ffns.push(*ffn);
    }

    /// The same for a mixer.
    fn declare_mixer(&mut self, mixer: &Mixer) {
        self.declared().mixers.push(*mixer);
    }

    /// Says how many values a row's token and n-gram embeddings have, and which buffer goes from layer to layer.
    fn declare_inputs(&mut self, embeddings: usize, ngrams: usize, _residual: Buffer) {
        self.declared().input_width = embeddings + ngrams;
    }
}

impl Declare for Declared {
    fn declared(&mut self) -> &mut Declared {
        self
    }
}

/// Reads and decodes all of `source`.
pub fn read_values(source: &Rows) -> Result<Vec<f32>> {
    let mut bytes = vec![0; source.bytes()];
    source.read(0, &mut bytes)?;
    let mut values = vec![0.0; source.count * source.columns];
    decode(source.format, &bytes, &mut values);
    Ok(values)
}

/// Adds an item to a list, and gives its id.
fn enlist<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}
