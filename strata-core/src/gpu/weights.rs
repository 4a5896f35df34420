//! The weights that every token needs, in VRAM, and the way there from the model's files.

use super::Context;
use super::args::{LAYER_NORM, NormWeights, RMS_NORM, ShortlistArgs, Weights};
use super::driver::{Address, Event, Gpu, PinnedMemory, Stream};
use super::launcher::Grid;
use super::mapped::Mapped;
use super::pointer::{Cursor, Ptr};
use crate::Result;
use crate::backend::{Declared, Matrix, Norm, NormKind, Pass, Vector, packed_size};
use crate::error::ensure;
use crate::experts::read_packed;
use crate::gguf::Rows;
use crate::pool::Pool;
use crate::quant::arithmetic::span;
use crate::quant::{Format, TILE, grids, packed_bytes, packed_format};

/// Each of the two buffers that matrices pass through.
const STAGING_BYTES: usize = 96 << 20;
/// With more rows, their shortlists take longer than the coarse head saves.
const MOST_SHORTLISTS: usize = 16;
/// A smaller vocabulary takes too little time to be worth a coarse head.
const LEAST_COARSE_ROWS: usize = 16_384;

const CODEBOOKS: [(&[Format], &[u8]); 6] = [
    (&[Format::IQ2_XXS], grids::IQ2_XXS),
    (&[Format::IQ2_XS], grids::IQ2_XS),
    (&[Format::IQ2_S], grids::IQ2_S),
    (&[Format::IQ3_XXS], grids::IQ3_XXS),
    (&[Format::IQ3_S], grids::IQ3_S),
    (&[Format::IQ1_S, Format::IQ1_M], grids::IQ1_S),
];

fn codebook_index(format: Format) -> Option<usize> {
    CODEBOOKS.iter().position(|(formats, _)| formats.contains(&format))
}

impl Weights {
    /// All but the addresses.
    pub fn sizes_of(source: &Rows) -> Self {
        Self {
            codebook_words: codebook_index(source.format).map_or(0, |index| CODEBOOKS[index].1.len() as i32 / 4),
            format: packed_format(source.format) as i32,
            rows: source.count as i32,
            columns: source.columns as i32,
            tile_bytes: packed_bytes(source.format, TILE, source.columns) as i64,
            ..Self::default()
        }
    }
}

pub struct DenseWeights {
    codebooks: [Ptr<u32>; CODEBOOKS.len()],
    /// Those that are sliced into experts have no data, and those in RAM get theirs when they are loaded.
    matrices: Vec<Weights>,
    /// Holds the matrices that VRAM has no room for.
    ram: Option<Mapped>,
    vectors: Vec<Ptr<f32>>,
    /// The largest magnitude in each vector.
    largest: Vec<f32>,
    /// A copy in Q2_0 of the output matrix that drafts use, for `kernels/shortlist.cu`.
    coarse_head: Option<Weights>,
}

impl DenseWeights {
    pub fn new(cursor: &mut Cursor, declared: &Declared) -> Self {
        let mut weights = Self {
            codebooks: CODEBOOKS.map(|(_, bytes)| cursor.take(bytes.len() / 4)),
            matrices: Vec::new(),
            ram: None,
            coarse_head: None,
            vectors: declared.vectors.iter().map(|values| cursor.take(values.len())).collect(),
            largest: declared
                .vectors
                .iter()
                .map(|values| values.iter().fold(0.0, |most, x| x.abs().max(most)))
                .collect(),
        };
        weights.matrices = declared.matrices.iter().map(|source| weights.describe(source, Ptr::NULL)).collect();
        for (id, source) in in_vram(declared) {
            weights.matrices[id].data = cursor.take(packed_size(source));
        }
        weights
    }

