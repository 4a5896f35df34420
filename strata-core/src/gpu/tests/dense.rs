//! A model gives the same bits whether or not its dense weights fit in VRAM.

use strata_sim::{Knob, Simulator};

use super::rig::{Messages, greedy, read};
use super::*;
use crate::gpu::dense::slice_width;
use crate::gpu::driver::testing;
use crate::model::tests::{fixture, repack};
use crate::{Engine, Plan};

#[test]
fn a_network_is_cut_into_as_many_whole_spans_and_blocks_as_a_row_can_use() {
    use Format::*;
    for (format, hidden, width) in [
        (Q4_K, 17_408, 1024),
        (Q6_K, 11_008, 11_008),
        (Q8_0, 384, 128),
        (Q8_0, 160, 160),
        (F16, 192, 64),
        (TQ1_0, 512, 256),
    ] {
        assert_eq!(slice_width(format, hidden), width, "{format:?}");
    }
}

/// Declares two networks in a row, and a projection after them.
struct Networks {
    bench: Bench,
    ffns: [Ffn; 2],
    last: Matrix,
    hidden: Buffer,
}

impl Networks {
    const WIDTH: usize = 256;
    const HIDDEN: usize = 1280;

    /// `offload` does to the declarations what a small card would.
    fn load(settings: &Settings, formats: [Format; 3], offload: impl Fn(&mut Declared)) -> Self {
        let mut setup = Setup::new(settings, Self::WIDTH, 32);
        let mut matrix = |format, rows: usize, columns: usize, seed| {
            setup.loader.declare_matrix(stored(format, columns, &random_blocks(format, rows * columns, seed)))
        };
        let last = matrix(formats[0], 32, Self::WIDTH, 9);
        let ffns = [0, 3].map(|seed| Ffn {
            gate: matrix(formats[0], Self::HIDDEN, Self::WIDTH, seed),
            up: matrix(formats[1], Self::HIDDEN, Self::WIDTH, seed + 1),
            down: matrix(formats[2], Self::WIDTH, Self::HIDDEN, seed + 2),
            activation: Activation::Gelu,
        });
        ffns.iter().for_each(|ffn| setup.loader.declare_ffn(ffn));
        let hidden = setup.loader.declare_buffer(Self::WIDTH);
        offload(setup.loader.declared());
        Self { bench: setup.load(), ffns, last, hidden }
    }

    /// Of a window, a chunk, and a window after it.
    fn outputs(&mut self) -> [Vec<f32>; 3] {
        let Self { ffns, last, hidden, bench: Bench { x, y, .. } } = *self;
        [3, 35, 1].map(|rows| {
            self.bench.run(&random_values(rows * Self::WIDTH, 1), |ops| {
                ops.ffn(hidden, x, &ffns[0])?;
                ops.ffn(x, hidden, &ffns[1])?;
                ops.project(&[(y, last.into())], x)
            })
        })
    }
}

#[test]
fn a_network_gives_the_same_bits_whole_in_slices_and_in_ram() {
    use Format::*;
    let cases = [([Q4_K, Q4_K, Q6_K], 5), ([NVFP4, MXFP4, Q2_0], 2), ([Q8_0, BF16, F16], 2)];
    for (gpu, &(formats, most_placements)) in gpus().iter().flat_map(|gpu| repeat(gpu).zip(&cases)) {
        let expected = Networks::load(gpu, formats, |_| ()).outputs();
        let in_ram = |declared: &mut Declared| declared.in_ram.extend(0..declared.matrices.len());
        assert!(Networks::load(gpu, formats, in_ram).outputs() == expected, "{formats:?} in RAM");
        for settings in placements(gpu.clone()).take(most_placements) {
            let mut networks = Networks::load(&settings, formats, |declared| declared.slice_ffns().unwrap());
            assert!(networks.outputs() == expected, "{formats:?} with {:?} slices in VRAM", settings.expert_cache);
            let Counters { routed_to_vram, routed_over_pcie, routed_to_cpu, .. } = networks.bench.backend.counters();
            let slices = 2 * Networks::HIDDEN / slice_width(formats[2], Networks::HIDDEN);
            assert_eq!(routed_to_vram + routed_over_pcie + routed_to_cpu, 39 * slices as u64);
            assert!(settings.pcie_frac != Some(0.5) || routed_to_cpu.min(routed_over_pcie) > 0);
        }
    }
}

#[test]
fn a_dense_model_that_is_too_large_for_the_card_runs_on_it_with_the_same_answer() {
    strata_sim::needs_simulator!();
    const HIDDEN: usize = 2048;
    let model = repack::edit(&fixture("qwen35-tiny", "model.gguf"), |architecture, keys, tensors| {
        keys.key(format!("{architecture}.feed_forward_length"), HIDDEN as u32);
        for (seed, tensor) in (0..).zip(tensors).filter(|(_, tensor)| tensor.name.contains(".ffn_")) {
            tensor.shape[usize::from(!tensor.name.contains("down"))] = HIDDEN;
            tensor.format = Format::F32;
            tensor.bytes = random_blocks(tensor.format, tensor.shape.iter().product(), seed);
        }
    });
    let simulator = Simulator::default();
    // A slice is never skipped.
    let usual = "threads=1 max_context=256 prefill=40 route_tail_skip=1 vram_reserve_mib=0";
    let gpu = [simulator.settings(), vec![("model", model.path().display().to_string())]].concat();
    let config = |more| testing::config(&gpu, &format!("{usual} {more}"));
    let outcome = || {
        let messages = Messages::default();
        let engine = Engine::open_with(&config(""), messages.log(), |_, _| true).unwrap();
        let answer = read(&engine.submit(&greedy(&Vec::from_iter(100..136), 3)).unwrap()).unwrap();
        (answer, engine.plan().clone(), messages.text().contains("dense_in_ram = true"))
    };
    let (expected, whole, _) = outcome();
    assert_eq!(whole.offloaded_dense_bytes, 0);

    let mut too_small = 0;
    let mut enough = whole.vram_bytes as i64;
    while enough - too_small > 8 << 10 {
        let bytes = too_small.midpoint(enough);
        simulator.set(Knob::VramBytes, bytes);
        let fits = Plan::new(&config("dense_in_ram=false"), &Log::default()).is_ok();
        *(if fits { &mut enough } else { &mut too_small }) = bytes;
    }
    for (bytes, needs_more_than_slices) in [(enough, false), (too_small, true)] {
        simulator.set(Knob::VramBytes, bytes);
        let (answer, plan, has_matrices_in_ram) = outcome();
        assert!(plan.offloaded_dense_bytes > 0 && plan.experts == 0, "{plan:?}");
        assert_eq!((&answer, has_matrices_in_ram), (&expected, needs_more_than_slices));
    }
}
