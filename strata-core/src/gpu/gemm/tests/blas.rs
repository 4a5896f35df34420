//! A table's rules, and the route and the tuner against the simulator's stand-in for rocBLAS.

use half::f16;
use strata_sim::{Knob, ROCBLAS_VERSION, Simulator};

use crate::ErrorKind;
use crate::gpu::driver::{self, DeviceMemory, Matmul, Shape, Stream, testing};
use crate::gpu::gemm::blas::Blas;
use crate::gpu::gemm::table::{self, Subject, Target};
use crate::gpu::tests::rig::Messages;
use crate::gpu::{GemmCase, GemmTuning};

type Table = table::Table<Shape>;

const TARGET: Target = Target { arch: "gfx1030", version: ROCBLAS_VERSION };
const SHAPE: Shape = Shape { rows: 3, columns: 2, stride: 4 };

fn header(target: Target) -> String {
    format!("{} {} {}", Shape::MAGIC, target.arch, target.version)
}

fn table(rows: &str) -> String {
    format!("{}\n{rows}", header(TARGET))
}

fn simulator() -> Simulator {
    let simulator = Simulator::of_form(TARGET.arch);
    simulator.install_rocblas();
    simulator
}

#[test]
fn the_nearest_row_of_the_same_shape_decides() {
    let rows = "f16o 3 2 4 1024 -1086327703\nf16o 3 2 4 256 -9\nf16o 3 2 4 512 default\nf16o 3 2 3 256 7";
    let table = Table::parse(&table(rows), TARGET).unwrap();
    let chosen = [1, 384, 385, 768, 769, 1 << 20].map(|tokens| table.choose(SHAPE, tokens));
    assert_eq!(chosen, [Some(-9), Some(-9), None, None, Some(-1086327703), Some(-1086327703)]);
    assert_eq!(table.choose(Shape { stride: 3, ..SHAPE }, 9000), Some(7));
    assert_eq!(table.choose(Shape { columns: 4, ..SHAPE }, 256), None);
}

#[test]
fn a_table_may_be_saved_in_any_editor() {
    let text = format!("\u{feff}# mine\r\n\r\n {}# why\r\n\tf16o  3\t2 4 256 -9 # fast\r\n\r\n", header(TARGET));
    assert_eq!(Table::parse(&text, TARGET).unwrap().choose(SHAPE, 256), Some(-9));
    assert_eq!(Shape::file_name(Target { version: "4.1.2.", ..TARGET }), "gfx1030-rocblas-4.1.2.txt");
}

#[test]
fn one_fault_refuses_the_whole_table() {
    let good = "f16o 3 2 4 256 -9";
    let faults = [
        (String::new(), "starts with"),
        (good.into(), "starts with"),
        (header(TARGET) + " mp=40", "starts with"),
        (header(Target { arch: "gfx1031", ..TARGET }), "for gfx1031, and the GPU is gfx1030"),
        (header(Target { version: "5.6.0", ..TARGET }), "for rocBLAS 5.6.0, and"),
        (table("f32o 3 2 4 256 -9"), "line 2: a row reads"),
        (table("f16o 3 2 4 256"), "line 2: a row reads"),
        (table("\nf16o 3 2 4 256 -9 1"), "line 3: a row reads"),
        (table("f16o 3 0 4 256 -9"), "0 is not a positive size"),
        (table("f16o 3 2 2 256 -9"), "ldy is less than N"),
        (table("f16o 3 2 4 256 2147483648"), "neither"),
        (table(&format!("{good}\n{good}")), "line 3: an earlier row"),
    ];
    for (text, cause) in faults {
        let message = Table::parse(&text, TARGET).err().unwrap().to_string();
        assert!(message.contains(cause), "{text:?} gave {message}");
    }
    assert!(Table::read("/dev/zero".as_ref(), TARGET).err().unwrap().to_string().contains("at most"));
}

#[test]
fn fuzz_a_tuning_table_is_refused_or_names_only_its_own_solutions() {
    strata_sim::fuzz(5000, |random| {
        let mut bytes = table("f16o 3 2 4 256 -9 # a\nf16o 3 2 4 512 default\n").into_bytes();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes.splice(at..at + random.usize(..2), random.choice(*b"19- \n#\xff\0"));
        }
        let text = String::from_utf8_lossy(&bytes);
        let solution = Table::parse(&text, TARGET).ok().and_then(|table| table.choose(SHAPE, 300));
        assert!(solution.is_none_or(|solution| text.contains(&solution.abs().to_string())), "{text:?}");
    });
}

