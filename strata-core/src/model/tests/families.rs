//! The families whose fixtures llama.cpp's converter wrote, and the other forms that their files take.

use super::repack::{Tensor, edit, extend};
use super::*;
use crate::backend::{Declare, Declared, Pairing};
use crate::gguf::Value;
use crate::model::rope::{self, Convention};
use crate::quant::Format;

fn logits_of(file: &Path, name: &str) -> Vec<f32> {
    read(&mut open_files(&cpu(), file, None).unwrap(), 0, &tokens(name), 0, MAX_WINDOW)
}

/// For a copy of a fixture in another form.
#[track_caller]
fn assert_same_logits(name: &str, change: impl FnOnce(&str, &mut crate::gguf::Writer, &mut Vec<Tensor>)) {
    let copy = edit(&fixture(name, "model.gguf"), change);
    assert_close(&logits_of(copy.path(), name), &expected(name, "logits.f32"), tolerance(&cpu()), name);
}

/// One conversation takes a chunk, moves to another slot, and goes on in windows whose last rows are rejected.
#[test]
fn each_family_matches_its_oracle_through_a_chunk_a_move_and_rejected_drafts() {
    on_every_backend(&CONVERTED, |settings, name| {
        let mut model = open(&Settings { expert_cache: Some(2), ..settings.clone() }, name);
        let tokens = tokens(name);
        let expected = expected(name, "logits.f32");
        let chunk = read(&mut model, 0, &tokens[..44], 0, 44);
        let in_chunks = if settings.backend == BackendChoice::Cpu { tolerance(settings) } else { gpu::CHUNK_TOLERANCE };
        assert_close(&chunk, &expected[..chunk.len()], in_chunks, (name, settings.backend));

        let plain = read(&mut model, 0, &tokens, 0, 24);
        assert_close(&plain, &expected, tolerance(settings), (name, settings.backend));

        let mut start = 24;
        let mut logits = read(&mut model, 0, &tokens[..start], 0, 12);
        let checkpoint = model.backend().checkpoint(0).unwrap();
        let pages = model.backend().read_pages(0, 0..1).unwrap();
        model.backend().write_pages(1, 0, &pages).unwrap();
        model.backend().restore(1, &checkpoint).unwrap();
        for (rows, kept) in [(4, 1), (1, 1), (8, 5), (3, 3)] {
            let mut guessed = tokens[..start + kept].to_vec();
            guessed.resize(start + rows, 77);
            model.forward(&[Run { slot: 1, tokens: &guessed, start, tentative: true }], 0..rows).unwrap();
            append_logits(&mut model, kept, &mut logits);
            model.backend().commit(1, kept);
            start += kept;
        }
        assert_close(&logits, &plain[..logits.len()], 0.0, (name, settings.backend));
    });
}

#[test]
fn each_draft_head_matches_its_oracle() {
    on_every_backend(&CONVERTED_WITH_MTP, |settings, name| {
        let logits = read_drafts(&mut open(settings, name), &tokens(name), 17);
        assert_close(&logits, &expected(name, "mtp_logits.f32"), tolerance(settings), (name, settings.backend));
    });
}

#[test]
fn experts_may_each_have_their_own_tensors() {
    assert_same_logits("mixtral-tiny", |_, _, tensors| {
        for stack in Vec::from_iter(tensors.extract_if(.., |tensor| tensor.name.contains("_exps"))) {
            tensors.extend(stack.bytes.chunks(stack.bytes.len() / stack.shape[2]).enumerate().map(
                |(expert, bytes)| {
                    let name = stack.name.replace("_exps", &format!(".{expert}"));
                    Tensor { name, shape: stack.shape[..2].into(), format: stack.format, bytes: bytes.into() }
                },
            ));
        }
    });
}

#[test]
fn q_k_and_v_may_be_stacked_with_their_biases() {
    assert_same_logits("glm4moe-tiny", |_, _, tensors| {
        for (block, kind) in (0..3).flat_map(|block| [(block, "weight"), (block, "bias")]) {
            let take = |part| {
                let name = format!("blk.{block}.attn_{part}.{kind}");
                tensors.swap_remove(tensors.iter().position(|tensor| tensor.name == name).unwrap())
            };
            let [mut whole, key, value] = ["q", "k", "v"].map(take);
            whole.name = format!("blk.{block}.attn_qkv.{kind}");
            *whole.shape.last_mut().unwrap() += 2 * key.shape.last().unwrap();
            whole.bytes.extend([key.bytes, value.bytes].concat());
            tensors.push(whole);
        }
    });
}

