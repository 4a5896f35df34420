//! Feed-forward networks, and routing among experts.

use super::ops::{Offload, Runner, Workspace};
use super::rows::{add_bias, row_of};
use crate::Result;
use crate::backend::{Buffer, Candidate, Ffn, Moe};
use crate::cpu::experts::Networks;
use crate::experts::{Job, Route};
use crate::quant::arithmetic::{Summation, sigmoid};

impl Runner<'_> {
    pub(super) fn feed_forward(&mut self, y: Buffer, x: Buffer, ffn: &Ffn) -> Result<()> {
        let (mut y, x) = (self.write(y), self.read(x));
        let routes = &mut self.workspace.routes;
        let weights = self.weights;
        routes.clear();
        routes.extend((0..self.pass.rows.len()).map(|row| Route { expert: 0, input: row, output: row }));
        let matrices = |_| [ffn.gate, ffn.up, ffn.down].map(|matrix| weights.matrix(matrix));
        self.compute.experts(&mut y, &x, routes, ffn.activation, &Networks::unbiased(&matrices), &mut || ())
    }

    pub(super) fn mixture(&mut self, y: Buffer, x: Buffer, moe: &Moe) -> Result<()> {
        if let Some(shared) = &moe.shared {
            self.feed_forward(y, x, &shared.ffn)?;
        }
        let simd = self.simd;
        let weights = self.weights;
        let rows = self.pass.rows.len();
        let width = y.width;
        let used = moe.router.used;
        let routed_by = self.read(moe.router_input.unwrap_or(x));
        let (mut y, x) = (self.write(y), self.read(x));
        let Workspace { temporaries: [logits, shared_logits, outputs], choices, routes, .. } = self.workspace;
        let (logits, shared_logits) = (logits.scratch(rows * moe.experts.count)?, shared_logits.scratch(rows)?);
        let outputs = outputs.scratch(rows * used * width)?;
        let shared_gate = moe.shared.and_then(|shared| shared.gate);
        let shared = shared_gate.map(|gate| (&mut *shared_logits, weights.matrix(gate)));
        let router = (&mut *logits, weights.matrix(moe.router.logits.matrix));
        self.compute.project([router].into_iter().chain(shared), &routed_by)?;
        add_bias(simd, logits, moe.router.logits.bias.map(|bias| weights.vector(bias)));

        let choice_bias = moe.router.choice_bias.map(|bias| weights.vector(bias));
        let choices = choices.choose(self.compute, logits, &moe.router, choice_bias)?;
        let route = |output: usize| Route { expert: choices[output].token as usize, input: output / used, output };
        routes.clear();
        routes.extend((0..choices.len()).map(route));
        routes.sort_unstable_by_key(|route| route.expert);
        let mut job = Job { out: outputs, x: &x, activation: moe.activation, summation: Summation::BySpan };
        let Offload { ram, files, routed } = self.offload;
        ram[moe.experts.id].compute(self.compute, files, &mut job, routes, Some(&|_| false))?;
        *routed += routes.len() as u64;

        let expert_scales = moe.router.expert_scales.map(|scales| weights.vector(scales));
        self.compute.pool.for_each_chunk(&mut y, width, |row, y| {
            if shared_gate.is_some() {
                simd.scale(y, sigmoid(shared_logits[row]));
            } else if moe.shared.is_none() {
                y.fill(0.0);
            }
            let outputs = row_of(outputs, row, used * width).chunks(width);
            for (&Candidate { token: expert, logit: weight }, output) in row_of(choices, row, used).iter().zip(outputs)
            {
                simd.add_scaled(y, output, weight * expert_scales.map_or(1.0, |scales| scales[expert as usize]));
            }
        });
        Ok(())
    }
}