/// Multiplies once for each number of tokens. Returns the solutions that ran, with 0 for the default, and the log.
fn run_with_table(simulator: &Simulator, text: &str, tokens: &[usize], reproducible: bool) -> (Vec<i64>, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(Shape::file_name(TARGET)), text).unwrap();
    let words = format!("hip_prompt_f16=on reproducible={reproducible} rocblas_tuning={}", folder.path().display());
    let settings = testing::config(&simulator.settings(), &words).resolve().unwrap();
    let messages = Messages::default();

    let gpu = driver::open(&settings).unwrap();
    let [weights, x, out] = [(); 3].map(|()| DeviceMemory::new(&gpu, 1024).unwrap());
    let stream = Stream::new(&gpu).unwrap();
    let halves =
        |values: &[f32]| values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect::<Vec<_>>();
    stream.upload(weights.address(), &halves(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])).unwrap();
    stream.upload(x.address(), &halves(&[1.0, 0.0, 10.0, 1.0].repeat(32))).unwrap();
    let mut used = Vec::new();
    if let Some(mut blas) = Blas::open(&gpu, &settings, &messages.log()) {
        for &vectors in tokens {
            stream.fill(out.address(), 0, out.len()).unwrap();
            let matmul =
                Matmul { shape: SHAPE, vectors, weights: weights.address(), x: x.address(), out: out.address() };
            // SAFETY: the three buffers are large enough, and outlive the stream.
            unsafe { blas.multiply(&stream, matmul) }.unwrap();
            let mut outputs = [0; 22];
            stream.download(&mut outputs, out.address()).unwrap();
            assert_eq!(outputs[..], halves(&[1.0, 3.0, 5.0, 0.0, 0.0, 0.0, 0.0, 0.0, 12.0, 34.0, 56.0]));
            used.push(simulator.get(Knob::BlasSolution));
        }
    }
    (used, messages.text())
}

#[test]
fn products_take_the_tables_rows() {
    strata_sim::needs_simulator!();
    let rows = table("f16o 3 2 4 8 -101\nf16o 3 2 4 16 default");
    let (used, log) = run_with_table(&simulator(), &rows, &[2, 12, 13], false);
    assert_eq!((&used[..], log.as_str()), (&[-101, -101, 0][..], "rocblas_tuning: 2 tuned launches, 0 fallbacks\n"));
}

#[test]
fn a_refused_solution_falls_back_and_is_dropped_the_third_time() {
    strata_sim::needs_simulator!();
    // The stand-in's solution -104 refuses an odd number of tokens.
    let run = |reproducible| run_with_table(&simulator(), &table("f16o 3 2 4 8 -104"), &[3, 3, 4, 3, 4], reproducible);
    assert_eq!(run(true).0, [0, 0, -104, 0, -104]);
    let (used, log) = run(false);
    assert_eq!(used, [0, 0, -104, 0, 0]);
    assert!(log.contains("no longer applies to N = 3, K = 2"), "{log}");
    assert!(log.contains("1 tuned launches, 4 fallbacks"), "{log}");
}

#[test]
fn a_table_that_does_not_hold_is_ignored_with_its_reason() {
    strata_sim::needs_simulator!();
    let rows = table("f16o 3 2 4 8 -101");
    for (text, cause) in [(rows.replace(ROCBLAS_VERSION, "4.0"), "rocBLAS 4.0"), (rows + "\nf16o 3", "line 3")] {
        let (used, log) = run_with_table(&simulator(), &text, &[8], false);
        assert_eq!(used, [0]);
        assert!(log.starts_with("rocblas_tuning is ignored") && log.contains(cause), "{log}");
    }
}

#[test]
fn without_rocblas_there_is_no_route() {
    strata_sim::needs_simulator!();
    let (used, log) = run_with_table(&Simulator::of_form(TARGET.arch), "", &[8], false);
    assert!(used.is_empty() && log.contains("librocblas.so.5 is not installed"), "{log}");
}

#[test]
fn the_tuner_passes_over_faster_solutions_that_are_wrong() {
    strata_sim::needs_simulator!();
    let simulator = simulator();
    let config = testing::config(&simulator.settings(), "");
    let case = GemmCase { rows: 24, columns: 32, stride: 24, tokens: 64 };
    let mut tuning = GemmTuning { cases: vec![case, case], ..GemmTuning::default() };
    let choice = |tuning: &GemmTuning| {
        let found = tuning.run(&config, |_, _| ())?.remove(0);
        assert_eq!(found.file_name, Shape::file_name(TARGET));
        Table::parse(&found.text, TARGET).map(|table| table.choose(Shape { rows: 24, columns: 32, stride: 24 }, 64))
    };
    assert_eq!(choice(&tuning).unwrap(), Some(-101));
    // Only the faulty ones gain this much.
    tuning.min_gain = 3.0;
    assert_eq!(choice(&tuning).unwrap(), None);
    assert_eq!(simulator.get(Knob::Objects), 0);
    tuning.cases[1].stride = 23;
    assert_eq!(choice(&tuning).unwrap_err().kind(), ErrorKind::InvalidInput);
}
