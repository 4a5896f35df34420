//! Where a pass keeps its activations: the model's buffers, and the operations' scratch arrays.

use std::collections::HashMap;

use super::Context;
use super::args::*;
use super::gemm::ExpandScratch;
use super::kv_cache::{kv_bytes, resident_positions};
use super::pointer::{Cursor, Ptr};
use crate::backend::{Declared, DeltaShape};
use crate::quant::TILE;
use crate::quant::arithmetic::GROUP;

/// Rows that attend in one launch. It bounds the indexer's scores, which grow with the context.
pub const ATTENDING_ROWS: usize = 2048;
/// Memory for one row's partial sums in a window's mixer: 12 times what the largest model needs.
pub const MIX_PARTIALS: usize = 1 << 14;
/// The most partial sums of a row's wide heads. So many fill a GPU, and more would take hundreds of megabytes.
const WIDE_PARTIALS: usize = 1024;

#[derive(Clone)]
pub struct Workspace {
    pub buffers: Vec<Ptr<f32>>,
    pub pass: PassView,
    /// The quantised forms of the buffer that was last written or read that way. Its `values` are null.
    pub quantised: Activations,
    pub mix_partials: Ptr<f32>,
    /// For `mix_down_wide`.
    pub mix_shares: Ptr<f32>,
    pub attention: AttentionScratch,
    /// For the network that all rows use, and for the routed experts. A chunk's mixers use the first too.
    pub ffn: [FfnScratch; 2],
    pub router_logits: Ptr<f32>,
    pub shared_logit: Ptr<f32>,
    pub routing: Routing,
    pub chunk_routing: ChunkRouting,
    pub expert_counts: Ptr<i32>,
    /// Only chunks have these: what `kernels/delta_chunk.cu` prepares, and room for the FP16 route.
    pub delta: DeltaArgs,
    pub gemm: ExpandScratch,
    /// For the weights of a chunk's matmul, if they are not in VRAM in one piece.
    pub gathered: Ptr<u8>,
    pub gathered_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct AttentionScratch {
    pub partials: Ptr<f32>,
    pub splits: usize,
    pub scores: Ptr<f32>,
    pub max_blocks: usize,
    pub chosen: Ptr<i32>,
    /// A chunk sees nearly all positions. If they lie in RAM, it has a line for every position of one layer.
    pub lines: Option<KvLines>,
    /// Only a chunk has these arrays.
    pub flash: FlashArgs,
}

#[derive(Clone, Copy)]
pub struct FfnScratch {
    pub gate: Ptr<f32>,
    pub up: Ptr<f32>,
    /// Only a window has its `values`, which are `gate`.
    pub hidden: Activations,
    pub out: Ptr<f32>,
}

impl Activations {
    /// Memory for the 8-bit and, in a chunk, the FP16 form of some values.
    pub fn quantised(cursor: &mut Cursor, values: usize, is_chunk: bool) -> Self {
        let mut quantised = Self { codes: cursor.take(values), scales: cursor.take(values / GROUP), ..Self::default() };
        if is_chunk {
            quantised.halves = cursor.take(values);
            quantised.half_scales = cursor.take(values / GROUP);
        }
        quantised
    }

    /// The values and codes from a later one on, which starts a group.
    pub fn skip(self, values: usize) -> Self {
        Self {
            values: self.values.skip(values),
            codes: self.codes.skip(values),
            scales: self.scales.skip(values / GROUP),
            ..Self::default()
        }
    }
}

/// The bytes of a pass's header and `rows` rows.
pub fn header_bytes(rows: usize) -> usize {
    size_of::<PassHeader>() + rows * size_of::<PassRow>()
}

impl Workspace {
    pub fn for_window(cursor: &mut Cursor, context: &Context, rows: usize) -> Self {
        Self::new(cursor, context, rows, false)
    }

    pub fn for_chunk(cursor: &mut Cursor, context: &Context, rows: usize) -> Self {
        Self::new(cursor, context, rows, true)
    }

