//! Attention with its projections.

use super::binder::Binder;
use super::rope::{self, Convention};
use crate::Result;
use crate::backend::{
    Attention, AttentionInputs, AttentionShape, Buffer, IndexInputs, IndexerShape, Linear, MemoryShape, Ops, Rope,
};

pub struct AttentionBlock {
    projections: Vec<(Buffer, Linear)>,
    inputs: AttentionInputs,
    layer: Attention,
    heads: Buffer,
    output: Linear,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Default)]
pub struct KvSource {
    /// Whether the keys' projection is also the values'.
    pub keys_are_values: bool,
    /// Whether they are those that the last layer of its kind, windowed or not, has projected.
    pub is_borrowed: bool,
}

/// The shape that the usual keys give.
pub fn shape(binder: &Binder) -> Result<AttentionShape> {
    shape_of_kind(binder, "")
}

/// The same with the widths of the keys that end in `suffix`.
pub fn shape_of_kind(binder: &Binder, suffix: &str) -> Result<AttentionShape> {
    let heads = binder.size("attention.head_count")?;
    let kv_heads = binder.size_or("attention.head_count_kv", heads)?;
    let key_width = binder.size_or(&format!("attention.key_length{suffix}"), binder.width()? / heads)?;
    let value_width = binder.size_or(&format!("attention.value_length{suffix}"), key_width)?;
    binder.check(heads.is_multiple_of(kv_heads), format_args!("{heads} heads cannot share {kv_heads} key heads"))?;
    binder.check(value_width == key_width, "attention keys and values of different widths are not supported")?;
    Ok(AttentionShape::full(heads, kv_heads, key_width))
}

/// The sliding window of a layer that has one. Unless the file says otherwise, only every `period`th layer has none.
pub fn window(binder: &Binder, index: usize, period: usize) -> Result<Option<usize>> {
    let key = "attention.sliding_window_pattern";
    let slides = match binder.optional::<Vec<bool>>(key) {
        Ok(Some(_)) => binder.of_layer(key)? == Some(true),
        _ => !(index + 1).is_multiple_of(binder.optional(key)?.unwrap_or(period)),
    };
    let positions = binder.size("attention.sliding_window")?;
    Ok(slides.then_some(positions))
}

/// Declares a layer's KV cache, and describes plain attention with the file's RoPE and score scale.
pub fn describe(binder: &mut Binder, shape: AttentionShape, convention: impl Into<Convention>) -> Result<Attention> {
    let narrowest = shape.indexer.map_or(shape.key_width, |indexer| indexer.head_width.min(shape.key_width));
    let rope = rope::scaled(binder, narrowest, convention.into())?;
    let plain = declare(binder, shape, rope);
    Ok(Attention { scale: binder.scale_or("attention.scale", plain.scale)? * rope::score_factor(binder)?, ..plain })
}

/// Declares a layer's KV cache, and describes plain attention.
pub fn declare(binder: &mut Binder, shape: AttentionShape, rope: Rope) -> Attention {
    Attention::new(shape, binder.loader.declare_memory(MemoryShape::Attention(shape)), rope)
}

/// Binds the projections that a layer of this description needs.
pub fn bind(binder: &mut Binder, layer: Attention) -> Result<Box<AttentionBlock>> {
    bind_from(binder, layer, KvSource::default())
}

pub fn bind_from(binder: &mut Binder, layer: Attention, source: KvSource) -> Result<Box<AttentionBlock>> {
    let width = binder.width()?;
    let AttentionShape { heads, kv_heads, key_width, value_width, window, indexer, .. } = layer.shape;
    let gate_width = if layer.gated { value_width } else { 0 };
    let query = binder.temporary("attention", "query", heads * (key_width + gate_width));
    let [key, value] = if window.is_some() { ["windowed key", "windowed value"] } else { ["key", "value"] };
    let key = binder.buffer(key, kv_heads * key_width);
    let value = if source.keys_are_values { key } else { binder.buffer(value, kv_heads * value_width) };
    let [q, k, v] = [("attn_q", query.width), ("attn_k", key.width), ("attn_v", value.width)];
    let matrices = match source {
        KvSource { is_borrowed: true, .. } if binder.has("attn_qkv")? => {
            let all = binder.matrix_rows("attn_qkv", &[width, query.width + key.width + value.width])?;
            vec![binder.loader.declare_matrix(all.slice(0..query.width)).into()]
        }
        KvSource { is_borrowed: true, .. } => vec![binder.linear("attn_q", width, query.width)?],
        KvSource { keys_are_values: true, .. } => binder.linears("attn_qkv", width, [q, k])?.to_vec(),
        _ => binder.linears("attn_qkv", width, [q, k, v])?.to_vec(),
    };
    let mut projections = Vec::from_iter([query, key, value].into_iter().zip(matrices));

    let index = indexer.map(|IndexerShape { heads, head_width, .. }| IndexInputs {
        query: binder.buffer("index query", heads * head_width),
        key: binder.buffer("index key", head_width),
    });
    for (name, out) in index.iter().flat_map(|index| [("indexer.q_proj", index.query), ("indexer.k_proj", index.key)]) {
        projections.push((out, binder.matrix(name, width, out.width)?.into()));
    }
    Ok(Box::new(AttentionBlock {
        projections,
        inputs: AttentionInputs { index, ..AttentionInputs::new(query, key, value) },
        layer,
        heads: binder.buffer("heads", heads * value_width),
        output: binder.linear("attn_output", heads * value_width, width)?,
    }))
}

impl AttentionBlock {
    pub fn apply(&self, ops: &mut dyn Ops, y: Buffer, x: Buffer) -> Result<()> {
        ops.project(&self.projections, x)?;
        ops.attention(Some(self.heads), &self.inputs, &self.layer)?;
        ops.project(&[(y, self.output)], self.heads)
    }

    /// Adds the rows to the KV cache, and computes nothing else.
    pub fn store_kv(&self, ops: &mut dyn Ops, x: Buffer) -> Result<()> {
        ops.project(&self.projections, x)?;
        ops.attention(None, &self.inputs, &self.layer)
    }
}
