//! Gives operations their weights, and turns them into declarations, a program, and the buffers to compare afterwards.

use half::bf16;

use super::compare::{BYTES, HALF, SAME_BYTES, SINGLE};
use super::inputs::{self, IsClear};
use super::operation::{EPSILON, KvLayout, Mixture, Operation, Streams, format, matrix, rms_norm};
use super::weights::{WEIGHT_RMS, WeightFile};
use crate::Result;
use crate::backend::*;
use crate::gguf::Rows;
use crate::quant::Format;

/// The RMS of a mixer's gates before their sigmoid. Much less would hide a fault, and much more would amplify rounding.
const MIXER_GATE_RMS: f32 = 2.0;

type Step = Box<dyn Fn(&mut dyn Ops) -> Result<()>>;
/// In a decode window, and in a prompt chunk.
type Tolerances = [f32; 2];

/// A buffer to compare.
pub struct Output {
    /// The number of its operation.
    pub operation: usize,
    pub name: &'static str,
    pub buffer: Buffer,
    pub tolerances: Tolerances,
}

/// Operations that each start from the same input, so that none inherits another's rounding.
pub struct Workload {
    pub declared: Declared,
    pub target: Vec<Step>,
    pub draft: Vec<Step>,
    pub outputs: Vec<Output>,
    pub choices: Vec<IsClear>,
    weights: WeightFile,
    x: Buffer,
    /// The number of the operation that is being added.
    operation: usize,
}

impl Workload {
    pub fn new(operations: &[Operation]) -> Result<Self> {
        let mut declared = Declared::default();
        let x = declared.declare_buffer(operations[0].input_width());
        let target: Vec<Step> = vec![Box::new(move |ops| ops.embed(x))];
        let weights = WeightFile::new()?;
        let mut workload =
            Self { declared, target, draft: vec![], outputs: vec![], choices: vec![], weights, x, operation: 0 };
        for operation in operations {
            workload.add(operation)?;
            workload.operation += 1;
        }
        Ok(workload)
    }

    fn add(&mut self, operation: &Operation) -> Result<()> {
        let x = self.x;
        match *operation {
            Operation::Project(ref blanks) => {
                let part = |&blank: &Linear| {
                    let linear = self.linear(blank, 1.0)?;
                    Ok((self.output("output", blank.matrix.rows, [SINGLE, HALF]), linear))
                };
                let parts = blanks.iter().map(part).collect::<Result<Vec<_>>>()?;
                self.then(move |ops| ops.project(&parts, x))
            }
            Operation::ProjectHeads(blank, _) => {
                let matrix = self.matrix(blank)?;
                let out = self.output("output", blank.rows, [SINGLE; 2]);
                self.then(move |ops| ops.project_heads(out, x, matrix))
            }
            Operation::Activate(activation, width) => {
                let [gate, up] = [self.derived(width)?, self.derived(3 * width)?];
                self.then_with_copies(width, [SINGLE; 2], move |ops, out| {
                    ops.activate(out, gate, up, width, activation)
                })
            }
            Operation::Head(blank) => {
                let head = Head { matrix: self.matrix(blank.matrix)?, scale: 1.5, ..blank };
                self.then(move |ops| ops.head(x, &head))
            }
            Operation::Ffn(blank) => {
                let ffn = self.ffn(blank)?;
                let y = self.ffn_output(blank, None);
                self.then(move |ops| ops.ffn(y, x, &ffn))
            }
            Operation::Moe(blank) => {
                let moe = self.moe(blank)?;
                let y = self.ffn_output(blank.expert, blank.shared);
                self.then(move |ops| ops.moe(y, x, &moe))
            }
            Operation::Mix(blank) => self.add_mixer(blank),
            Operation::Norm(blank, groups) => self.add_norm(blank, groups),
            Operation::DraftInput(streams) => self.add_draft_input(streams),
            Operation::DeltaNet(shape, gate) => self.add_delta_net(shape, gate),
            Operation::Attention(ref blank, kv) => self.add_attention(blank, kv),
            Operation::Ngram(streams, taps, dilation) => self.add_ngram(streams, taps, dilation),
            Operation::Tiles(..) | Operation::Encoder(_) => unreachable!("it takes no passes"),
        }
    }

    fn then(&mut self, step: impl Fn(&mut dyn Ops) -> Result<()> + 'static) -> Result<()> {
        self.target.push(Box::new(step));
        Ok(())
    }