    fn new(cursor: &mut Cursor, context: &Context, rows: usize, is_chunk: bool) -> Self {
        let declared = &context.declared;
        let widest_buffer = declared.buffer_widths.iter().copied().max().unwrap_or(0);
        let widest_input = declared.matrices.iter().map(|matrix| matrix.columns).max().unwrap_or(0);
        let (width, experts) =
            (declared.most(|layer| layer.layout().columns), declared.most(|layer| layer.sources.len()));
        // A chunk puts a sliced network together again, and routes nothing.
        let routes = !is_chunk || declared.sliced_ffns.is_empty();
        let outputs = if routes { rows * declared.most(|layer| layer.used) } else { 0 };
        let gathered_bytes = if is_chunk { declared.gathered_bytes() } else { 0 };
        let (header, shared_out) = (cursor.take::<u8>(header_bytes(rows)), cursor.take(rows * width));

        // A chunk's operations run one after another on one stream, so their scratch arrays overlap.
        let start = *cursor;
        let mut ffn = |hidden: usize, out: usize| {
            let own = &mut if is_chunk { start } else { *cursor };
            let (gate, quantised) = (own.take(hidden), Activations::quantised(own, hidden, is_chunk));
            let values = if is_chunk { Ptr::NULL } else { gate };
            let scratch = FfnScratch {
                gate,
                up: own.take(hidden),
                hidden: Activations { values, ..quantised },
                out: own.take(out),
            };
            cursor.pass(own);
            scratch
        };
        let dense = FfnScratch { out: shared_out, ..ffn(rows * widest_input, 0) };
        let ffn = [dense, ffn(outputs * declared.most(|layer| layer.layout().width), outputs * width)];
        let own = &mut if is_chunk { start } else { *cursor };
        let attention = AttentionScratch::new(own, context, rows, is_chunk);
        let mut after_scratch = *own;
        let own = &mut { start };
        let delta_steps = if is_chunk { rows / DELTA_STEP + context.capacity.slots.min(rows) } else { 0 };
        let delta = take_delta_scratch(own, declared, delta_steps);
        after_scratch.pass(own);
        cursor.pass(&after_scratch);

        // So do its blocks' temporaries, but not with the scratch of attention and DeltaNet, which read them.
        let mut temporaries = HashMap::new();
        for ids in declared.temporaries.values().filter(|_| is_chunk) {
            let own = &mut { after_scratch };
            temporaries.extend(ids.iter().map(|&id| (id, own.take(rows * declared.buffer_widths[id]))));
            cursor.pass(own);
        }
        let buffer = |(id, width)| temporaries.get(&id).copied().unwrap_or_else(|| cursor.take(rows * width));
        let buffers = declared.buffer_widths.iter().enumerate().map(buffer).collect();
        let weights: usize = declared.matrices.iter().map(|matrix| matrix.count * matrix.columns).sum();

        let logits = |count: usize| if is_chunk { count } else { count.next_multiple_of(TILE) * ROUTER_SLICES };
        let mix_pieces = declared.mixers.iter().map(|mixer| mixer.down.columns / 128).max().unwrap_or(0);
        let places = cursor.take(experts + 1);
        let sources = cursor.take(outputs);
        Self {
            buffers,
            pass: PassView { header: header.cast(), rows: header.skip(header_bytes(0)).cast() },
            quantised: Activations::quantised(cursor, rows * widest_buffer, is_chunk),
            mix_partials: cursor.take(if is_chunk { 0 } else { rows * MIX_PARTIALS }),
            mix_shares: cursor.take(if is_chunk { 0 } else { rows * mix_pieces * MIX_SHARE_FLOATS }),
            attention,
            ffn,
            router_logits: cursor.take(rows * logits(experts)),
            shared_logit: cursor.take(rows * logits(1)),
            routing: Routing {
                choices: cursor.take(outputs),
                groups: cursor.take(outputs),
                sources,
                places,
                transfers: cursor.take(outputs.min(experts)),
                fetches: cursor.take(1),
            },
            chunk_routing: ChunkRouting {
                tiles: cursor.take(outputs / GEMM_VECTORS + experts),
                first_outputs: cursor.take(experts + 1),
                first_tiles: cursor.take(experts + 1),
                places,
                sources: sources.cast(),
            },
            expert_counts: cursor.take(experts),
            delta,
            gathered: cursor.take(gathered_bytes),
            gathered_bytes,
            gemm: if is_chunk {
                ExpandScratch::new(cursor, weights, rows * widest_buffer)
            } else {
                ExpandScratch::new(cursor, 0, 0)
            },
        }
    }

    /// This one's scratch arrays with the buffers of `whole` from a later row on.
    pub fn with_rows_of(&self, whole: &Self, first_row: usize, declared: &Declared) -> Self {
        let buffers = whole.buffers.iter().zip(&declared.buffer_widths);
        Self { buffers: buffers.map(|(buffer, width)| buffer.skip(first_row * width)).collect(), ..self.clone() }
    }
}

fn take_delta_scratch(cursor: &mut Cursor, declared: &Declared, steps: usize) -> DeltaArgs {
    let most = |size: fn(DeltaShape) -> usize| steps * declared.delta_shapes().map(size).max().unwrap_or(0);
    DeltaArgs {
        values: cursor.take(most(|shape| DELTA_STEP * shape.value_heads * shape.head_width)),
        key_steps: cursor.take(most(|shape| shape.key_heads * DELTA_KEY_STEP_BYTES)),
        value_steps: cursor.take(most(|shape| shape.value_heads * DELTA_VALUE_STEP_BYTES)),
        ..DeltaArgs::default()
    }
}

impl AttentionScratch {
    fn new(cursor: &mut Cursor, context: &Context, rows: usize, is_chunk: bool) -> Self {
        let (declared, positions) = (&context.declared, context.capacity.context);
        let lines = resident_positions(context).filter(|_| is_chunk).map(|_| {
            let widest = declared.attention_shapes().map(|shape| kv_bytes(context, &shape)).max().unwrap_or(0);
            KvLines {
                tags: cursor.take(positions),
                entries: cursor.take(positions * widest),
                count: positions as u32,
                slot_step: 0,
            }
        });
        // A chunk has rows enough to fill the GPU without splitting their positions.
        let wide_heads = declared.attention_shapes().filter(|shape| shape.is_wide()).map(|shape| shape.heads).max();
        let most_splits = wide_heads.map_or(ATTEND_SPLITS, |heads| (WIDE_PARTIALS / heads).clamp(2, ATTEND_SPLITS));
        let splits = if is_chunk { 1 } else { most_splits };
        let rows = rows.min(ATTENDING_ROWS);
        let (mut partials, mut max_blocks, mut chosen) = (0, 0, 0);
        for shape in declared.attention_shapes() {
            partials = partials.max(shape.heads * splits * (shape.value_width + 4));
            if let Some(indexer) = shape.indexer {
                max_blocks = max_blocks.max((positions / indexer.block).next_multiple_of(SCORE_KEYS));
                chosen = chosen.max(indexer.chosen_blocks);
            }
        }
        Self {
            partials: cursor.take(rows * partials),
            splits,
            scores: cursor.take(rows * max_blocks),
            max_blocks,
            chosen: cursor.take(rows * chosen),
            lines,
            flash: if is_chunk { FlashArgs::scratch(cursor, context, rows) } else { FlashArgs::default() },
        }
    }
}