fn take(tensors: &mut Vec<Tensor>, block: usize, name: &str) -> Tensor {
    let name = format!("blk.{block}.{name}.weight");
    tensors.swap_remove(tensors.iter().position(|tensor| tensor.name == name).unwrap())
}

#[test]
fn older_qwen3next_files_hold_q_k_v_and_the_gate_by_key_head() {
    assert_same_logits("qwen3next-tiny", |_, _, tensors| {
        let [qkv, gate] = ["attn_qkv", "attn_gate"].map(|name| take(tensors, 0, name));
        let (keys, values) = qkv.bytes.split_at(qkv.bytes.len() - gate.bytes.len());
        let parts = [&keys[..keys.len() / 2], &keys[keys.len() / 2..], values, &gate.bytes];
        let of_key_head = |head| parts.map(|part| part.chunks(part.len() / 2).nth(head).unwrap()).concat();
        let shape = vec![qkv.shape[0], qkv.shape[1] + gate.shape[1]];
        let bytes = [0, 1].map(of_key_head).concat();
        tensors.push(Tensor { name: "blk.0.ssm_in.weight".into(), shape, format: qkv.format, bytes });
    });
}

#[test]
fn older_deepseek_files_hold_each_heads_keys_and_values_in_one_matrix() {
    assert_same_logits("deepseek2-tiny", |_, _, tensors| {
        for block in 0..2 {
            let [keys, values] = ["attn_k_b", "attn_v_b"].map(|name| take(tensors, block, name));
            let [fixed, rank, heads] = keys.shape[..] else { panic!("{:?}", keys.shape) };
            let mut bytes = Vec::new();
            let by_head = keys.bytes.as_chunks::<2>().0.chunks(fixed * rank);
            for (keys, values) in by_head.zip(values.bytes.chunks(values.bytes.len() / heads)) {
                bytes.extend((0..fixed).flat_map(|row| keys[row..].iter().step_by(fixed)).flatten().chain(values));
            }
            let shape = vec![rank, heads * (fixed + values.shape[1])];
            tensors.push(Tensor { name: format!("blk.{block}.attn_kv_b.weight"), shape, format: Format::F16, bytes });
        }
    });
}

#[test]
fn layers_that_borrow_keys_and_values_ignore_their_own() {
    assert_same_logits("gemma4-tiny", |_, _, tensors| {
        tensors.retain(|tensor| !["blk.3.attn_k", "blk.3.attn_v"].iter().any(|start| tensor.name.starts_with(start)));
        let mut whole = take(tensors, 3, "attn_q");
        whole.name = "blk.3.attn_qkv.weight".into();
        whole.shape[1] *= 2;
        whole.bytes.resize(2 * whole.bytes.len(), 0x3c);
        tensors.push(whole);
    });
}

#[test]
fn a_borrowed_window_holds_in_a_chunk_that_is_longer_than_its_ring() {
    let name = "gemma4-tiny";
    let tokens = tokens(name).repeat(7);
    let [chunk, windows] = [tokens.len(), MAX_WINDOW].map(|step| read(&mut open(&cpu(), name), 0, &tokens, 0, step));
    assert_close(&chunk, &windows, 0.0, name);
}

#[test]
fn only_layers_that_pass_on_more_than_the_residual_cannot_be_split() {
    struct Split(Declared);
    impl Declare for Split {
        fn declared(&mut self) -> &mut Declared {
            &mut self.0
        }

        fn spans_devices(&self) -> bool {
            true
        }
    }
    let split = |name| {
        Outline::new(&Gguf::open(&fixture(name, "model.gguf")).unwrap(), None, false, &mut Split(Declared::default()))
    };
    assert!(split("gemma4moe-tiny").is_ok());
    assert!(split("gemma4-tiny").err().unwrap().to_string().contains("cannot be split"));
}

#[test]
fn an_experts_biases_follow_it_wherever_it_lies() {
    on_every_backend(&["gpt-oss-tiny"], |settings, name| {
        let logits = |settings: Settings| read(&mut open(&settings, name), 0, &tokens(name)[..8], 0, 4);
        let expected = logits(Settings { expert_cache: None, ..settings.clone() });
        for (pcie_frac, resident_budget_gib) in [(0.0, None), (1.0, None), (0.5, Some(0.0))] {
            let few = Settings { expert_cache: Some(1), pcie_frac: Some(pcie_frac), ..settings.clone() };
            assert_close(&logits(Settings { resident_budget_gib, ..few }), &expected, 0.0, pcie_frac);
        }
    });
}