    fn compare(&mut self, name: &'static str, buffer: Buffer, tolerances: Tolerances) {
        self.outputs.push(Output { operation: self.operation, name, buffer, tolerances });
    }

    fn output(&mut self, name: &'static str, width: usize, tolerances: Tolerances) -> Buffer {
        let buffer = self.declared.declare_buffer(width);
        self.compare(name, buffer, tolerances);
        buffer
    }

    /// The output of a network. A quantised `down` rounds its input to 8 bits on some routes and not on others.
    fn ffn_output(&mut self, ffn: Ffn, shared: Option<SharedExpert>) -> Buffer {
        let rounds = |ffn: Ffn| format(ffn.down).is_quantised();
        let in_chunks = if rounds(ffn) || shared.is_some_and(|shared| rounds(shared.ffn)) { BYTES } else { HALF };
        self.output("output", self.x.width, [SINGLE, in_chunks])
    }

    fn matrix(&mut self, blank: Matrix) -> Result<Matrix> {
        Ok(self.declared.declare_matrix(self.weights.random(blank)?))
    }

    fn vector(&mut self, count: usize, middle: f32, spread: f32) -> Vector {
        self.declared.declare_vector(self.weights.values(count, middle, spread))
    }

    fn linear(&mut self, Linear { matrix, bias }: Linear, bias_spread: f32) -> Result<Linear> {
        Ok(Linear { matrix: self.matrix(matrix)?, bias: bias.map(|_| self.vector(matrix.rows, 0.0, bias_spread)) })
    }

    fn norm(&mut self, blank: Norm, groups: usize, gain: f32) -> Norm {
        let weight = blank.weight.map(|_| self.vector(blank.group * groups, gain, gain / 4.0));
        let bias = blank.bias.map(|_| self.vector(blank.group * groups, 0.0, 0.5));
        Norm { weight, bias, epsilon: EPSILON, ..blank }
    }

    fn ffn(&mut self, Ffn { gate, up, down, activation }: Ffn) -> Result<Ffn> {
        let ffn = Ffn { gate: self.matrix(gate)?, up: self.matrix(up)?, down: self.matrix(down)?, activation };
        self.declared.declare_ffn(&ffn);
        Ok(ffn)
    }

    fn moe(&mut self, blank: Mixture) -> Result<Moe> {
        let count = blank.experts();
        let logits = self.linear(blank.router.logits, 0.1)?;
        let choice_bias = blank.router.choice_bias.map(|_| self.vector(count, 0.0, 0.1));
        let expert_scales = blank.router.expert_scales.map(|_| self.vector(count, 1.0, 0.5));
        let router = Router { logits, choice_bias, expert_scales, ..blank.router };
        self.choices.push(inputs::experts(&self.declared, router)?);

        let Ffn { gate, up, down, activation } = blank.expert;
        let mut stack = |blank: Matrix| self.weights.random(Matrix { rows: count * blank.rows, ..blank });
        let [gates, ups, downs] = [stack(gate)?, stack(up)?, stack(down)?];
        let mut biases = |blank: Matrix| self.weights.random(matrix(Format::F32, count * blank.rows, 1));
        let biases = if blank.has_biases { Some([biases(gate)?, biases(up)?, biases(down)?]) } else { None };
        let sources = (0..count).map(|index| {
            let own = |stack: &Rows| stack.slice(index * stack.count / count..(index + 1) * stack.count / count);
            let biases = biases.as_ref().map(|stacks| stacks.each_ref().map(own).into());
            ExpertRows { gate: own(&gates), up: own(&ups), down: own(&downs), biases }
        });
        let experts = self.declared.declare_experts(sources.collect(), router.used, activation);
        let shared = |SharedExpert { ffn, gate }| {
            Ok(SharedExpert { ffn: self.ffn(ffn)?, gate: gate.map(|gate| self.matrix(gate)).transpose()? })
        };
        Ok(Moe { activation, shared: blank.shared.map(shared).transpose()?, ..Moe::new(router, experts) })
    }

    /// A buffer of `width` values that follow from the input, and the matrix that makes them.
    /// Its weights are ±1/4, so every backend gets the same bits, even by way of FP16.
    fn derived_with_matrix(&mut self, width: usize) -> Result<(Buffer, Matrix)> {
        let x = self.x;
        let signs = self.weights.values(width * x.width, 0.0, 1.0);
        let bytes: Vec<_> = signs.iter().flat_map(|sign| bf16::from_f32(sign.signum() / 4.0).to_le_bytes()).collect();
        let matrix = self.declared.declare_matrix(self.weights.append(Format::BF16, width, x.width, &bytes)?);
        let out = self.declared.declare_buffer(width);
        self.then(move |ops| ops.project(&[(out, matrix.into())], x)).map(|()| (out, matrix))
    }

