//! A backend goes on after an error whose effects it knows. Otherwise every call says that it is dead, and why.

use std::io::Write;

use strata_sim::{Knob, Simulator};

use super::*;
use crate::gpu::SplitLoader;
use crate::gpu::driver::testing;
use crate::pool::Pool;
use crate::{ErrorKind, Result};

/// A target pass over the rows in `x`.
fn with_pass<T>(x: &[f32], run: impl FnOnce(&Pass) -> T) -> T {
    let rows: Vec<_> = (0..x.len() / OneExpert::COLUMNS).map(|position| Row { position, ..Row::default() }).collect();
    run(&Pass {
        stage: Stage::Target,
        rows: &rows,
        is_chunk: rows.len() > MAX_WINDOW,
        is_short_prompt: true,
        outputs: 0..0,
        embeddings: &x,
        ngrams: &[],
        cancelled: None,
        meanwhile: None,
    })
}

/// An expert layer that is read from its files whenever VRAM lacks an expert.
struct OnDisk {
    layer: OneExpert,
    sources: Vec<ExpertRows>,
    bench: Bench,
    moe: Moe,
}

impl OnDisk {
    fn new(settings: Settings) -> Self {
        let layer = OneExpert::new([Format::Q8_0; 3]);
        let source = |[gate, up, down]: &[Vec<u8>; 3]| ExpertRows {
            biases: None,
            gate: stored(Format::Q8_0, OneExpert::COLUMNS, gate),
            up: stored(Format::Q8_0, OneExpert::COLUMNS, up),
            down: stored(Format::Q8_0, OneExpert::WIDTH, down),
        };
        let sources: Vec<_> = layer.files.iter().map(source).collect();
        let settings = Settings { expert_cache: Some(2), resident_budget_gib: Some(0.0), threads: Some(1), ..settings };
        let mut bench = Setup::new(&settings, OneExpert::COLUMNS, OneExpert::COLUMNS);
        let router = bench.loader.declare_matrix(first_values(OneExpert::EXPERTS, OneExpert::COLUMNS));
        let experts = bench.loader.declare_experts(sources.clone(), 1, Activation::Silu);
        Self { layer, sources, bench: bench.load(), moe: Moe::new(Router::top_k(router, 1), experts) }
    }

    fn set_readable(&self, is_readable: bool) {
        for (source, [_, _, down]) in self.sources.iter().zip(&self.layer.files) {
            let file = &source.down.shard.file;
            if is_readable { crate::os::At(file, 0).write_all(down) } else { file.set_len(0) }.unwrap();
        }
    }

    fn try_pass(&mut self, input: &[f32]) -> Result<()> {
        let Bench { backend, x, y, .. } = &mut self.bench;
        with_pass(input, |pass| backend.run(pass, &|ops| ops.embed(*x).and_then(|()| ops.moe(*y, *x, &self.moe))))
    }

    #[track_caller]
    fn assert_is_exact(&mut self) {
        let Bench { x, y, .. } = self.bench;
        let (input, expected) = self.layer.case(32);
        assert!(self.bench.run(&input, |ops| ops.moe(y, x, &self.moe)) == expected);
    }
}

#[test]
fn experts_that_cannot_be_read_fail_only_their_pass() {
    for (gpu, graphs) in gpus().iter().flat_map(|gpu| [(gpu, true), (gpu, false)]) {
        let mut on_disk = OnDisk::new(Settings { graphs, ..gpu.clone() });
        for rows in [16, 40, 16] {
            on_disk.set_readable(false);
            assert_eq!(on_disk.try_pass(&on_disk.layer.case(rows).0).unwrap_err().kind(), ErrorKind::File);
            on_disk.set_readable(true);
            on_disk.assert_is_exact();
        }
    }
}

#[test]
fn embeddings_that_cannot_be_read_fail_only_their_pass() {
    struct Unreadable(usize);
    impl Embeddings for Unreadable {
        fn floats(&self) -> usize {
            self.0
        }

        fn write(&self, _: &mut [f32], _: &mut Pool) -> Result<()> {
            Err(crate::Error::new(ErrorKind::File, "the disk failed"))
        }
    }

    for gpu in gpus() {
        let mut on_disk = OnDisk::new(gpu);
        for rows in [3, 40] {
            let input = on_disk.layer.case(rows).0;
            let Bench { backend, x, .. } = &mut on_disk.bench;
            let embeddings = &Unreadable(input.len());
            let outcome =
                with_pass(&input, |pass| backend.run(&Pass { embeddings, ..pass.clone() }, &|ops| ops.embed(*x)));
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::File);
            on_disk.assert_is_exact();
        }
    }
}

