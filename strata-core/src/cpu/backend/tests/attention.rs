//! Attention against its formulas, over more positions than the oracles have.

use super::super::rows::row_of;
use super::*;

/// Sizes that fit no tile or page evenly.
const POSITIONS: usize = 2 * PAGE + 50;
const SHAPE: AttentionShape = AttentionShape::full(6, 2, 24);
const INDEXER: IndexerShape = IndexerShape { heads: 2, head_width: 10, block: 3, chosen_blocks: 90 };
const SINKS: [f32; 6] = [-3.0, 0.5, 2.0, 4.0, 6.0, 1.0];

struct Case {
    rig: Rig,
    layer: Attention,
    buffers: AttentionInputs,
    out: Buffer,
    /// Queries, keys and values, and then the indexer's queries and keys.
    inputs: [(Buffer, Vec<f32>); 5],
}

impl Case {
    /// Without RoPE, or `with_all` the optional parts. No norm has a weight.
    fn new(kv: KvChoice, shape: AttentionShape, with_all: bool) -> Self {
        let AttentionShape { heads, kv_heads, key_width, value_width, indexer, .. } = shape;
        let norm = |group| Norm { kind: NormKind::Rms, weight: None, bias: None, group, epsilon: 0.0 };
        let (rig, (layer, buffers)) = Rig::new(kv, POSITIONS, 1, |loader| {
            let memory = loader.declare_memory(MemoryShape::Attention(shape));
            let index_norm = norm(INDEXER.head_width);
            let mut layer = Attention {
                scale: 1.0,
                index_norms: indexer.map(|_| HeadNorms { query: index_norm, key: index_norm }),
                ..Attention::new(shape, memory, Rope::new(0, 1.0, Pairing::Halves))
            };
            if with_all {
                layer = Attention {
                    rope: Rope {
                        frequencies: [0.7, 0.01, 0.3].into(),
                        sections: [0; 3],
                        pairing: Pairing::Halves,
                        magnitude: 1.3,
                    },
                    scale: 0.3,
                    soft_cap: Some(2.0),
                    sinks: Some(loader.declare_vector(SINKS.into())),
                    gated: true,
                    query_norm: Some(norm(key_width)),
                    key_norm: Some(norm(key_width)),
                    value_norm: Some(norm(value_width)),
                    ..layer
                };
            }
            let widths = [
                heads * value_width,
                heads * (key_width + if with_all { value_width } else { 0 }),
                kv_heads * key_width,
                kv_heads * value_width,
                INDEXER.heads * INDEXER.head_width,
                INDEXER.head_width,
            ];
            (layer, widths.map(|width| loader.declare_buffer(width)))
        });
        let [out, inputs @ ..] = buffers;
        let [query, key, value, index_query, index_key] = inputs;
        let index = indexer.map(|_| IndexInputs { query: index_query, key: index_key });
        let inputs = inputs.map(|buffer| random_rows(buffer, POSITIONS));
        Self { rig, layer, buffers: AttentionInputs { query, key, value, index, latent_query: None }, out, inputs }
    }

    fn run(&mut self, slot: usize, positions: Range<usize>) -> Vec<f32> {
        let attend = |ops: &mut dyn Ops| ops.attention(Some(self.out), &self.buffers, &self.layer);
        self.rig.run(slot, positions, &self.inputs, self.out, &attend)
    }

    /// The positions that a row sees. The indexer's formulas here have no rotation.
    fn seen(&self, position: usize) -> Vec<usize> {
        let AttentionShape { window, indexer, .. } = self.layer.shape;
        let Some(IndexerShape { heads, head_width: width, block, chosen_blocks }) = indexer else {
            return (0..=position).filter(|earlier| window.is_none_or(|window| position - earlier < window)).collect();
        };
        let [.., (_, queries), (_, keys)] = &self.inputs;
        let score = |keys: &[f32]| {
            let key = unit_rms(&Vec::from_iter((0..width).map(|i| keys[i..].iter().step_by(width).sum())));
            let queries = queries.chunks(width).skip(position * heads).take(heads);
            queries.fold(0.0, |sum, query| sum + dot(&unit_rms(query), &key).max(0.0))
        };
        let mut blocks: Vec<(usize, f32)> =
            keys[..(position + 1) * width].chunks_exact(block * width).map(score).enumerate().collect();
        let tail = blocks.len() * block..=position;
        blocks.sort_by(|a, b| b.1.total_cmp(&a.1));
        blocks
            .iter()
            .take(chosen_blocks)
            .flat_map(|(index, _)| index * block..(index + 1) * block)
            .chain(tail)
            .collect()
    }