    fn derived(&mut self, width: usize) -> Result<Buffer> {
        Ok(self.derived_with_matrix(width)?.0)
    }

    /// A kernel whose output feeds a matrix also writes it in 8 bits and in FP16. Only a matmul that comes straight
    /// after it reads those copies.
    fn read_copies(&mut self, x: Buffer, columns: usize, tolerances: Tolerances) -> Result<Step> {
        const ROWS: usize = 64;
        let mut part = |name, format, own: Tolerances| -> Result<_> {
            let out = self.output(name, x.width / columns * ROWS, [0, 1].map(|path| tolerances[path] + own[path]));
            Ok((out, self.matrix(matrix(format, ROWS, columns))?.into()))
        };
        let parts =
            [part("8-bit output", Format::Q8_0, [SAME_BYTES, BYTES])?, part("FP16 output", Format::BF16, [0.0, HALF])?];
        Ok(Box::new(move |ops| ops.project(&parts, x)))
    }

    /// Adds a step that writes a new output of `width` values, and its copies.
    fn then_with_copies(
        &mut self,
        width: usize,
        tolerances: Tolerances,
        step: impl Fn(&mut dyn Ops, Buffer) -> Result<()> + 'static,
    ) -> Result<()> {
        let out = self.output("output", width, tolerances);
        let copies = self.read_copies(out, width, tolerances)?;
        self.then(move |ops| step(ops, out).and_then(|()| copies(ops)))
    }

    /// Mixes twice, because the second mixer also adds the branch before it to the residual.
    fn add_mixer(&mut self, blank: Mixer) -> Result<()> {
        let width = blank.norm.group;
        let streams = blank.down.columns / width;
        let is_quantised = Operation::Mix(blank).matrices().iter().any(|&matrix| format(matrix).is_quantised());
        let tolerances = if is_quantised { [SAME_BYTES, BYTES] } else { [SINGLE, HALF] };
        let gain = WEIGHT_RMS.powi(2) * ((streams * width * blank.down.rows) as f32).sqrt() / streams as f32;
        let mixer = Mixer {
            down: self.matrix(blank.down)?,
            up: self.matrix(blank.up)?,
            inject: blank.inject.map(|inject| self.matrix(inject)).transpose()?,
            norm: self.norm(blank.norm, streams, MIXER_GATE_RMS / gain),
        };
        self.declared.declare_mixer(&mixer);

        let [residual, branch, factors] =
            [self.derived(streams * width)?, self.derived(width)?, self.derived(streams)?];
        self.compare("residual", residual, tolerances);
        let mix = |this: &mut Self| {
            let inject = mixer.inject.map(|_| this.output("factors", streams, tolerances));
            this.then_with_copies(width, tolerances, move |ops, x| ops.mix(x, inject, residual, &mixer))
        };
        mix(self)?;
        self.then(move |ops| ops.add(residual, branch, Scale::PerStream(factors)))?;
        mix(self)
    }

    /// The first addition is folded into the norm, and the second runs alone.
    fn add_norm(&mut self, blank: Norm, groups: usize) -> Result<()> {
        let norm = self.norm(blank, groups, 1.0);
        let [residual, branch] = [self.derived(groups * norm.group)?, self.derived(norm.group)?];
        self.compare("residual", residual, [SINGLE; 2]);
        self.then(move |ops| ops.add(residual, branch, Scale::Constant(0.7)))?;
        self.then_with_copies(residual.width, [SINGLE; 2], move |ops, out| ops.norm(out, residual, &norm))?;
        self.then(move |ops| ops.add(residual, branch, Scale::Sum(-0.3)))
    }

    fn add_draft_input(&mut self, Streams { count, width }: Streams) -> Result<()> {
        let [shared, hidden] = [self.derived(width)?, self.derived(count * width)?];
        let gathered = self.declared.declare_buffer(hidden.width);
        let pairs = self.output("output", 2 * hidden.width, [SINGLE; 2]);
        let embedding = self.output("embedding", count * self.x.width, [SINGLE; 2]);
        let copies = self.read_copies(pairs, 2 * width, [SINGLE; 2])?;
        self.draft.push(Box::new(move |ops| {
            ops.embed(embedding)?;
            ops.gather(gathered, hidden)?;
            ops.concatenate(pairs, shared, gathered)?;
            copies(ops)
        }));
        Ok(())
    }

