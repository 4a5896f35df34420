//! A gated DeltaNet with its projections.

use super::binder::Binder;
use crate::Result;
use crate::backend::{Buffer, DeltaInputs, DeltaNet, DeltaShape, Gate, Linear, Matrix, MemoryShape, Ops};

pub struct DeltaBlock {
    projections: [(Buffer, Linear); 4],
    inputs: DeltaInputs,
    layer: DeltaNet,
    heads: Buffer,
    output: Linear,
}

fn shape(binder: &Binder, neighbours_share: bool) -> Result<DeltaShape> {
    Ok(DeltaShape {
        key_heads: binder.size("ssm.group_count")?,
        value_heads: binder.size("ssm.time_step_rank")?,
        head_width: binder.size("ssm.state_size")?,
        taps: binder.size("ssm.conv_kernel")?,
        neighbours_share,
    })
}

/// For a file whose value heads take the key heads in turns.
pub fn bind(binder: &mut Binder, gate: Gate) -> Result<Box<DeltaBlock>> {
    let shape = shape(binder, false)?;
    let heads = shape.value_heads;
    let [qkv, gates] = qkv_and_gates(binder, shape)?;
    let [beta, alpha] = binder.stack("ssm_beta_alpha", binder.width()?, [("ssm_beta", heads), ("ssm_alpha", heads)])?;
    bind_rest(binder, shape, gate, [qkv, gates, alpha, beta])
}

/// For a file in the checkpoint's order, in which each key head comes with a run of value heads.
pub fn bind_grouped(binder: &mut Binder, gate: Gate) -> Result<Box<DeltaBlock>> {
    let shape @ DeltaShape { key_heads, value_heads, head_width: head, .. } = shape(binder, true)?;
    binder.check(
        value_heads.is_multiple_of(key_heads),
        format_args!("{value_heads} value heads cannot share {key_heads} key heads"),
    )?;
    let run = value_heads / key_heads;
    let [qkv, gates] = match binder.has("ssm_in")? {
        true => binder.ungroup("ssm_in", binder.width()?, key_heads, [&[head, head, run * head], &[run * head]])?,
        false => qkv_and_gates(binder, shape)?,
    };
    let [beta, alpha] = binder.ungroup("ssm_ba", binder.width()?, key_heads, [&[run], &[run]])?;
    bind_rest(binder, shape, gate, [qkv, gates, alpha, beta])
}

fn qkv_and_gates(binder: &mut Binder, shape: DeltaShape) -> Result<[Matrix; 2]> {
    let parts = [("attn_qkv", shape.channels()), ("attn_gate", shape.value_heads * shape.head_width)];
    binder.stack("attn_qkv_gate", binder.width()?, parts)
}

fn bind_rest(
    binder: &mut Binder,
    shape: DeltaShape,
    gate: Gate,
    [qkv, gates, alpha, beta]: [Matrix; 4],
) -> Result<Box<DeltaBlock>> {
    let width = binder.width()?;
    let heads = shape.value_heads;
    let channels = shape.channels();
    let values = heads * shape.head_width;
    let inputs = DeltaInputs {
        qkv: binder.temporary("DeltaNet", "delta qkv", channels),
        gate: binder.temporary("DeltaNet", "delta gate", values),
        alpha: binder.buffer("delta alpha", heads),
        beta: binder.buffer("delta beta", heads),
    };
    Ok(Box::new(DeltaBlock {
        projections: [(inputs.qkv, qkv), (inputs.gate, gates), (inputs.alpha, alpha), (inputs.beta, beta)]
            .map(|(out, matrix)| (out, matrix.into())),
        inputs,
        layer: DeltaNet {
            shape,
            convolution: binder.vector("ssm_conv1d", &[shape.taps, channels])?,
            decay: binder.vector("ssm_a", &[heads])?,
            decay_bias: binder.vector("ssm_dt.bias", &[heads])?,
            norm: binder.norm("ssm_norm", shape.head_width, 1)?,
            gate,
            memory: binder.loader.declare_memory(MemoryShape::DeltaNet(shape)),
        },
        heads: binder.buffer("heads", values),
        output: binder.matrix("ssm_out", values, width)?.into(),
    }))
}

impl DeltaBlock {
    pub fn apply(&self, ops: &mut dyn Ops, y: Buffer, x: Buffer) -> Result<()> {
        ops.project(&self.projections, x)?;
        ops.delta_net(self.heads, &self.inputs, &self.layer)?;
        ops.project(&[(y, self.output)], self.heads)
    }
}
