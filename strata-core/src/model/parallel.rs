//! A dense network beside routed experts, each with a norm before and after it.

use super::binder::Binder;
use crate::Result;
use crate::backend::{Buffer, Ffn, Moe, Norm, Ops, Scale};

pub struct ParallelBlock {
    dense: Ffn,
    moe: Moe,
    after_dense: Norm,
    before_router: Norm,
    before_experts: Norm,
    after_experts: Norm,
    router_input: Buffer,
    /// A network's output before its norm.
    output: Buffer,
}

impl ParallelBlock {
    pub fn bind(binder: &mut Binder, dense: Ffn, moe: Moe) -> Result<Box<Self>> {
        let width = binder.width()?;
        let before_experts = binder.norm("pre_ffw_norm_2", width, 1)?;
        let router_scale = binder.values("ffn_gate_inp.scale", &[width])?;
        let router_scale = router_scale.iter().map(|scale| scale / (width as f32).sqrt()).collect();
        let router_input = binder.buffer("router input", width);
        Ok(Box::new(Self {
            dense,
            moe: Moe { router_input: Some(router_input), ..moe },
            after_dense: binder.norm("post_ffw_norm_1", width, 1)?,
            before_router: Norm { weight: Some(binder.loader.declare_vector(router_scale)), ..before_experts },
            before_experts,
            after_experts: binder.norm("post_ffw_norm_2", width, 1)?,
            router_input,
            output: binder.buffer("network output", width),
        }))
    }

    /// `x` is the dense network's input, and is overwritten.
    pub fn apply(&self, ops: &mut dyn Ops, y: Buffer, x: Buffer, residual: Buffer) -> Result<()> {
        ops.ffn(self.output, x, &self.dense)?;
        ops.norm(y, self.output, &self.after_dense)?;
        ops.norm(self.router_input, residual, &self.before_router)?;
        ops.norm(x, residual, &self.before_experts)?;
        ops.moe(self.output, x, &self.moe)?;
        ops.norm(x, self.output, &self.after_experts)?;
        ops.add(y, x, Scale::Constant(1.0))
    }
}