#[test]
fn a_size_may_be_given_for_each_layer_and_the_scoring_left_out() {
    assert_same_logits("glm4moe-tiny", |_, keys, _| {
        keys.key("glm4moe.attention.head_count_kv", vec![2_u32; 3]).key("glm4moe.expert_gating_func", 0_u32);
    });
}

#[test]
fn keys_that_contradict_each_other_are_refused() {
    for (name, key, value, cause) in [
        ("glm4moe-tiny", "attention.head_count_kv", vec![2_u32].into(), "no value for block 1"),
        ("glm4moe-tiny", "expert_group_count", 3_u32.into(), "3 equal groups"),
        ("glm4moe-tiny", "expert_group_used_count", 1_u32.into(), "1 of 4 equal groups"),
        ("glm4moe-tiny", "expert_gating_func", 4_u32.into(), "expert_gating_func is 4"),
        ("gemma4-tiny", "attention.shared_kv_layers", 3_u32.into(), "leaves layer 2 no keys"),
        ("gemma4-tiny", "attention.sliding_window_pattern", vec![true].into(), "no value for block 1"),
        ("deepseek2-tiny", "attention.key_length_mla", 8_u32.into(), "0 values beside RoPE's"),
        ("qwen3next-tiny", "ssm.group_count", 4_u32.into(), "6 value heads cannot share 4"),
        ("llama3-tiny", "rope.freq_base", Value::F32(-1.0), "rope.freq_base is -1"),
    ] {
        let copy = extend(&fixture(name, "model.gguf"), &[(key, value)], &[]);
        let message = open_files(&cpu(), copy.path(), None).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// The expected values are those of `ROPE_INIT_FUNCTIONS` in transformers.
#[test]
fn rope_is_scaled_as_the_keys_say() {
    let check = |keys: &[(&str, Value)], truncates, [first, middle, last]: [f64; 3], magnitude: f32| {
        let copy = edit(&fixture("mixtral-tiny", "model.gguf"), |_, writer, tensors| {
            writer.key("llama.rope.dimension_count", 64_u32).key("llama.rope.freq_base", 150_000_f32);
            writer.key("llama.context_length", 131_072_u32).key("llama.rope.scaling.original_context_length", 4096_u32);
            keys.iter().for_each(|(key, value)| _ = writer.key(format!("llama.rope.{key}"), value.clone()));
            for (name, factor) in [("rope_factors_long.weight", 4_f32), ("rope_factors_short.weight", 2.0)] {
                let bytes = factor.to_le_bytes().repeat(32);
                tensors.push(Tensor { name: name.into(), shape: vec![32], format: Format::F32, bytes });
            }
        });
        let gguf = Gguf::open(copy.path()).unwrap();
        let convention = Convention { pairing: Pairing::Halves, truncates };
        let rope = rope::scaled(&mut Binder::new(&gguf, &mut Declared::default()).unwrap(), 64, convention).unwrap();
        for (pair, expected) in [(0, first), (16, middle), (31, last)] {
            assert!((rope.frequencies[pair] / expected - 1.0).abs() < 1e-5, "{keys:?}: {rope:?}");
        }
        assert!((rope.magnitude - magnitude).abs() < 1e-5, "{keys:?}: {rope:?}");
    };
    let kind = |name: &str| ("scaling.type", Value::from(name));
    let factor = |factor: f32| ("scaling.factor", Value::from(factor));
    let yarn = [kind("yarn"), factor(32.0)];
    let yarn_with = |key, value: Value| [&yarn[..], &[(key, value)]].concat();
    let quartered = [0.25, 6.454_972e-4, 2.418_809e-6];
    let truncated = [1.0, 5.809_475e-4, 3.023_511e-7];
    let exact = [1.0, 4.564_839e-4, 3.023_511e-7];
    check(&[factor(4.0)], true, quartered, 1.0);
    check(&[("scale_linear", 4_f32.into())], true, quartered, 1.0);
    check(&[kind("longrope"), ("scaling.attn_factor", 1.2_f32.into())], true, quartered, 1.2);
    check(&yarn, true, truncated, 1.346_574);
    check(&yarn, false, exact, 1.346_574);
    check(&yarn_with("scaling.yarn_truncate", false.into()), true, exact, 1.346_574);
    check(&yarn_with("scaling.yarn_attn_factor", 1.1_f32.into()), true, truncated, 1.1);
    check(&yarn_with("scaling.yarn_log_multiplier", 0.1_f32.into()), true, truncated, 1.0);
}