#[test]
fn a_swap_that_cannot_be_read_leaves_no_wrong_expert_in_its_slot() {
    for gpu in gpus() {
        let mut on_disk = OnDisk::new(gpu);
        // A chunk teaches the tier to want an expert that VRAM lacks, and the next window needs only one that it has.
        let choosing = |expert: usize, rows: usize| {
            (0..rows * OneExpert::COLUMNS).map(|at| f32::from(at % OneExpert::COLUMNS == expert)).collect::<Vec<_>>()
        };
        on_disk.try_pass(&choosing(4, 40)).unwrap();
        on_disk.set_readable(false);
        assert_eq!(on_disk.try_pass(&choosing(0, 1)).unwrap_err().kind(), ErrorKind::File);
        assert_eq!(on_disk.bench.backend.counters().routed_to_cpu, 0, "the window itself read nothing");
        on_disk.set_readable(true);
        on_disk.assert_is_exact();
    }
}

/// Checks that every call which can fail gives this error.
#[track_caller]
fn assert_is_dead(backend: &mut dyn Backend, residual: Buffer, cause: &crate::Error) {
    let target = Target { layers: 0..2, part: 0..2, residual, program: &|_, _| Ok(()) };
    let outcomes = with_pass(&[0.0; OneExpert::COLUMNS], |pass| {
        [
            backend.run(pass, &|_| Ok(())),
            backend.run_target(pass, &target),
            backend.logits(0).map(drop),
            backend.reserve(0, 0..1).map(drop),
            backend.truncate(0, 0),
            backend.share_pages(0, 1, 0),
            backend.copy_state(0, 1),
            backend.checkpoint(0).map(drop),
            backend.restore(0, &[]),
            backend.read_pages(0, 0..1).map(drop),
            backend.write_pages(0, 0, &[]),
            backend.release_vram(),
            backend.reclaim_vram(),
        ]
    });
    for error in outcomes.map(Result::unwrap_err) {
        assert_eq!((error.kind(), error.to_string()), (ErrorKind::Device, cause.to_string()));
    }
}

#[test]
fn a_backend_that_fails_every_pass_says_that_it_is_dead() {
    for gpu in gpus() {
        let mut on_disk = OnDisk::new(gpu);
        on_disk.set_readable(false);
        let errors = [(); 3].map(|()| on_disk.try_pass(&on_disk.layer.case(16).0).unwrap_err());
        assert_eq!(errors.each_ref().map(|error| error.kind()), [ErrorKind::File, ErrorKind::File, ErrorKind::Device]);
        assert!(errors[2].to_string().contains("weights: "), "{}", errors[2]);
        assert_is_dead(on_disk.bench.backend.as_mut(), on_disk.bench.x, &errors[2]);
    }
}

#[test]
fn a_fault_in_any_call_of_any_card_is_the_answer_to_all_later_calls() {
    strata_sim::needs_simulator!();
    let simulator = Simulator::default();
    let settings = testing::settings(&simulator.settings());
    let Bench { mut backend, x, .. } = Setup::new(&settings, OneExpert::COLUMNS, 32).load();
    simulator.set(Knob::FailIn, 1);
    let cause = backend.logits(0).unwrap_err();
    assert_is_dead(backend.as_mut(), x, &cause);

    let cards = [0..1, 1..2].map(|layers| (open(&settings, &Log::default()), layers));
    let mut split = Setup::on(SplitLoader::new(cards.into()), OneExpert::COLUMNS, 32).load().backend;
    let target = Target { layers: 0..2, part: 0..2, residual: x, program: &|_, _| Ok(()) };
    simulator.set(Knob::FailIn, 1);
    let cause = with_pass(&[0.0; OneExpert::COLUMNS], |pass| split.run_target(pass, &target)).unwrap_err();
    assert_is_dead(split.as_mut(), x, &cause);
}