    /// Adds a place for the coarse head, if that would halve what a draft step reads of the head.
    pub fn with_coarse_head(self, cursor: &mut Cursor, context: &Context) -> Self {
        let Context { declared, settings, .. } = context;
        let head = declared.draft_head.filter(|_| settings.draft_shortlist).map(|head| &declared.matrices[head.id]);
        let coarse_head = head.and_then(|head| {
            let is_possible = head.format.is_quantised() && head.columns.is_multiple_of(span(Format::Q2_0));
            let coarse = Rows { format: Format::Q2_0, ..head.clone() };
            let pays = is_possible && head.count >= LEAST_COARSE_ROWS && 2 * packed_size(&coarse) <= packed_size(head);
            pays.then(|| self.describe(&coarse, cursor.take(packed_size(&coarse))))
        });
        Self { coarse_head, ..self }
    }

    /// The coarse head, if this pass takes it.
    pub fn coarse_head_for(&self, pass: &Pass) -> Option<Weights> {
        self.coarse_head.filter(|_| pass.stage.is_draft() && pass.outputs.len() <= MOST_SHORTLISTS)
    }

    /// Queues the making of the coarse head, once the weights are loaded.
    pub fn make_coarse_head(&self, Context { declared, kernels, stream, .. }: &Context) -> Result<()> {
        let Some((head, coarse)) = declared.draft_head.zip(self.coarse_head) else { return Ok(()) };
        let args = ShortlistArgs { head: self.matrix(head), coarse, ..ShortlistArgs::default() };
        kernels.coarsen.launch(stream, Grid::new([coarse.tiles().div_ceil(8), coarse.spans(), 1], 8 * TILE), &args)
    }

    /// How kernels see `source` once it is packed at `data`.
    pub fn describe(&self, source: &Rows, data: Ptr<u8>) -> Weights {
        let codebook = codebook_index(source.format).map_or(Ptr::NULL, |index| self.codebooks[index]);
        Weights { data, codebook, ..Weights::sizes_of(source) }
    }

    pub fn matrix(&self, matrix: Matrix) -> Weights {
        self.matrices[matrix.id]
    }

    pub fn vector(&self, vector: Vector) -> Ptr<f32> {
        self.vectors[vector.id]
    }

    /// Null for none.
    pub fn optional(&self, vector: Option<Vector>) -> Ptr<f32> {
        vector.map_or(Ptr::NULL, |vector| self.vector(vector))
    }

    pub fn norm(&self, norm: &Norm) -> NormWeights {
        NormWeights {
            weight: self.optional(norm.weight),
            bias: self.optional(norm.bias),
            epsilon: norm.epsilon,
            kind: if norm.kind == NormKind::Rms { RMS_NORM } else { LAYER_NORM },
            group: norm.group as i32,
            unused: 0,
        }
    }

    /// For the kernels that have a norm fused into them.
    pub fn fused_norm(&self, norm: &Norm) -> Result<NormWeights> {
        let is_plain = norm.kind == NormKind::Rms && norm.weight.is_some() && norm.bias.is_none();
        ensure!(is_plain, Config, "on a GPU, a mixer, a DeltaNet or an n-gram layer takes only a weighted RMS norm");
        Ok(self.norm(norm))
    }

    /// No output of the norm can be larger.
    pub fn bound(&self, norm: &Norm) -> f32 {
        let largest = |vector: Vector| self.largest[vector.id];
        norm.weight.map_or(1.0, largest) * (norm.group as f32).sqrt() + norm.bias.map_or(0.0, largest)
    }

    pub fn upload_codebooks(&self, stream: &Stream) -> Result<()> {
        CODEBOOKS.iter().zip(self.codebooks).try_for_each(|((_, bytes), place)| stream.upload(place.address(), bytes))
    }

    pub fn load(&mut self, declared: &Declared, uploader: &mut Uploader) -> Result<()> {
        self.upload_codebooks(uploader.stream)?;
        for (values, place) in declared.vectors.iter().zip(&self.vectors) {
            uploader.stream.upload(place.address(), bytemuck::cast_slice(values))?;
        }
        uploader.upload(in_vram(declared).map(|(id, source)| (source.clone(), self.matrices[id].data.address())))?;
        if declared.in_ram.is_empty() { Ok(()) } else { self.load_into_ram(declared, uploader) }
    }

