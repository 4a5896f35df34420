//! The operations that are always checked. Together they launch every kernel, in every weight format.
//!
//! They are as small as they can be while they take the branches that real models take. The simplest come first, so
//! that a fault is reported for the operation that has it, and not for one that only builds on that.

use super::operation::*;
use crate::backend::*;
use crate::config::KvChoice;
use crate::quant::Format::{self, *};

/// The shortest row that every format can hold.
const WIDTH: usize = 256;
const FP16: KvLayout = KvLayout::in_vram(KvChoice::Fp16);
const INT8: KvLayout = KvLayout::in_vram(KvChoice::Int8);
const INT4: KvLayout = KvLayout::in_vram(KvChoice::Int4);

pub fn operations() -> Vec<Operation> {
    [projections(), tiles(), networks(), residual(), sequences(), described(), [64, 72].map(Operation::Encoder).into()]
        .concat()
}

fn small_ffn(formats: [Format; 3]) -> Ffn {
    ffn(formats, WIDTH, formats[2].block_values().max(128))
}

/// An F16 `down` does not round the hidden layer to 8 bits, which would hide a small error in it.
fn unrounded(format: Format) -> Ffn {
    small_ffn([format, format, F16])
}

fn llama(shape: AttentionShape) -> Attention {
    Attention::new(shape, MEMORY, Rope::new(32, 1e5, Pairing::Neighbours))
}

pub fn mixer(width: usize, streams: usize, rank: usize, [down, up]: [Format; 2], inject: Option<Format>) -> Operation {
    let wide = streams * width;
    let inject = inject.map(|format| matrix(format, streams, wide));
    Operation::Mix(Mixer { norm: rms_norm(width), down: matrix(down, rank, wide), up: matrix(up, wide, rank), inject })
}

fn projections() -> Vec<Operation> {
    let alone = Format::ALL.iter().map(|&format| Operation::Project(vec![matrix(format, 40, WIDTH).into()]));
    // Rows that take a block several rounds, in formats that share the kernel for any format.
    let together = [(Q5_K, 136), (IQ3_S, 16), (BF16, 24), (F32, 1)].map(|(format, rows)| matrix(format, rows, 2560));
    // A vocabulary of one slice, and of two.
    let heads = [matrix(Q6_K, 96, WIDTH), matrix(Q8_0, 4200, 32)].map(|matrix| Operation::Head(matrix.into()));
    alone.chain([Operation::Project(together.map(Linear::from).into())]).chain(heads).collect()
}

fn tiles() -> Vec<Operation> {
    let dense = [matrix(BF16, 260, 384), matrix(F16, 21, 128)].map(|matrix| Operation::Tiles(matrix, false));
    // One format for each MMQ kernel. Q2_0 comes twice, as sm_90 has other tiles for it if its sizes are even.
    let routed =
        [(IQ4_NL, 20, 160), (NVFP4, 20, 192), (IQ2_S, 20, WIDTH), (Q4_K, 20, WIDTH), (Q2_0, 18, 192), (Q2_0, 132, 384)];
    let routed = routed.map(|(format, rows, columns)| Operation::Tiles(matrix(format, rows, columns), true));
    dense.into_iter().chain(routed).collect()
}

fn networks() -> Vec<Operation> {
    let gated = |ffn: Ffn, format| Some(SharedExpert { ffn, gate: Some(matrix(format, 1, ffn.gate.columns)) });
    let alone = Format::ALL.iter().map(|&format| Mixture::new(small_ffn([format; 3]), 1, 3));
    let tiny = Mixture::new(tiny_ffn(), 2, 3);
    let others = [
        Mixture { shared: gated(unrounded(Q6_K), F32), ..Mixture::new(unrounded(Q2_0), 2, 3) },
        Mixture { router: Router::top_k(matrix(BF16, 512, 32), 10), shared: gated(tiny_ffn(), BF16), ..tiny },
        Mixture { all_in_vram: true, ..tiny },
    ];
    alone.chain(others).map(Operation::Moe).chain([Operation::Ffn(small_ffn([Q4_K, Q5_K, Q5_0]))]).collect()
}

fn residual() -> Vec<Operation> {
    vec![
        Operation::Norm(rms_norm(576), 1),
        Operation::Norm(rms_norm(96), 4),
        // Widths that suit the matrix units, and widths that do not.
        mixer(WIDTH, 4, 96, [BF16, BF16], Some(BF16)),
        mixer(WIDTH, 4, 96, [Q8_0, Q8_0], Some(BF16)),
        mixer(1312, 2, 96, [BF16, BF16], Some(F32)),
        mixer(288, 4, 96, [Q8_0, Q8_0], Some(BF16)),
        // Streams that start inside a block.
        mixer(192, 4, 96, [Q4_K, Q5_0], Some(Q6_K)),
        mixer(64, 4, 96, [F16, F32], None),
        Operation::DraftInput(Streams { count: 2, width: 288 }),
    ]
}

