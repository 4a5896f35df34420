//! What the kernels cannot run is refused before anything is loaded, by the tensor's name.

use strata_sim::{Knob, Simulator};

use super::*;
use crate::ErrorKind;
use crate::gpu::driver::testing;

/// Rows that are declared and never read.
fn named(name: &str, format: Format, count: usize, columns: usize) -> Rows {
    Rows { name: name.into(), count, ..stored(format, columns, &[]) }
}

fn ffn_rows(format: Format, width: usize, hidden: usize) -> [Rows; 3] {
    [("gate", hidden, width), ("up", hidden, width), ("down", width, hidden)]
        .map(|(name, count, columns)| named(name, format, count, columns))
}

fn declare_ffn(loader: &mut dyn Loader, rows: [Rows; 3]) -> Ffn {
    let [gate, up, down] = rows.map(|rows| loader.declare_matrix(rows));
    let ffn = Ffn { gate, up, down, activation: Activation::Silu };
    loader.declare_ffn(&ffn);
    ffn
}

fn declare_experts(loader: &mut dyn Loader, [gate, up, down]: [Rows; 3]) {
    loader.declare_experts(vec![ExpertRows::new(gate, up, down)], 1, Activation::Silu);
}

fn declare_mixer(loader: &mut dyn Loader, width: usize, streams: usize, rank: usize) {
    let wide = streams * width;
    let mixer = Mixer {
        norm: Norm::rms(loader.declare_vector(vec![1.0; wide]), width, 1e-6),
        down: loader.declare_matrix(named("down", Format::F32, rank, wide)),
        up: loader.declare_matrix(named("up", Format::F32, wide, rank)),
        inject: None,
    };
    loader.declare_mixer(&mixer);
}

fn card_with_64_kib() -> Settings {
    let simulator = Simulator::default();
    simulator.set(Knob::SharedBytes, 64 << 10);
    testing::settings(&simulator.settings())
}

#[test]
fn a_matrix_that_is_too_wide_for_its_role_is_refused_by_name() {
    strata_sim::needs_simulator!();
    type Declare = fn(&mut dyn Loader);
    let cases: [(Declare, Option<&str>); 10] = [
        (|loader| _ = loader.declare_matrix(named("output", Format::F32, 16, 10_912)), None),
        (|loader| _ = loader.declare_matrix(named("output", Format::F32, 16, 10_944)), Some("output")),
        // The simulator is an AMD card, whose wide loads take 4 KiB.
        (|loader| _ = loader.declare_matrix(named("output", Format::Q8_0, 16, 34_816)), None),
        (|loader| _ = loader.declare_matrix(named("output", Format::Q8_0, 16, 35_328)), Some("output")),
        (|loader| _ = declare_ffn(loader, ffn_rows(Format::F32, 5472, 32)), Some("gate")),
        (|loader| declare_experts(loader, ffn_rows(Format::F32, 5472, 32)), Some("gate")),
        (|loader| declare_experts(loader, ffn_rows(Format::F32, 32, 10_944)), Some("down")),
        // Its `down` is wider than any other matrix may be, as it is multiplied a stream at a time.
        (|loader| declare_mixer(loader, 4096, 4, 320), None),
        (|loader| declare_mixer(loader, 32, 16, 1024), Some("up")),
        (|loader| declare_mixer(loader, 20_480, 4, 1024), Some("down")),
    ];
    let settings = card_with_64_kib();
    for (index, (declare, refused)) in cases.into_iter().enumerate() {
        let mut loader = open(&settings, &Log::default());
        declare(&mut loader);
        match (loader.footprint(32), refused) {
            (Ok(_), None) => {}
            (Err(error), Some(name)) if error.kind() == ErrorKind::Config => {
                assert!(error.to_string().starts_with(&format!("tensor {name} ")), "case {index}: {error}");
            }
            (outcome, _) => panic!("case {index}: {outcome:?}"),
        }
    }
}

#[test]
fn the_widest_network_that_is_accepted_runs() {
    strata_sim::needs_simulator!();
    const WIDTH: usize = 5440;
    let files = [0, 1, 2].map(|seed| random_blocks(Format::F32, 32 * WIDTH, seed));
    let mut bench = Setup::new(&card_with_64_kib(), WIDTH, 32);
    let rows = [(WIDTH, 0), (WIDTH, 1), (32, 2)].map(|(columns, n)| stored(Format::F32, columns, &files[n]));
    let ffn = declare_ffn(bench.loader.as_mut(), rows);
    let wide = bench.loader.declare_buffer(WIDTH);
    let first = bench.loader.declare_matrix(first_values(32, WIDTH));
    let mut bench = bench.load();

    let input = random_values(WIDTH, 3);
    let mut expected = vec![0.0; WIDTH];
    reference_expert(files.each_ref().map(|file| (Format::F32, &file[..])), WIDTH, &input, &mut expected);
    let Bench { x, y, .. } = bench;
    let found = bench.run(&input, |ops| ops.ffn(wide, x, &ffn).and_then(|()| ops.project(&[(y, first.into())], wide)));
    assert_eq!(found, expected[..32]);
}
