//! Multi-head latent attention (MLA). A position keeps one latent and one RoPE key, which all heads share.
//!
//! A head's own keys and values are never made. The matrix that would make its keys of the latent goes onto its query
//! instead, and the one for its values onto its sum of latents.

use std::io::{self, Write};
use std::sync::Arc;

use half::f16;

use super::binder::Binder;
use super::{attention, rope};
use crate::Result;
use crate::backend::{
    Attention, AttentionInputs, AttentionShape, Buffer, Linear, Matrix, Norm, Ops, Pairing, read_values,
};
use crate::error::error;
use crate::gguf::{Rows, Shard};
use crate::quant::Format;

type Projection = (Buffer, Linear);

pub struct LatentBlock {
    /// Of the layer's input: the latent, the RoPE key, and then the queries or their low-rank form.
    projections: Vec<Projection>,
    low_rank: Option<LowRank>,
    /// The part of the queries that RoPE leaves alone, and the same for the latent.
    fixed_query: Buffer,
    latent_query: Buffer,
    keys: Matrix,
    inputs: AttentionInputs,
    layer: Attention,
    /// Each head's sum of latents, and of values.
    sums: Buffer,
    heads: Buffer,
    values: Matrix,
    output: Linear,
}

/// How queries are made of their low-rank form.
struct LowRank {
    input: Buffer,
    norm: Norm,
    normed: Buffer,
    queries: [Projection; 2],
}

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    rank: usize,
    /// The values of a head's key that RoPE leaves alone, and those that it turns.
    fixed: usize,
    turned: usize,
    value_width: usize,
}

impl Sizes {
    fn of(binder: &Binder) -> Result<Self> {
        // Older files give a head's widths under the plain keys, and newer ones the cache's.
        let width = |key: &str| binder.size_or(&format!("{key}_mla"), binder.size(key)?);
        let turned = binder.size("rope.dimension_count")?;
        let fixed = width("attention.key_length")?.saturating_sub(turned);
        let value_width = width("attention.value_length")?;
        binder.check(
            fixed > 0 && value_width.is_multiple_of(32),
            format_args!("heads with {fixed} values beside RoPE's and {value_width} outputs are not supported"),
        )?;
        binder.size_or("attention.head_count_kv", 1)?;
        let heads = binder.size("attention.head_count")?;
        Ok(Self { heads, rank: binder.size("attention.kv_lora_rank")?, fixed, turned, value_width })
    }
}

pub fn bind(binder: &mut Binder) -> Result<Box<LatentBlock>> {
    let width = binder.width()?;
    let sizes @ Sizes { heads, rank, fixed, turned, value_width } = Sizes::of(binder)?;
    let [key, value] = [binder.buffer("key", turned), binder.buffer("value", rank)];
    let latent = binder.ungroup("attn_kv_a_mqa", width, 1, [&[rank], &[turned]])?;
    let mut projections = vec![(value, latent[0].into()), (key, latent[1].into())];

    let fixed_query = binder.temporary("attention", "fixed query", heads * fixed);
    let query = binder.temporary("attention", "query", heads * turned);
    let queries = |binder: &mut Binder, name, columns| {
        let [fixed, turned] = binder.ungroup(name, columns, heads, [&[fixed], &[turned]])?;
        Ok([(fixed_query, fixed.into()), (query, turned.into())])
    };
    let low_rank = if binder.optional("attention.q_lora_rank")?.unwrap_or(0_usize) == 0 {
        projections.extend(queries(binder, "attn_q", width)?);
        None
    } else {
        let query_rank = binder.size("attention.q_lora_rank")?;
        let input = binder.buffer("low-rank query", query_rank);
        projections.push((input, binder.matrix("attn_q_a", width, query_rank)?.into()));
        Some(LowRank {
            input,
            norm: binder.norm("attn_q_a_norm", query_rank, 1)?,
            normed: binder.buffer("normed low-rank query", query_rank),
            queries: queries(binder, "attn_q_b", query_rank)?,
        })
    };

    let shape = AttentionShape { value_width: rank, latent: true, ..AttentionShape::full(heads, 1, turned) };
    let rope = rope::scaled(binder, turned, Pairing::Neighbours.into())?;
    let layer = Attention {
        scale: rope::score_factor(binder)? / ((fixed + turned) as f32).sqrt(),
        value_norm: Some(binder.norm("attn_kv_a_norm", rank, 1)?),
        ..attention::declare(binder, shape, rope)
    };
    let [keys, values] = head_matrices(binder, sizes)?.map(|rows| binder.loader.declare_matrix(rows));
    let latent_query = binder.temporary("attention", "latent query", heads * rank);
    Ok(Box::new(LatentBlock {
        projections,
        low_rank,
        fixed_query,
        latent_query,
        keys,
        inputs: AttentionInputs { latent_query: Some(latent_query), ..AttentionInputs::new(query, key, value) },
        layer,
        sums: binder.temporary("attention", "latent sums", heads * rank),
        heads: binder.buffer("heads", heads * value_width),
        values,
        output: binder.linear("attn_output", heads * value_width, width)?,
    }))
}