    /// One head's output.
    fn formula(&self, position: usize, head: usize) -> Vec<f32> {
        let Attention { shape, ref rope, scale, soft_cap, sinks, gated, query_norm, key_norm, value_norm, .. } =
            self.layer;
        let [(query_buffer, queries), (_, keys), (_, values), ..] = &self.inputs;
        let normed = |values: &[f32], norm: Option<Norm>| norm.map_or(values.to_vec(), |_| unit_rms(values));
        let turned = |mut values: Vec<f32>, position: usize| {
            for (first, frequency) in rope.frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                let [a, b] = [first, first + rope.pairs()].map(|index| f64::from(rope.magnitude * values[index]));
                values[first] = (a * cos - b * sin) as f32;
                values[first + rope.pairs()] = (a * sin + b * cos) as f32;
            }
            values
        };
        let input = row_of(queries, position * shape.heads + head, query_buffer.width / shape.heads);
        let (query, gates) = input.split_at(shape.key_width);
        let query = turned(normed(query, query_norm), position);

        let mut total = sinks.map_or(0.0, |_| SINKS[head].exp());
        let mut sums = vec![0.0; shape.value_width];
        for seen in self.seen(position) {
            let entry = seen * shape.kv_heads + head / (shape.heads / shape.kv_heads);
            let score = scale * dot(&query, &turned(normed(row_of(keys, entry, shape.key_width), key_norm), seen));
            let weight = soft_cap.map_or(score, |cap| cap * (score / cap).tanh()).exp();
            let value = normed(row_of(values, entry, shape.value_width), value_norm);
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
            total += weight;
        }
        let gate = |index: usize| if gated { 1.0 / (1.0 + (-gates[index]).exp()) } else { 1.0 };
        (0..sums.len()).map(|index| gate(index) * sums[index] / total).collect()
    }
}

#[test]
fn attention_over_several_pages_follows_its_formula_in_every_kv_format() {
    let shapes = [
        (SHAPE, false),
        (AttentionShape { indexer: Some(INDEXER), ..SHAPE }, false),
        (AttentionShape { value_width: 40, ..SHAPE }, true),
        (AttentionShape { value_width: 10, window: Some(37), ..SHAPE }, true),
        (AttentionShape { window: Some(PAGE - 64), ..SHAPE }, false),
        (AttentionShape { window: Some(PAGE + 3), ..SHAPE }, false),
    ];
    let tolerances = [(KvChoice::F32, 1e-5), (KvChoice::Fp16, 1e-3), (KvChoice::Int8, 1e-2)];
    for ((kv, tolerance), (shape, with_all)) in tolerances.into_iter().flat_map(|kv| shapes.map(|shape| (kv, shape))) {
        let mut case = Case::new(kv, shape, with_all);
        let found = case.run(1, 0..POSITIONS);
        for (position, head) in (0..POSITIONS).step_by(5).flat_map(|row| (0..shape.heads).map(move |head| (row, head)))
        {
            let found = row_of(&found, position * shape.heads + head, shape.value_width);
            assert_close(found, &case.formula(position, head), tolerance, (kv, shape, position));
        }
    }
}

#[test]
fn a_window_has_no_pages_and_survives_any_passes_rejected_rows_and_a_checkpoint() {
    // The longest window that a ring of one page holds.
    let mut case = Case::new(KvChoice::Fp16, AttentionShape { window: Some(PAGE - 64), ..SHAPE }, true);
    let whole = case.run(0, 0..POSITIONS);
    let mut pieces = Vec::new();
    for (turn, cut) in [0, 1, 100, 251, 255, 257, 450, 509, POSITIONS].windows(2).enumerate() {
        let slot = turn % 2;
        pieces.extend(case.run(slot, cut[0]..cut[1]));
        if cut[1] < POSITIONS {
            // Rows that will be rejected hold other keys than those that replace them.
            case.inputs[1].1.reverse();
            case.run(slot, cut[1]..cut[1] + MAX_TENTATIVE);
            case.inputs[1].1.reverse();
        }
        let checkpoint = case.rig.0.checkpoint(slot).unwrap();
        assert_eq!(checkpoint.len(), PAGE * SHAPE.kv_heads * 2 * 32 * size_of::<half::f16>());
        case.rig.0.restore(1 - slot, &checkpoint).unwrap();
    }
    assert!(pieces == whole);
    assert!(case.rig.0.read_pages(0, 0..2).unwrap().is_empty());
}

#[test]
fn each_layer_of_a_pass_turns_by_its_own_table() {
    let mut case = Case::new(KvChoice::F32, SHAPE, true);
    let alone = case.run(0, 0..9);
    let other = Attention { rope: Rope::new(3, 50.0, Pairing::Halves), ..case.layer.clone() };
    let both = |ops: &mut dyn Ops| {
        [&other, &case.layer].into_iter().try_for_each(|layer| ops.attention(Some(case.out), &case.buffers, layer))
    };
    assert!(case.rig.run(0, 0..9, &case.inputs, case.out, &both) == alone);
}
