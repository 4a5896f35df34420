//! Embeddings. The output matrix has more rows than columns, so transformers' logits fix the hidden states.

use strata_core::{EmbedOptions, ErrorKind, Input};

use crate::gguf::File;
use crate::support::*;

on_every_backend!(each_pooling_gives_the_oracles_hidden_states);

const VOCABULARY: usize = 320;

fn options(dimensions: Option<usize>, normalize: bool) -> EmbedOptions {
    let mut options = EmbedOptions::default();
    options.dimensions = dimensions;
    options.normalize = normalize;
    options
}

fn each_pooling_gives_the_oracles_hidden_states(machine: &Machine) {
    for (name, pooling, lengths) in [
        ("qwen3-tiny", "mean", &[1, 7, 90][..]),
        ("qwen3-tiny", "last", &[90, 40]),
        ("qwen3-tiny", "cls", &[70]),
        (QWEN4, "mean", &[66, 3]),
    ] {
        let ids = std::fs::read_to_string(fixture(name, "tokens.txt")).unwrap();
        let ids = Vec::from_iter(ids.lines().map(|id| id.parse().unwrap()));
        let oracle: Vec<f32> = bytemuck::pod_collect_to_vec(&std::fs::read(fixture(name, "logits.f32")).unwrap());
        let mut model = File::read(&fixture(name, "model.gguf"));
        let output = if model.tensors.contains_key("output.weight") { "output.weight" } else { "token_embd.weight" };

        let engine = machine.open(name, &format!("pooling={pooling} prefill=48 micro_batches=on"));
        // The models' own bounds: for f32 arithmetic, and for a GPU's chunks.
        let tolerance = if engine.plan().on_gpu { 0.15 } else { 5e-4 };
        let inputs = Vec::from_iter(lengths.iter().map(|&length| Input::Tokens(ids[..length].into())));
        let embeddings = engine.embed(&inputs, options(None, false)).unwrap();
        assert_eq!((embeddings.vectors.len(), embeddings.prompt_tokens), (lengths.len(), lengths.iter().sum()));
        for (vector, &length) in embeddings.vectors.iter().zip(lengths) {
            let rows = match pooling {
                "mean" => 0..length,
                "last" => length - 1..length,
                _ => 0..1,
            };
            let mut logits = [0.0; VOCABULARY];
            model
                .update(output, |index, weight| logits[index / vector.len()] += *weight * vector[index % vector.len()]);
            for (token, logit) in logits.into_iter().enumerate() {
                let expected =
                    rows.clone().map(|row| oracle[row * VOCABULARY + token]).sum::<f32>() / rows.len() as f32;
                assert!((logit - expected).abs() < tolerance, "{name}, {pooling} of {length}: {logit}, not {expected}");
            }
        }
        assert_eq!(engine.statistics().active, 0);
    }
}

#[test]
fn a_vector_is_cut_and_then_normalised_and_bad_input_is_named() {
    let engine = Machine::cpu().open("qwen3-tiny", "pooling=last max_queue=0");
    let text = [Input::Text("Hello <|im_end|>".into())];
    let whole = engine.embed(&text, options(None, false)).unwrap();
    assert_eq!(whole.prompt_tokens, engine.tokenizer().encode("Hello <|im_end|>", false).len());
    let start = &whole.vectors[0][..8];
    let length = start.iter().map(|value| value * value).sum::<f32>().sqrt();
    for cut in engine.embed(&[&text[..], &text, &text].concat(), options(Some(8), true)).unwrap().vectors {
        assert!(cut.len() == 8 && cut.iter().zip(start).all(|(cut, value)| (cut - value / length).abs() < 1e-6));
    }

    let refusal = |inputs: &[Input], dimensions| engine.embed(inputs, options(dimensions, true)).unwrap_err();
    for (error, words) in [
        (refusal(&[], None), "0 items"),
        (refusal(&text, Some(65)), "dimensions"),
        (refusal(&[text[0].clone(), Input::Text(String::new())], None), "input[1]"),
        (refusal(&[Input::Tokens(vec![320])], None), "320"),
        (Machine::cpu().open("qwen3-tiny", "").embed(&text, EmbedOptions::default()).unwrap_err(), "pooling"),
    ] {
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words), "{error}");
    }
    assert_eq!(refusal(&[Input::Tokens(vec![1; 513])], None).kind(), ErrorKind::ContextFull);
}