/// Each head's matrix from its query to the latent, and from the latent to its values.
fn head_matrices(binder: &Binder, Sizes { heads, rank, fixed, value_width, .. }: Sizes) -> Result<[Rows; 2]> {
    let rows = |name, shape: &[usize]| {
        let rows = binder.matrix_rows(name, shape)?;
        binder.check(rows.scales.is_none(), format_args!("tensor {} cannot have a scale", rows.name)).map(|()| rows)
    };
    if !binder.has("attn_kv_b")? {
        return Ok([rows("attn_k_b", &[fixed, rank, heads])?, rows("attn_v_b", &[rank, value_width, heads])?]);
    }
    binder.check(fixed.is_multiple_of(32), format_args!("keys with {fixed} values beside RoPE's are not supported"))?;
    let head = fixed + value_width;
    let both = rows("attn_kv_b", &[rank, heads * head])?;
    let keys = (0..heads).map(|index| both.slice(index * head..index * head + fixed));
    Ok([transposed(&Vec::from_iter(keys))?, both.pick((0..both.count).filter(|row| row % head >= fixed))])
}

/// The transposes of equal matrices, one after another, in a nameless file. Blocks cannot be transposed, so it is F16.
fn transposed(matrices: &[Rows]) -> Result<Rows> {
    let Rows { ref name, count, columns, .. } = matrices[0];
    let path = std::env::temp_dir();
    let failed = |cause: io::Error| error!(File, "{}: cannot hold a copy of tensor {name}: {cause}", path.display());
    let mut file = tempfile::tempfile().map_err(failed)?;
    for matrix in matrices {
        let values = read_values(matrix)?;
        let turned = (0..columns).flat_map(|column| values[column..].iter().step_by(columns));
        file.write_all(&Vec::from_iter(turned.flat_map(|&value| f16::from_f32(value).to_le_bytes())))
            .map_err(failed)?;
    }
    Ok(Rows::new(Arc::new(Shard { path, file }), name, 0, Format::F16, matrices.len() * columns, count))
}

impl LatentBlock {
    pub fn apply(&self, ops: &mut dyn Ops, y: Buffer, x: Buffer) -> Result<()> {
        ops.project(&self.projections, x)?;
        if let Some(LowRank { input, norm, normed, queries }) = &self.low_rank {
            ops.norm(*normed, *input, norm)?;
            ops.project(queries, *normed)?;
        }
        ops.project_heads(self.latent_query, self.fixed_query, self.keys)?;
        ops.attention(Some(self.sums), &self.inputs, &self.layer)?;
        ops.project_heads(self.heads, self.sums, self.values)?;
        ops.project(&[(y, self.output)], self.heads)
    }

    /// Adds the rows to the KV cache, and computes nothing else.
    pub fn store_kv(&self, ops: &mut dyn Ops, x: Buffer) -> Result<()> {
        ops.project(&self.projections[..2], x)?;
        ops.attention(None, &self.inputs, &self.layer)
    }
}
