//! A window's dense feed-forward networks.

use super::Recorder;
use crate::Result;
use crate::backend::Ffn;
use crate::gpu::args::*;
use crate::gpu::feed_forward::{FfnLauncher, Jobs};
use crate::gpu::pointer::Ptr;

impl Recorder<'_> {
    pub(super) fn dense_part(&self, ffn: &Ffn, out: Ptr<f32>) -> FfnPart {
        let [gate, up, weights] = [ffn.gate, ffn.up, ffn.down].map(|matrix| self.layout.weights.matrix(matrix));
        FfnPart {
            hidden: self.workspace.ffn[0].hidden,
            gate,
            up,
            down: ProjectPart { out, weights, ..ProjectPart::default() },
            activation: ffn.activation.into(),
        }
    }

    pub(super) fn dense_ffn(&self, part: FfnPart, x: Activations) -> Result<()> {
        self.ffn_launcher().hidden_layers(Jobs { dense: Some(part), routed: None }, None, x)?;
        self.multiply_window(&[(part.down.out, part.down.weights, 1)], part.hidden, self.rows, 1.0)
    }

    pub(super) fn ffn_launcher(&self) -> FfnLauncher<'_> {
        let Self { kernels, stream, rows, .. } = *self;
        FfnLauncher { device: self.context.gpu.device(), kernels, stream, routing: self.workspace.routing, rows }
    }
}
