//! LoRA adapters, against models whose weights were merged beforehand.

use std::path::Path;

use strata_core::{Engine, ErrorKind, Log, Plan};

use crate::gguf::{self, File, Tensor};
use crate::support::*;

on_every_backend!(adapters_give_the_logits_of_merged_weights, a_quantised_model_changes_in_proportion_to_the_scale);

const RANK: usize = 4;
const ALPHA: f32 = 8.0;

fn keys(architecture: &str) -> Vec<(&str, &str)> {
    let kind = [("general.type", "adapter"), ("adapter.type", "lora"), ("adapter.lora.alpha", "8")];
    [&kind[..], &[("general.architecture", architecture)]].concat()
}

/// Columns, rows and experts.
fn axes(model: &File, name: &str) -> [usize; 3] {
    [0, 1, 2].map(|axis| model.tensors[name].0.get(axis).copied().unwrap_or(1))
}

/// Random factors for the tensors with one of these endings. Their products and sums are exact.
fn factors(model: &File, endings: &[&str], seed: u64) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut names = Vec::from_iter(model.tensors.keys());
    names.retain(|name| endings.iter().any(|ending| name.ends_with(&format!("{ending}.weight"))));
    names.sort();
    let mut tensors = Vec::new();
    for name in names {
        let [columns, rows, experts] = axes(model, name);
        let shapes = match name.as_str() {
            "token_embd.weight" => [vec![RANK, rows], vec![RANK, columns]],
            _ => [vec![columns, RANK, experts], vec![RANK, rows, experts]],
        };
        for (ending, shape) in ["lora_a", "lora_b"].into_iter().zip(shapes) {
            let values = (0..shape.iter().product()).map(|_| f32::from(random.i8(-4..=4)) / 64.0).collect();
            tensors.push((format!("{name}.{ending}"), shape, values));
        }
    }
    tensors
}

fn merge(model: &mut File, adapter: &[Tensor], scale: f32) {
    for [(name, _, a), (_, _, b)] in adapter.as_chunks().0 {
        let name = name.strip_suffix(".lora_a").unwrap();
        let [columns, rows, _] = axes(model, name);
        model.update(name, |index, weight| {
            let row = index / columns;
            let column = index % columns;
            for rank in 0..RANK {
                let product = match name {
                    "token_embd.weight" => a[row * RANK + rank] * b[column * RANK + rank],
                    _ => b[row * RANK + rank] * a[(row / rows * RANK + rank) * columns + column],
                };
                *weight += scale * ALPHA / RANK as f32 * product;
            }
        });
    }
}

fn distance(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(one, other)| (one - other).powi(2)).sum::<f32>().sqrt()
}

fn adapters_give_the_logits_of_merged_weights(machine: &Machine) {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, merged] = ["first", "second", "merged"].map(|name| folder.path().join(name));
    for architecture in ["qwen3", "qwen35moe"] {
        let base = fixture(&format!("{architecture}-tiny"), "model.gguf");
        let mut model = File::read(&base);
        for (path, endings, scale) in [
            (&first, &["token_embd", "attn_q", "attn_v", "attn_qkv", "ffn_up", "ffn_up_exps"], 1.0),
            (&second, &["output", "ssm_out", "ffn_down", "ffn_down_exps", "ffn_gate_shexp", "ffn_gate_inp"], -0.5),
        ] {
            let adapter = factors(&model, endings, 1);
            gguf::write(path, &keys(architecture), &adapter);
            merge(&mut model, &adapter, scale);
        }
        std::fs::write(&merged, &model.bytes).unwrap();
        let logits = |model: &Path, settings: &str| machine.open_file(model, settings).logits(&tokens(1, 6)).unwrap();
        let adapted = logits(
            &base,
            &format!("lora={} lora_scale=1,-0.5 threads=2", std::env::join_paths([&first, &second]).unwrap().display()),
        );
        assert_eq!(adapted, logits(&merged, ""), "{architecture}");
        assert!(distance(&adapted, &logits(&base, "")) > 1.0);
    }
}

/// The fixture has tied embeddings, and experts whose `up` alone changes its format.
fn a_quantised_model_changes_in_proportion_to_the_scale(machine: &Machine) {
    let folder = tempfile::tempdir().unwrap();
    let base = fixture("released", "granite.gguf");
    let adapter = folder.path().join("adapter");
    gguf::write(
        &adapter,
        &keys("granitemoe"),
        &factors(&File::read(&base), &["attn_v", "ffn_up_exps", "token_embd"], 1),
    );
    let logits = |scale: f32| {
        let settings = format!("max_context=64 lora={} lora_scale={scale}", adapter.display());
        machine.open_file(&base, &settings).logits(&[5, 6, 7]).unwrap()
    };
    let plain = logits(0.0);
    assert_eq!(plain, machine.open_file(&base, "max_context=64").logits(&[5, 6, 7]).unwrap());
    let [half, whole] = [0.5, 1.0].map(logits);
    let middle = Vec::from_iter(plain.iter().zip(&whole).map(|(plain, whole)| (plain + whole) / 2.0));
    let [error, change] = [distance(&half, &middle), distance(&whole, &plain)];
    assert!(error < change / 4.0, "{error} of {change}");
}

#[test]
fn what_cannot_be_applied_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let base = fixture("qwen3-tiny", "model.gguf");
    let path = folder.path().join("adapter");
    let config = Machine::cpu().config(&base, &format!("lora={}", path.display()));
    let refuses = |keys: &[(&str, &str)], tensors: &[Tensor], words: &str| {
        gguf::write(&path, keys, tensors);
        let error = Plan::new(&config, &Log::default()).and_then(|_| Engine::open(&config)).err().unwrap();
        assert!(error.kind() == ErrorKind::File && error.to_string().contains(words), "{error}");
    };
    let good = factors(&File::read(&base), &["blk.0.attn_q"], 1);
    let changed = |change: fn(&mut Tensor)| {
        let mut tensors = good.clone();
        tensors.iter_mut().for_each(change);
        tensors
    };
    let qwen3 = &keys("qwen3");
    refuses(&keys("llama"), &good, "for a llama model");
    refuses(&qwen3[1..], &good, "no LoRA adapter");
    refuses(&[qwen3, &[("adapter.alora.invocation_tokens", "1")][..]].concat(), &good, "invocation_tokens");
    refuses(qwen3, &good[..1], "blk.0.attn_q.weight.lora_b is missing");
    refuses(qwen3, &changed(|tensor| tensor.0 = tensor.0.replace("blk.0", "blk.9")), "no tensor blk.9.attn_q.weight");
    refuses(
        qwen3,
        &changed(|tensor| tensor.0 = tensor.0.replace("attn_q", "attn_k")),
        "fit tensor blk.0.attn_k.weight",
    );
    refuses(qwen3, &changed(|tensor| tensor.2[0] = f32::NAN), "blk.0.attn_q.weight has a weight that is not finite");
    let norm = ("blk.0.attn_norm.weight".into(), vec![64], vec![1.0; 64]);
    refuses(qwen3, &[&good[..], &[norm]].concat(), "blk.0.attn_norm.weight");
}
