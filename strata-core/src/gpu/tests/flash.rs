//! A chunk's attention, for each size of head that has a kernel of its own.

use super::*;
use crate::config::KvChoice;
use crate::gpu::driver::testing::gpus_in_every_form;

const INPUT: usize = 32;

/// The outputs for all positions up to the last of `ends`, which are where the passes end.
fn attend(mut setup: Setup, shape: AttentionShape, ends: &[usize], is_chunk: bool) -> Vec<f32> {
    let AttentionShape { heads, kv_heads, key_width, value_width, .. } = shape;
    let loader = &mut setup.loader;
    let projections =
        [(1, heads * key_width), (2, kv_heads * key_width), (3, kv_heads * value_width), (5, heads * value_width)].map(
            |(seed, rows)| {
                let weights = Vec::from_iter(random_values(rows * INPUT, seed).iter().map(|weight| weight * 0.5));
                let matrix = loader.declare_matrix(stored(Format::F32, INPUT, bytemuck::cast_slice(&weights)));
                (loader.declare_buffer(rows), Linear::from(matrix))
            },
        );
    let [query, key, value, latent] = projections.map(|(buffer, _)| buffer);
    let inputs =
        AttentionInputs { latent_query: shape.latent.then_some(latent), ..AttentionInputs::new(query, key, value) };
    let out = loader.declare_buffer(heads * value_width);
    let memory = loader.declare_memory(MemoryShape::Attention(shape));
    let layer = Attention::new(shape, memory, Rope::new(8, 1e4, Pairing::Halves));
    let Bench { mut backend, x, .. } = setup.load();
    let program = |ops: &mut dyn Ops| {
        ops.embed(x)?;
        ops.project(&projections[..3 + usize::from(shape.latent)], x)?;
        ops.attention(Some(out), &inputs, &layer)
    };

    let mut outputs = Vec::new();
    for &end in ends {
        let start = outputs.len() / out.width;
        let rows = Vec::from_iter((start..end).map(|position| Row { position, ..Row::default() }));
        let embeddings = &random_values(end * INPUT, 4)[start * INPUT..];
        let pass = Pass {
            stage: Stage::Target,
            rows: &rows,
            is_chunk,
            is_short_prompt: false,
            outputs: 0..0,
            embeddings: &embeddings,
            ngrams: &[],
            cancelled: None,
            meanwhile: None,
        };
        backend.run(&pass, &program).unwrap();
        outputs.resize(end * out.width, 0.0);
        backend.read_buffer(out, &mut outputs[start * out.width..]).unwrap();
    }
    outputs
}

#[test]
fn flash_attention_agrees_with_the_cpu_and_gives_the_same_bits_wherever_it_is_cut() {
    let cases = [
        (AttentionShape::full(6, 2, 64), KvChoice::Int8),
        (AttentionShape { value_width: 48, window: Some(40), ..AttentionShape::full(2, 2, 96) }, KvChoice::Fp16),
        (AttentionShape::full(3, 1, 256), KvChoice::Fp16),
        (AttentionShape { value_width: 288, latent: true, ..AttentionShape::full(2, 1, 48) }, KvChoice::Fp16),
    ];
    for (shape, kv) in cases {
        let expected = attend(Setup::on_cpu(INPUT, INPUT), shape, &[32, 64, 96, 128, 160, 170], false);
        for settings in gpus_in_every_form() {
            let setup = || Setup::new(&Settings { kv, ..settings.clone() }, INPUT, INPUT);
            let found = attend(setup(), shape, &[170], true);
            let width = shape.heads * shape.value_width;
            let errors = found.chunks(width).zip(expected.chunks(width)).map(|(a, b)| relative_error(a, b));
            let worst = errors.fold(0.0, f32::max);
            assert!(worst < if kv == KvChoice::Int8 { 3e-2 } else { 5e-3 }, "{shape:?}: {worst}");
            assert!(attend(setup(), shape, &[16, 112, 144, 170], true) == found, "{shape:?}");
        }
    }
}
