//! Lists the operations of a model, with its own shapes and formats, by running it on blanks.

use super::operation::*;
use crate::Result;
use crate::backend::*;
use crate::config::{KvChoice, Settings};
use crate::engine::plan::model_path;
use crate::gguf::{Gguf, Rows};
use crate::model::Outline;
use crate::quant::Format;

// Five sizes would only cost time. They are cut down, or checked apart from the others.
const MOST_LOGITS: usize = 16_384;
const MOST_EXPERTS: usize = 8;
const MOST_HEADS: usize = 8;
const MOST_USED: usize = 4;
const MOST_CHOSEN_BLOCKS: usize = 6;

/// Each operation of the model that the settings name, and of its MTP head. No matrix is read.
pub fn operations(settings: &Settings) -> Result<Vec<Operation>> {
    let gguf = Gguf::open(model_path(settings)?)?;
    let draft = settings.mtp.as_deref().map(Gguf::open).transpose()?;
    let format = if matches!(settings.kv, KvChoice::Auto | KvChoice::F32) { KvChoice::Fp16 } else { settings.kv };
    let kv = KvLayout { format, paged: settings.kv_resident > 0 };
    let mut survey = Survey { kv, ..Survey::default() };
    Outline::new(&gguf, draft.as_ref(), true, &mut survey)?.run(&mut survey)?;
    Ok(survey.found)
}

#[derive(Default)]
struct Survey {
    declared: Declared,
    kv: KvLayout,
    found: Vec<Operation>,
}

impl Survey {
    fn note(&mut self, operation: Operation) -> Result<()> {
        self.found.push(operation);
        Ok(())
    }

    fn note_tiles(&mut self, operation: &Operation, is_routed: bool) {
        self.found.extend(operation.matrices().into_iter().map(|matrix| Operation::Tiles(matrix, is_routed)));
    }

    /// For an operation whose matrices a prompt multiplies alike for every row.
    fn note_dense(&mut self, operation: Operation) -> Result<()> {
        self.note_tiles(&operation, false);
        self.note(operation)
    }
}

impl Declare for Survey {
    fn declared(&mut self) -> &mut Declared {
        &mut self.declared
    }

    fn declare_matrix(&mut self, source: Rows) -> Matrix {
        matrix(source.format, source.count, source.columns)
    }

    fn declare_vector(&mut self, _: Vec<f32>) -> Vector {
        VECTOR
    }

    fn declare_memory(&mut self, _: MemoryShape) -> Memory {
        MEMORY
    }
}

impl Ops for Survey {
    // These four are part of the operations that use them.
    fn embed(&mut self, _: Buffer) -> Result<()> {
        Ok(())
    }

    fn embed_ngrams(&mut self, _: Buffer) -> Result<()> {
        Ok(())
    }

    fn add(&mut self, _: Buffer, _: Buffer, _: Scale) -> Result<()> {
        Ok(())
    }

    fn gather(&mut self, _: Buffer, _: Buffer) -> Result<()> {
        Ok(())
    }

    fn concatenate(&mut self, _: Buffer, Buffer { width, .. }: Buffer, streams: Buffer) -> Result<()> {
        self.note(Operation::DraftInput(Streams { count: streams.width / width, width }))
    }

    fn norm(&mut self, _: Buffer, x: Buffer, norm: &Norm) -> Result<()> {
        self.note(Operation::Norm(*norm, x.width / norm.group))
    }

    fn mix(&mut self, _: Buffer, _: Option<Buffer>, _: Buffer, mixer: &Mixer) -> Result<()> {
        self.note_dense(Operation::Mix(*mixer))
    }

    fn project(&mut self, outputs: &[(Buffer, Linear)], _: Buffer) -> Result<()> {
        self.note_dense(Operation::Project(outputs.iter().map(|&(_, linear)| linear).collect()))
    }

    fn project_heads(&mut self, _: Buffer, x: Buffer, matrix: Matrix) -> Result<()> {
        let all = x.width / matrix.columns;
        let heads = all.min(MOST_HEADS);
        self.note(Operation::ProjectHeads(Matrix { rows: matrix.rows / all * heads, ..matrix }, heads))
    }

    fn activate(&mut self, out: Buffer, _: Buffer, _: Buffer, _: usize, activation: Activation) -> Result<()> {
        self.note(Operation::Activate(activation, out.width))
    }

    fn delta_net(&mut self, _: Buffer, _: &DeltaInputs, layer: &DeltaNet) -> Result<()> {
        self.note(Operation::DeltaNet(layer.shape, layer.gate))
    }

    fn attention(&mut self, _: Option<Buffer>, _: &AttentionInputs, layer: &Attention) -> Result<()> {
        let mut layer = layer.clone();
        if let Some(IndexerShape { chosen_blocks, .. }) = &mut layer.shape.indexer {
            *chosen_blocks = MOST_CHOSEN_BLOCKS.min(*chosen_blocks);
        }
        self.note(Operation::Attention(layer, self.kv))
    }

    fn ngram(&mut self, residual: Buffer, _: Buffer, Buffer { width, .. }: Buffer, layer: &Ngram) -> Result<()> {
        self.note(Operation::Ngram(Streams { count: residual.width / width, width }, layer.taps, layer.dilation))
    }

    fn ffn(&mut self, _: Buffer, _: Buffer, ffn: &Ffn) -> Result<()> {
        self.note_dense(Operation::Ffn(*ffn))
    }

    /// The router's matrices, its choice among tiny experts, and a few experts of the real size.
    fn moe(&mut self, _: Buffer, _: Buffer, &Moe { router, experts, activation, shared, .. }: &Moe) -> Result<()> {
        let routers = [router.logits.matrix].into_iter().chain(shared.and_then(|shared| shared.gate));
        self.note_dense(Operation::Project(routers.map(Linear::from).collect()))?;

        let tiny = Mixture::new(Ffn { activation, ..tiny_ffn() }, router.used, experts.count);
        let logits = Linear { bias: router.logits.bias, ..tiny.router.logits };
        self.note(Operation::Moe(Mixture { router: Router { logits, ..router }, ..tiny }))?;

        let ExpertLayout { columns, width, formats, bias_offsets, .. } =
            self.declared.expert_layers[experts.id].layout();
        let expert = Ffn { activation, ..ffn(formats, columns, width) };
        let mut few = Mixture::new(expert, MOST_USED.min(router.used), MOST_EXPERTS.min(experts.count));
        few.has_biases = bias_offsets.is_some();
        if let Some(SharedExpert { ffn, gate }) = shared {
            self.note_tiles(&Operation::Ffn(ffn), false);
            few.shared = Some(SharedExpert { ffn, gate: gate.map(|_| matrix(Format::F32, 1, columns)) });
        }
        self.note_tiles(&Operation::Moe(few), true);
        self.note(Operation::Moe(few))
    }

    fn head(&mut self, _: Buffer, head: &Head) -> Result<()> {
        let whole = head.matrix;
        let parts = [Matrix { rows: whole.rows.min(MOST_LOGITS), ..whole }, matrix(Format::Q8_0, whole.rows, 32)];
        parts.into_iter().try_for_each(|matrix| self.note(Operation::Head(Head { matrix, ..*head })))
    }
}