    fn add_delta_net(&mut self, shape: DeltaShape, gate: Gate) -> Result<()> {
        let DeltaShape { value_heads: heads, head_width, taps, .. } = shape;
        let inputs = DeltaInputs {
            qkv: self.derived(shape.channels())?,
            gate: self.derived(heads * head_width)?,
            alpha: self.derived(heads)?,
            beta: self.derived(heads)?,
        };
        let layer = DeltaNet {
            shape,
            memory: self.declared.declare_memory(MemoryShape::DeltaNet(shape)),
            convolution: self.vector(taps * shape.channels(), 0.0, 1.0),
            // Slow enough that the state carries rows from one pass into the next.
            decay: self.vector(heads, -0.06, 0.04),
            decay_bias: self.vector(heads, 0.0, 0.5),
            norm: self.norm(rms_norm(head_width), 1, 1.0),
            gate,
        };
        self.then_with_copies(heads * head_width, [HALF; 2], move |ops, out| ops.delta_net(out, &inputs, &layer))
    }

    fn add_attention(&mut self, blank: &Attention, kv: KvLayout) -> Result<()> {
        let AttentionShape { heads, kv_heads, key_width, value_width, indexer, .. } = blank.shape;
        let (index, index_norms) = indexer.map(|shape| self.indexer(shape, &blank.rope)).transpose()?.unzip();
        let inputs = AttentionInputs {
            query: self.derived(heads * (key_width + if blank.gated { value_width } else { 0 }))?,
            key: self.derived(kv_heads * key_width)?,
            value: self.derived(kv_heads * value_width)?,
            index,
            latent_query: blank.shape.latent.then(|| self.derived(heads * value_width)).transpose()?,
        };
        let layer = Attention {
            memory: self.declared.declare_memory(MemoryShape::Attention(blank.shape)),
            // A model's own scale suits only its own weights.
            scale: (blank.shape.scored_width() as f32).sqrt().recip(),
            query_norm: blank.query_norm.map(|norm| self.norm(norm, 1, 1.0)),
            key_norm: blank.key_norm.map(|norm| self.norm(norm, 1, 1.0)),
            value_norm: blank.value_norm.map(|norm| self.norm(norm, 1, 1.0)),
            sinks: blank.sinks.map(|_| self.vector(heads, 1.0, 2.0)),
            index_norms,
            ..blank.clone()
        };
        let attend = move |ops: &mut dyn Ops, out| ops.attention(Some(out), &inputs, &layer);
        self.then_with_copies(heads * value_width, [if kv.format.bits() < 16 { BYTES } else { HALF }; 2], attend)
    }

    fn indexer(&mut self, shape: IndexerShape, rope: &Rope) -> Result<(IndexInputs, HeadNorms)> {
        let (query, query_matrix) = self.derived_with_matrix(shape.heads * shape.head_width)?;
        let query_norm = self.norm(rms_norm(shape.head_width), 1, 1.0);
        let (key, key_matrix) = self.derived_with_matrix(shape.head_width)?;
        let norms = HeadNorms { query: query_norm, key: self.norm(query_norm, 1, 1.0) };
        self.choices.push(inputs::blocks(&self.declared, shape, [query_matrix, key_matrix], norms, rope.clone())?);
        Ok((IndexInputs { query, key }, norms))
    }

    fn add_ngram(&mut self, Streams { count, width }: Streams, taps: usize, dilation: usize) -> Result<()> {
        let wide = count * width;
        let [residual, key, value] = [self.derived(wide)?, self.derived(wide)?, self.derived(width)?];
        let memory = self.declared.declare_memory(MemoryShape::Ngram { width: wide, history: (taps - 1) * dilation });
        let [key_norm, query_norm, convolution_norm] = [(); 3].map(|()| self.norm(rms_norm(width), count, 1.0));
        let convolution = self.vector(taps * wide, 0.0, 1.0);
        let layer = Ngram { memory, key_norm, query_norm, convolution_norm, convolution, taps, dilation };
        self.compare("residual", residual, [SINGLE; 2]);
        self.then(move |ops| ops.ngram(residual, key, value, &layer))
    }
}
