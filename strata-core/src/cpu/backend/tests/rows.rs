//! The operations that treat each row on its own, against their formulas.

use super::*;
use crate::gguf::Rows;
use crate::gpu::tests::stored;
use crate::quant::Format;

const WIDTH: usize = 32;
const ROWS: usize = 20;
const EXPERTS: usize = 12;
const USED: usize = 3;

/// A random matrix of [`WIDTH`] columns.
struct Weights(Vec<f32>);

impl Weights {
    fn new(rows: usize, seed: usize) -> Self {
        Self(random_values(rows * WIDTH, 100 + seed as u64).iter().map(|value| value / 2.0).collect())
    }

    fn source(&self) -> Rows {
        stored(Format::F32, WIDTH, bytemuck::cast_slice(&self.0))
    }

    fn with_bias(&self, loader: &mut dyn Loader, bias: &[f32]) -> Linear {
        Linear { matrix: loader.declare_matrix(self.source()), bias: Some(loader.declare_vector(bias.into())) }
    }

    fn times(&self, x: &[f32]) -> Vec<f32> {
        self.0.chunks(WIDTH).map(|row| dot(row, x)).collect()
    }
}

fn add(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

/// Checks each row of an operation from `x` to `y`.
fn check<Layer>(
    declare: impl FnOnce(&mut dyn Loader) -> Layer,
    operation: impl Fn(&mut dyn Ops, Buffer, Buffer, &Layer) -> Result<()>,
    formula: impl Fn(&[f32]) -> Vec<f32>,
) {
    let (mut rig, ([x, y], layer)) = Rig::new(KvChoice::F32, ROWS, 1, |loader| {
        ([WIDTH; 2].map(|width| loader.declare_buffer(width)), declare(loader))
    });
    let inputs = [random_rows(x, ROWS)];
    let found = rig.run(0, 0..ROWS, &inputs, y, &|ops| operation(ops, y, x, &layer));
    for (row, (found, x)) in found.chunks(WIDTH).zip(inputs[0].1.chunks(WIDTH)).enumerate() {
        assert_close(found, &formula(x), 1e-4, row);
    }
}

#[test]
fn norms_of_each_kind_apply_their_weight_and_bias() {
    let [weights, biases] = [1, 2].map(|seed| random_values(WIDTH, seed));
    for (kind, is_affine) in [NormKind::Rms, NormKind::Layer].into_iter().flat_map(|kind| [(kind, false), (kind, true)])
    {
        let formula = |x: &[f32]| {
            let unit = x.chunks(8).flat_map(|group| {
                let mean = if kind == NormKind::Layer { group.iter().sum::<f32>() / 8.0 } else { 0.0 };
                let variance = group.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / 8.0;
                group.iter().map(move |value| (value - mean) / (variance + 0.1).sqrt())
            });
            unit.enumerate().map(|(i, value)| if is_affine { value * weights[i] + biases[i] } else { value }).collect()
        };
        check(
            |loader| {
                let [weight, bias] =
                    [&weights, &biases].map(|values| is_affine.then(|| loader.declare_vector(values.clone())));
                Norm { kind, weight, bias, group: 8, epsilon: 0.1 }
            },
            |ops, y, x, norm| ops.norm(y, x, norm),
            formula,
        );
    }
}

#[test]
fn a_projection_adds_its_bias() {
    let matrix = Weights::new(WIDTH, 0);
    let bias = random_values(WIDTH, 1);
    check(
        |loader| matrix.with_bias(loader, &bias),
        |ops, y, x, &linear| ops.project(&[(y, linear)], x),
        |x| add(&matrix.times(x), &bias),
    );
}

#[test]
fn logits_are_scaled_and_then_capped() {
    let weights = Weights::new(50, 0);
    let (mut rig, (x, matrix)) = Rig::new(KvChoice::F32, ROWS, 50, |loader| {
        (loader.declare_buffer(WIDTH), loader.declare_matrix(weights.source()))
    });
    let inputs = [random_rows(x, 1)];
    rig.run(0, 0..1, &inputs, x, &|ops| ops.head(x, &Head { matrix, scale: 3.0, soft_cap: Some(2.0) }));
    let expected = Vec::from_iter(weights.times(&inputs[0].1).iter().map(|logit| 2.0 * (1.5 * logit).tanh()));
    assert_close(rig.0.logits(0).unwrap(), &expected, 1e-5, "logits");
}

/// The indices of the `count` highest scores.
fn best(scores: &[f32], count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order[..count].to_vec()
}

/// The chosen experts and their weights.
fn route(router: &Router, logits: &[f32], choice_bias: &[f32]) -> Vec<(usize, f32)> {
    let scores = Vec::from_iter(logits.iter().map(|logit| match router.scoring {
        Scoring::Softmax => logit.exp() / logits.iter().map(|logit| logit.exp()).sum::<f32>(),
        Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
    }));
    let mut biased = router.choice_bias.map_or(scores.clone(), |_| add(&scores, choice_bias));
    if let Some(ExpertGroups { count, used, ranked_by }) = router.groups {
        let rank = |group: &[f32]| best(group, ranked_by).iter().map(|&member| group[member]).sum::<f32>();
        let kept = best(&Vec::from_iter(biased.chunks(EXPERTS / count).map(rank)), used);
        (0..EXPERTS)
            .filter(|expert| !kept.contains(&(expert / (EXPERTS / count))))
            .for_each(|expert| biased[expert] = f32::MIN);
    }
    let chosen = best(&biased, USED);
    let total = if router.renormalise { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
    chosen.iter().map(|&expert| (expert, router.scale * scores[expert] / total)).collect()
}

#[test]
fn experts_follow_their_router_and_their_activation() {
    let groups = |ranked_by| Some(ExpertGroups { count: 4, used: 2, ranked_by });
    let clamped = Activation::ClampedSwiglu { alpha: 1.702, limit: 0.5 };
    let cases = [
        (Scoring::Softmax, false, None, false, Activation::Silu),
        (Scoring::Softmax, false, groups(1), false, Activation::Gelu),
        (Scoring::Softmax, true, None, true, clamped),
        (Scoring::Sigmoid, false, None, false, Activation::Silu),
        (Scoring::Sigmoid, true, groups(2), true, Activation::Gelu),
    ];
    // The last is the shared expert.
    let networks: [_; EXPERTS + 1] = std::array::from_fn(|n| [0, 1, 2].map(|part| Weights::new(WIDTH, 3 * n + part)));
    let logits = Weights::new(EXPERTS, 99);
    let bias = random_values(EXPERTS, 1);
    let choice_bias = Vec::from_iter(random_values(EXPERTS, 2).iter().map(|value| value / 4.0));
    for (scoring, has_choice_bias, groups, renormalise, activation) in cases {
        let declared = std::cell::OnceCell::new();
        let declare = |loader: &mut dyn Loader| {
            let logits = logits.with_bias(loader, &bias);
            let choice_bias = has_choice_bias.then(|| loader.declare_vector(choice_bias.clone()));
            let router =
                Router { scoring, choice_bias, groups, renormalise, scale: 2.5, ..Router::top_k(logits, USED) };
            let sources = networks[..EXPERTS].iter().map(|network| network.each_ref().map(Weights::source));
            let sources = sources.map(|[gate, up, down]| ExpertRows::new(gate, up, down));
            let experts = loader.declare_experts(sources.collect(), USED, activation);
            let [gate, up, down] = networks[EXPERTS].each_ref().map(|matrix| loader.declare_matrix(matrix.source()));
            let shared = SharedExpert { ffn: Ffn { gate, up, down, activation }, gate: None };
            Moe {
                router: *declared.get_or_init(|| router),
                experts,
                activation,
                shared: Some(shared),
                router_input: None,
            }
        };
        let formula = |x: &[f32]| {
            let routes = route(declared.get().unwrap(), &add(&logits.times(x), &bias), &choice_bias);
            routes.into_iter().chain([(EXPERTS, 1.0)]).fold(vec![0.0; WIDTH], |sum, (expert, weight)| {
                let [gate, up, down] = &networks[expert];
                let hidden =
                    gate.times(x).into_iter().zip(up.times(x)).map(|(gate, up)| weight * activation.apply(gate, up));
                add(&sum, &down.times(&Vec::from_iter(hidden)))
            })
        };
        check(declare, |ops, y, x, moe| ops.moe(y, x, moe), formula);
    }
}
