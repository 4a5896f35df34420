//! A trial of rocBLAS's solutions.

use half::f16;

use super::trial::{CANARY, GUARD, Trial};
use crate::gpu::driver::{DeviceMemory, Gpu, Matmul, Rocblas, Shape, Solution, Stream};
use crate::{ErrorKind, Result};

const MOST_RELATIVE_ERROR: f64 = 2e-3;
/// In units of the last place of the largest output.
const MOST_ULPS: f32 = 4.0;

pub struct BlasTrial<'a> {
    rocblas: &'a mut Rocblas,
    matmul: Matmul,
    stream: Stream,
    out: DeviceMemory,
    _operands: [DeviceMemory; 2],
}

impl<'a> BlasTrial<'a> {
    pub fn new(gpu: &Gpu, rocblas: &'a mut Rocblas, shape: Shape, vectors: usize) -> Result<Self> {
        let stream = Stream::new(gpu)?;
        let out = DeviceMemory::new(gpu, size_of::<f16>() * (2 * shape.stride * vectors + 2 * GUARD))?;
        let mut random = fastrand::Rng::with_seed(0);
        let mut operand = |lines: usize| -> Result<DeviceMemory> {
            let memory = DeviceMemory::new(gpu, size_of::<f16>() * lines * shape.columns)?;
            let uniform = |_| f16::from_f32(2.0 * random.f32() - 1.0).to_bits();
            let values: Vec<u16> = (0..lines * shape.columns).map(uniform).collect();
            stream.upload(memory.address(), bytemuck::cast_slice(&values)).map(|()| memory)
        };
        let [weights, x] = [operand(shape.rows)?, operand(vectors)?];
        let first_output = out.address() + (size_of::<f16>() * GUARD) as u64;
        let matmul = Matmul { shape, vectors, weights: weights.address(), x: x.address(), out: first_output };
        Ok(Self { rocblas, matmul, stream, out, _operands: [weights, x] })
    }
}

impl Trial for BlasTrial<'_> {
    type Choice = Solution;

    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn set_tokens(&mut self, tokens: usize) -> Result<()> {
        self.matmul.vectors = tokens;
        Ok(())
    }

    fn candidates(&mut self) -> Result<Vec<Solution>> {
        self.rocblas.solutions(self.matmul)
    }

    fn queue(&mut self, solution: Option<Solution>) -> Result<bool> {
        // SAFETY: the matmul lies in this trial's memory.
        match unsafe { self.rocblas.multiply(&self.stream, self.matmul, solution) } {
            Err(error) if solution.is_some() && error.kind() == ErrorKind::Device => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn compute(&mut self, solution: Option<Solution>, outputs: &mut Vec<f32>) -> Result<bool> {
        let Matmul { shape: Shape { rows, stride, .. }, vectors, .. } = self.matmul;
        let mut halves = vec![0u16; 2 * stride * vectors + 2 * GUARD];
        self.stream.fill(self.out.address(), CANARY, size_of_val(&halves[..]))?;
        if !self.queue(solution)? {
            return Ok(false);
        }
        self.stream.download(bytemuck::cast_slice_mut(&mut halves), self.out.address())?;

        let canary = u16::from_ne_bytes([CANARY; 2]);
        let slots = halves[GUARD..].chunks_mut(2 * stride).take(vectors).flat_map(|row| &mut row[..rows]);
        outputs.clear();
        outputs.extend(slots.map(|slot| f16::from_bits(std::mem::replace(slot, canary)).to_f32()));
        Ok(halves.iter().all(|&half| half == canary))
    }

    fn agree(outputs: &[f32], reference: &[f32]) -> bool {
        let largest = reference.iter().fold(f16::MIN_POSITIVE.to_f32(), |largest, value| largest.max(value.abs()));
        let ulp = largest.log2().floor().exp2() * f16::EPSILON.to_f32();
        let errors = || outputs.iter().zip(reference).map(|(output, expected)| output - expected);
        errors().all(|error| error.abs() <= MOST_ULPS * ulp)
            && length(errors()) <= MOST_RELATIVE_ERROR * length(reference.iter().copied())
    }
}

fn length(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
