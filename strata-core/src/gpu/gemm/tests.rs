//! Strata's own tiles: their bits, their table and their tuner.

mod blas;

use std::collections::BTreeSet;

use strata_sim::{Knob, Simulator};

use super::table::{Subject, Table};
use super::tile_trial::{Specimen, TileTrial};
use super::trial::{Judge, Trial};
use super::*;
use crate::ErrorKind;
use crate::backend::Capacity;
use crate::gpu::driver::testing;
use crate::gpu::tests::rig::{FIXTURES, Rig};
use crate::gpu::tests::stored;
use crate::quant::random_blocks;

#[test]
fn every_tile_gives_the_defaults_bits_and_stays_within_its_outputs() {
    use Format::*;
    let roomy = strata_sim::can_simulate().then(|| {
        let simulator = Simulator::of_form("sm_89");
        simulator.set(Knob::SharedBytes, 227 << 10);
        testing::settings(&simulator.settings())
    });
    let mut tried = BTreeSet::new();
    let is_simulated = roomy.is_some();
    for settings in testing::gpus_in_every_form().into_iter().chain(roomy) {
        // Only so do the warpgroup tiles for Q2_0 take a short prompt.
        let settings = Settings { reproducible: true, ..settings };
        let context = Context::open(&settings, Capacity::new(1, 1), &Log::default()).unwrap();
        let mut judge = Judge::new(&context.gpu, 1.0).unwrap();
        let dense = [(BF16, 260, 384), (F16, 21, 64), (Q8_0, 130, 96)].map(|matrix| (matrix, None));
        let routed = [(Q2_0, 130, 64), (Q5_1, 16, 160), (IQ2_XS, 16, 256)].map(|matrix| (matrix, Some((4, 3))));
        // Whole steps and whole fours of rows, as the warpgroup tiles for Q2_0 need.
        let even = [3, 9, 16].map(|experts| ((Q2_0, 132, 384), Some((experts, 3))));
        let even = even.into_iter().filter(|_| !is_simulated);
        for ((format, rows, columns), routing) in dense.into_iter().chain(routed).chain(even) {
            let source = stored(format, columns, &random_blocks(format, rows * columns, 1));
            let specimen = Specimen { source, routing };
            let mut trial = TileTrial::new(&context, &specimen, 133).unwrap();
            for tile in trial.candidates().unwrap() {
                let is_right = judge.is_right(&mut trial, tile, 133).unwrap();
                assert!(is_right, "{tile} on {format:?}, {:?}", settings.kernel_dir);
                tried.insert(tile.name);
            }
        }
    }
    // Two are always defaults, and the simulator has no warpgroup instructions.
    assert!(!is_simulated || tried.len() >= Tile::ALL.len() - 7, "{tried:?}");
}

#[test]
fn a_row_names_weights_and_a_tile() {
    let target = Target { arch: "sm_89", version: "0123456789ab" };
    let parse = |row| Table::<Operand>::parse(&format!("STRATA_GEMM_TUNING_V1 sm_89 0123456789ab\n{row}"), target);
    let released = strata_sim::repository().join("fixtures/released/gemm-tuning-v1.txt");
    let table = Table::<Operand>::read(&released, target).unwrap();
    let operand = Operand { is_routed: true, format: "Q2_0", rows: 640, columns: 2560 };
    assert_eq!(table.choose(operand, 100).map(|tile| tile.name), Some("bytes_wide"));
    assert!(table.choose(Operand { is_routed: false, ..operand }, 100).is_none());
    for (row, cause) in [
        ("f16o 3 2 4 256 -9", "a row reads"),
        ("dense Q9_0 32 32 64 bytes", "Q9_0 is not a format"),
        ("dense q8_0 32 32 64 huge", "huge is neither"),
    ] {
        assert!(parse(row).err().unwrap().to_string().contains(cause), "{row}");
    }
}

#[test]
fn an_engine_follows_the_tuners_table_without_a_change_in_its_answer() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    let folder = tempfile::tempdir().unwrap();
    let tuning = GemmTuning { tokens: vec![3], min_gain: 1e9, ..GemmTuning::default() };
    let mut steps = Vec::new();
    let table = tuning.run(&rig.config(&[]).unwrap(), |done, total| steps.push((done, total))).unwrap().remove(0);
    let rows = table.text.matches(" 3 default ").count();
    assert!(table.setting == Operand::SETTING && table.text.contains("\nexperts "), "{}", table.text);
    assert_eq!((steps.last(), rig.simulator.get(Knob::Objects)), (Some(&(rows, rows)), 0));

    let run = |text: &str| {
        std::fs::write(folder.path().join(&table.file_name), text).unwrap();
        let start = rig.messages.text().len();
        let answer = rig.answer(&rig.open(&[("gemm_tuning", folder.path().to_str().unwrap())]).unwrap(), 2).unwrap();
        (answer, rig.messages.text().split_off(start))
    };
    let with_tile = |tile| table.text.replace(" 3 default ", &format!(" 3 {tile} "));
    let (expected, log) = run(&table.text);
    assert!(log.contains("gemm_tuning: 0 tuned launches, 0 fallbacks"), "{log}");
    // The fixture's weights are floats, so an MMQ tile never applies, and an expanded one not to its experts.
    let version = table.text.split_whitespace().nth(2).unwrap();
    for (text, said, unsaid) in [
        (with_tile("expanded_lean"), " tuned launches", ": 0 tuned"),
        (with_tile("bytes_narrow"), ": 0 tuned launches", " 0 fallbacks"),
        (with_tile("expanded_lean").replace(version, "0a"), "it is for the kernels' build 0a", "launches"),
        (table.text.replace("_V1", "_V2"), "gemm_tuning is ignored", "launches"),
    ] {
        let (answer, log) = run(&text);
        assert!(answer == expected && log.contains(said) && !log.contains(unsaid), "{log}");
    }

    let refused = GemmTuning { tokens: vec![0], ..tuning }.run(&rig.config(&[]).unwrap(), |_, _| ());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
}
