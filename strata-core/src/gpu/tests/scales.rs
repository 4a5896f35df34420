//! A `.scale` beside an NVFP4 or FP8 matrix reaches every matmul.

use super::*;
use crate::gguf::{Gguf, Writer};

const SCALES: [f32; 2] = [0.37, 5.1];
const ROWS: usize = 32;
const COLUMNS: usize = 192;

#[test]
fn each_matrix_of_a_stack_is_multiplied_with_its_own_scale() {
    for format in [Format::NVFP4, Format::F8_E4M3] {
        let bytes = random_blocks(format, SCALES.len() * ROWS * COLUMNS, 1);
        let file = strata_sim::TempFile::default();
        let mut writer = Writer::default();
        writer.tensor("up.weight", &[COLUMNS, ROWS, SCALES.len()], format);
        writer.tensor("up.scale", &[SCALES.len()], Format::F32);
        let mut data = writer.create(file.path()).unwrap();
        data.write(&[&bytes, bytemuck::cast_slice(&SCALES)].concat()).and_then(|()| data.finish()).unwrap();
        let stack = Gguf::open(file.path()).unwrap().tensor("up.weight").unwrap().unwrap().rows;

        let on_gpus = gpus().into_iter().map(|settings| Setup::new(&settings, COLUMNS, ROWS));
        let mut in_a_window = None;
        for mut bench in on_gpus.chain([Setup::on_cpu(COLUMNS, ROWS)]) {
            let matrix = bench.loader.declare_matrix(stack.slice(ROWS..2 * ROWS));
            let Setup { x, y, .. } = bench;
            let mut bench = bench.load();
            for vectors in [3, 40] {
                let input = random_values(vectors * COLUMNS, 2);
                let mut expected = vec![0.0; vectors * ROWS];
                reference_matmul(format, &bytes[bytes.len() / 2..], COLUMNS, &input, &mut expected);
                expected.iter_mut().for_each(|value| *value *= SCALES[1]);
                let found = bench.run(&input, |ops| ops.project(&[(y, matrix.into())], x));
                let error = relative_error(&found, &expected);
                assert!(error < if format.is_quantised() { 1e-6 } else { 1e-3 }, "{format:?}, {vectors}: {error}");
                assert!(vectors > MAX_WINDOW || *in_a_window.get_or_insert_with(|| found.clone()) == found);
            }
        }
    }
}