    fn load_into_ram(&mut self, declared: &Declared, uploader: &mut Uploader) -> Result<()> {
        let sources = || declared.in_ram.iter().map(|&id| &declared.matrices[id]);
        let lay_out = |cursor: &mut Cursor| Vec::from_iter(sources().map(|source| cursor.take(packed_size(source))));
        let (ram, places) = Mapped::new(uploader.gpu, lay_out)?;
        // SAFETY: the places lie apart, and no kernel knows of them yet.
        let slice =
            |(source, &place): (&Rows, _)| (source.clone(), unsafe { ram.slice_mut(place, packed_size(source)) });
        read_packed(uploader.pool, Vec::from_iter(sources().zip(&places).map(slice)), &mut *uploader.advance)?;
        declared.in_ram.iter().zip(places).for_each(|(&id, place)| self.matrices[id].data = place);
        self.ram = Some(ram);
        Ok(())
    }

    pub fn is_in_ram(&self, weights: &Weights) -> bool {
        self.ram.as_ref().is_some_and(|ram| ram.contains(weights.data))
    }
}

fn in_vram(declared: &Declared) -> impl Iterator<Item = (usize, &Rows)> {
    declared.whole_matrices().filter(|(id, _)| !declared.in_ram.contains(id))
}

/// Packs matrices into one pinned buffer while the other crosses PCIe.
pub struct Uploader<'a> {
    gpu: &'a Gpu,
    pub stream: &'a Stream,
    pub pool: &'a mut Pool,
    /// Told the file bytes of each piece that has been read.
    pub advance: &'a mut (dyn FnMut(u64) -> Result<()> + Send),
    buffers: [(PinnedMemory, Event); 2],
}

impl<'a> Uploader<'a> {
    pub fn new(
        gpu: &'a Gpu,
        stream: &'a Stream,
        pool: &'a mut Pool,
        advance: &'a mut (dyn FnMut(u64) -> Result<()> + Send),
        total_bytes: usize,
    ) -> Result<Self> {
        let buffer = || Ok((PinnedMemory::new(gpu, STAGING_BYTES.min(2 * total_bytes))?, Event::new(gpu)?));
        Ok(Self { gpu, stream, pool, advance, buffers: [buffer()?, buffer()?] })
    }

    pub fn upload(&mut self, matrices: impl Iterator<Item = (Rows, Address)>) -> Result<()> {
        let capacity = self.buffers[0].0.len();
        let mut pieces = matrices.flat_map(|(source, address)| cut(source, address, capacity / 2)).peekable();
        while pieces.peek().is_some() {
            self.buffers.swap(0, 1);
            let (buffer, copied) = &self.buffers[0];
            copied.synchronize()?;
            // SAFETY: the buffer is ours alone, and its last copy has ended.
            let mut free = unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), capacity) };
            let mut reads = Vec::new();
            let mut copies = Vec::<(Address, usize)>::new();
            while let Some((source, address)) = pieces.next_if(|(source, _)| packed_size(source) <= free.len()) {
                let (place, rest) = free.split_at_mut(packed_size(&source));
                match copies.last_mut() {
                    Some((start, bytes)) if *start + *bytes as Address == address => *bytes += place.len(),
                    _ => copies.push((address, place.len())),
                }
                reads.push((source, place));
                free = rest;
            }
            read_packed(self.pool, reads, &mut *self.advance)?;
            let mut from = buffer.as_ptr().cast_const();
            for (address, bytes) in copies {
                // SAFETY: the buffer is pinned, and is left alone until `copied`.
                unsafe { self.stream.copy_to_device(address, from, bytes) }?;
                from = from.wrapping_add(bytes);
            }
            self.stream.record(copied)?;
            self.stream.flush()?;
        }
        self.stream.synchronize()
    }
}

pub fn tile_bytes(source: &Rows) -> usize {
    packed_bytes(source.format, TILE, source.columns)
}

/// Cuts a matrix into runs of whole tiles of at most `bytes`, or of one tile.
fn cut(source: Rows, address: Address, bytes: usize) -> impl Iterator<Item = (Rows, Address)> {
    let tile_bytes = tile_bytes(&source);
    let rows = (bytes / tile_bytes).max(1) * TILE;
    (0..source.count).step_by(rows).map(move |first| {
        (source.slice(first..source.count.min(first + rows)), address + (first / TILE * tile_bytes) as Address)
    })
}
