//! A sliding window's KV lies in a ring, which a long conversation goes round several times.

use super::*;
use crate::gpu::args::SLIDING_ROWS;

const WIDTH: usize = 32;
const SLIDING_WINDOW: usize = 70;
const POSITIONS: usize = 3 * SLIDING_ROWS;

/// One head that attends with its input as query, key and value.
struct OneHead {
    backend: Box<dyn Backend>,
    inputs: AttentionInputs,
    out: Buffer,
    layer: Attention,
}

impl OneHead {
    fn load(mut setup: Setup) -> Self {
        let shape = AttentionShape { window: Some(SLIDING_WINDOW), ..AttentionShape::full(1, 1, WIDTH) };
        let memory = setup.loader.declare_memory(MemoryShape::Attention(shape));
        let [query, key, value] = [(); 3].map(|()| setup.loader.declare_buffer(WIDTH));
        let Bench { backend, y: out, .. } = setup.load();
        let layer = Attention::new(shape, memory, Rope::new(WIDTH / 2, 1e4, Pairing::Halves));
        Self { backend, inputs: AttentionInputs::new(query, key, value), out, layer }
    }

    /// The outputs of one pass over these positions.
    fn run(&mut self, positions: std::ops::Range<usize>) -> Vec<f32> {
        let x = &random_values(POSITIONS * WIDTH, 1)[positions.start * WIDTH..positions.end * WIDTH];
        let rows: Vec<_> = positions.map(|position| Row { position, ..Row::default() }).collect();
        let pass = Pass {
            stage: Stage::Target,
            rows: &rows,
            is_chunk: rows.len() > MAX_WINDOW,
            is_short_prompt: false,
            outputs: 0..0,
            embeddings: &x,
            ngrams: &[],
            cancelled: None,
            meanwhile: None,
        };
        let Self { backend, inputs, out, layer } = self;
        let program = |ops: &mut dyn Ops| {
            [inputs.query, inputs.key, inputs.value].into_iter().try_for_each(|buffer| ops.embed(buffer))?;
            ops.attention(Some(*out), inputs, layer)
        };
        backend.run(&pass, &program).unwrap();
        let mut outputs = vec![0.0; x.len()];
        backend.read_buffer(*out, &mut outputs).unwrap();
        outputs
    }
}

#[test]
fn a_sliding_window_goes_round_its_ring_and_comes_back_with_a_checkpoint() {
    let passes = [0..600, 600..608, 608..650, 650..POSITIONS];
    let mut on_cpu = OneHead::load(Setup::on_cpu(WIDTH, WIDTH));
    let starts = (0..POSITIONS).step_by(MAX_WINDOW);
    let expected: Vec<_> = starts.flat_map(|start| on_cpu.run(start..start + MAX_WINDOW)).collect();
    for settings in gpus() {
        let mut head = OneHead::load(Setup::new(&settings, WIDTH, WIDTH));
        let mut found = head.run(passes[0].clone());
        let checkpoint = head.backend.checkpoint(0).unwrap();
        assert!(checkpoint.len() < 2 * (SLIDING_WINDOW + SLIDING_ROWS) * 4 * WIDTH, "{} bytes", checkpoint.len());
        found.extend(passes[1..].iter().flat_map(|positions| head.run(positions.clone())));
        for (position, (found, expected)) in found.chunks(WIDTH).zip(expected.chunks(WIDTH)).enumerate() {
            assert!(relative_error(found, expected) < 5e-3, "position {position}: {}", relative_error(found, expected));
        }

        head.run(0..400);
        head.backend.restore(0, &checkpoint).unwrap();
        assert!(head.run(passes[1].clone()) == found[600 * WIDTH..608 * WIDTH]);
    }
}
