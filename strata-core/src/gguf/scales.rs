//! The tensors that stand beside an NVFP4 or FP8 matrix. Its [`Rows`] take their part, so no model has to bind them.

use std::sync::Arc;

use super::rows::Scales;
use super::{Gguf, Rows, Tensor};
use crate::Result;
use crate::error::ensure;
use crate::quant::{Format, can_rescale, decode};

/// These calibrate activations or a KV cache of 4 or 8 bits with one fixed scale. Strata scales each group by itself.
const CALIBRATION: [&str; 3] = ["input_scale", "k_scale", "v_scale"];

impl Gguf {
    /// Whether a tensor is a scale that no model needs to know of.
    pub(super) fn is_implied(&self, name: &str) -> bool {
        let Some((matrix, ending)) = name.rsplit_once('.') else { return false };
        // Tables are looked up, and never packed.
        let is_packed = !matrix.ends_with("token_embd");
        let takes_a_scale = || {
            let entry = self.tensors.get(&format!("{matrix}.weight"));
            entry.is_some_and(|(_, entry)| entry.format().is_ok_and(can_rescale))
        };
        CALIBRATION.contains(&ending) || ending == "scale" && is_packed && takes_a_scale()
    }

    pub(super) fn with_scales(&self, tensor: Tensor) -> Result<Tensor> {
        let Tensor { shape, rows } = &tensor;
        let name = rows.name.strip_suffix(".weight").map(|matrix| format!("{matrix}.scale"));
        let Some(name) = name.filter(|name| self.is_implied(name)) else { return Ok(tensor) };
        let Some(Tensor { rows: stored, .. }) = self.stored(&name)? else { return Ok(tensor) };

        let path = stored.shard.path.display();
        let matrices: usize = shape.iter().skip(2).product();
        let count = stored.count * stored.columns;
        ensure!(count == matrices, File, "{path}: tensor {name} has {count} values for {matrices} matrices");
        let mut bytes = vec![0; stored.bytes()];
        stored.read(0, &mut bytes)?;
        let mut values = vec![0.0; count];
        decode(stored.format, &bytes, &mut values);
        // FP8 weights reach 448, and are widened to f16 with their scale.
        let limit = if rows.format == Format::F8_E4M3 { 128.0 } else { 1e30 };
        let is_sound = values.iter().all(|value| value.abs() <= limit);
        ensure!(is_sound, File, "{path}: tensor {name} has a value that is not finite or too large");

        let scales = Scales { offset: rows.offset, matrix_bytes: (rows.bytes() / matrices.max(1)) as u64, values };
        Ok(Tensor { rows: Rows { scales: Some(Arc::new(scales)), ..tensor.rows }, ..tensor })
    }
}

#[cfg(test)]
mod tests {
    use crate::gguf::{Gguf, Writer};
    use crate::quant::{Format, random_blocks};

    #[test]
    fn each_matrix_of_a_stack_has_its_own_scale_and_the_scales_are_hidden() {
        let folder = tempfile::tempdir().unwrap();
        let open = |format: Format, scales: &[f32]| {
            let path = folder.path().join(format!("{format:?}{scales:?}.gguf"));
            let mut writer = Writer::default();
            writer.tensor("up.weight", &[64, 3, 2], format);
            writer.tensor("up.scale", &[scales.len()], Format::F32);
            writer.tensor("up.input_scale", &[1], Format::F32);
            let mut data = writer.create(&path).unwrap();
            data.write(&random_blocks(format, 6 * 64, 1)).unwrap();
            data.write(bytemuck::cast_slice(scales)).unwrap();
            data.write(&[0; 4]).unwrap();
            data.finish().unwrap();
            Gguf::open(&path).unwrap()
        };
        for format in [Format::NVFP4, Format::F8_E4M3] {
            let gguf = open(format, &[0.25, 3.0]);
            assert!(gguf.tensor_names().eq(["up.weight"]) && gguf.tensor("up.scale").unwrap().is_none());
            let rows = gguf.tensor("up.weight").unwrap().unwrap().rows;
            let scale = |row| rows.slice(row..row + 1).scale().unwrap();
            assert_eq!([0, 2, 3, 5].map(scale), [0.25, 0.25, 3.0, 3.0]);
        }
        assert_eq!(open(Format::Q8_0, &[0.25, 3.0]).tensor_names().count(), 2);
        for (scales, cause) in [(&[1.0; 3][..], "has 3 values for 2 matrices"), (&[1.0, f32::NAN], "is not finite")] {
            assert!(open(Format::NVFP4, scales).tensor("up.weight").unwrap_err().to_string().contains(cause));
        }
    }
}