fn sequences() -> Vec<Operation> {
    let delta = |key_heads, value_heads, head_width| DeltaShape {
        key_heads,
        value_heads,
        head_width,
        taps: 4,
        neighbours_share: false,
    };
    let plain = AttentionShape::full(6, 2, 64);
    // Qwen's heads are the widest, which have code of their own.
    let qwen = |heads, indexer| Attention {
        rope: Rope { sections: [11, 11, 10], ..Rope::new(32, 1e7, Pairing::Halves) },
        gated: true,
        query_norm: Some(rms_norm(256)),
        key_norm: Some(rms_norm(256)),
        ..llama(AttentionShape { indexer, ..AttentionShape::full(heads, 1, 256) })
    };
    let indexer = IndexerShape { heads: 4, head_width: 128, block: 4, chosen_blocks: 6 };
    vec![
        Operation::DeltaNet(delta(1, 3, 128), Gate::Sigmoid),
        Operation::DeltaNet(DeltaShape { neighbours_share: true, ..delta(2, 4, 64) }, Gate::Silu),
        Operation::Ngram(Streams { count: 2, width: 160 }, 4, 3),
        Operation::Attention(llama(plain), KvLayout { paged: true, ..FP16 }),
        Operation::Attention(llama(plain), INT8),
        Operation::Attention(llama(plain), KvLayout { paged: true, ..INT4 }),
        Operation::Attention(qwen(12, None), FP16),
        Operation::Attention(qwen(2, Some(indexer)), KvLayout { paged: true, ..INT8 }),
    ]
}

/// The fields of the layer descriptions that the operations above leave at their plainest.
fn described() -> Vec<Operation> {
    let biased = |matrix| Linear { matrix, bias: Some(VECTOR) };
    let bare = |group| Norm { weight: None, ..rms_norm(group) };
    let layer_norm = |group| Norm { kind: NormKind::Layer, bias: Some(VECTOR), ..rms_norm(group) };
    let clamped = Activation::ClampedSwiglu { alpha: 1.702, limit: 0.5 };
    let activated = |activation| Ffn { activation, ..unrounded(Q8_0) };
    let routed @ Mixture { router, .. } = Mixture::new(tiny_ffn(), 4, 24);
    let groups = |ranked_by| Some(ExpertGroups { count: 4, used: 2, ranked_by });
    let sigmoid =
        Router { scoring: Scoring::Sigmoid, choice_bias: Some(VECTOR), groups: groups(2), scale: 2.5, ..router };
    let softmax = Router {
        logits: biased(router.logits.matrix),
        groups: groups(1),
        renormalise: false,
        expert_scales: Some(VECTOR),
        ..router
    };
    let ungated = Some(SharedExpert { ffn: tiny_ffn(), gate: None });
    let frequencies = (0..20).map(|pair| 0.9 / f64::from(1 + pair * pair)).collect();
    let rope = Rope { frequencies, pairing: Pairing::Halves, magnitude: 1.2, sections: [8, 8, 4] };
    let plain = AttentionShape::full(6, 2, 64);
    let with_sinks = |shape| Attention { sinks: Some(VECTOR), ..llama(shape) };
    let normed = Attention {
        gated: true,
        query_norm: Some(layer_norm(96)),
        key_norm: Some(rms_norm(96)),
        value_norm: Some(bare(64)),
        ..llama(AttentionShape { key_width: 96, ..plain })
    };
    let wide = Attention { rope: Rope::new(256, 1e4, Pairing::Halves), ..llama(AttentionShape::full(2, 1, 512)) };
    let latent = AttentionShape { value_width: 512, latent: true, ..AttentionShape::full(3, 1, 64) };
    vec![
        Operation::ProjectHeads(matrix(Q8_0, 3 * 96, WIDTH), 3),
        Operation::ProjectHeads(matrix(F16, 2 * 160, 64), 2),
        Operation::Activate(Activation::Gelu, 96),
        Operation::Project(vec![biased(matrix(Q8_0, 40, WIDTH)), biased(matrix(F16, 24, WIDTH))]),
        Operation::Head(Head { soft_cap: Some(2.0), ..matrix(Q8_0, 96, WIDTH).into() }),
        Operation::Norm(bare(96), 2),
        Operation::Norm(layer_norm(288), 2),
        Operation::Ffn(activated(Activation::Gelu)),
        Operation::Moe(Mixture { has_biases: true, ..Mixture::new(activated(clamped), 2, 3) }),
        Operation::Moe(Mixture { has_biases: true, ..Mixture::new(ffn([MXFP4; 3], 160, 96), 2, 3) }),
        Operation::Moe(Mixture { router: sigmoid, shared: ungated, ..routed }),
        Operation::Moe(Mixture { router: softmax, ..routed }),
        Operation::Attention(Attention { rope, soft_cap: Some(2.0), ..with_sinks(plain) }, FP16),
        Operation::Attention(normed, INT8),
        Operation::Attention(with_sinks(AttentionShape { window: Some(20), ..plain }), FP16),
        Operation::Attention(wide, FP16),
        Operation::Attention(llama(AttentionShape { value_width: 288, heads: 1, ..latent }), INT4),
        Operation::Attention(Attention { value_norm: Some(rms_norm(512)), ..llama(latent) }, INT8),
    ]
}
