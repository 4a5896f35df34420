//! One product on made-up operands, on which a solution is timed and checked.

use std::time::Duration;

use half::f16;

use crate::gpu::driver::{DeviceMemory, Event, Gpu, Product, Rocblas, Shape, Solution, Stream};
use crate::{ErrorKind, Result};

/// Two of these bytes are a NaN, so an output that is left unwritten shows too.
const CANARY: u8 = 0x7d;
/// Halves on each side of the output that no solution may touch.
const GUARD: usize = 1 << 16;
const MOST_RELATIVE_ERROR: f64 = 2e-3;
/// In units of the last place of the largest output.
const MOST_ULPS: f32 = 4.0;

pub struct Trial<'a> {
    rocblas: &'a mut Rocblas,
    pub product: Product,
    // The stream waits for its work when it is dropped, so it comes before the memory.
    stream: Stream,
    events: [Event; 2],
    out: DeviceMemory,
    _operands: [DeviceMemory; 2],
}

impl<'a> Trial<'a> {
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
        let product = Product { shape, vectors, weights: weights.address(), x: x.address(), out: first_output };
        let events = [Event::timed(gpu)?, Event::timed(gpu)?];
        Ok(Self { rocblas, product, stream, events, out, _operands: [weights, x] })
    }

    pub fn solutions(&mut self) -> Result<Vec<Solution>> {
        self.rocblas.solutions(self.product)
    }

    /// Whether rocBLAS accepts the call. It must accept one that leaves the choice to it.
    fn queue(&mut self, solution: Option<Solution>, vectors: usize) -> Result<bool> {
        // SAFETY: the product lies in this trial's memory, and `vectors` is no more than it has room for.
        match unsafe { self.rocblas.multiply(&self.stream, Product { vectors, ..self.product }, solution) } {
            Err(error) if solution.is_some() && error.kind() == ErrorKind::Device => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// The mean time of `runs` after `warm_ups`. A solution that is refused takes for ever.
    pub fn time(&mut self, solution: Option<Solution>, warm_ups: u32, runs: u32) -> Result<Duration> {
        for run in 0..warm_ups + runs {
            if run == warm_ups {
                self.stream.record(&self.events[0])?;
            }
            if !self.queue(solution, self.product.vectors)? {
                return Ok(Duration::MAX);
            }
        }
        self.stream.record(&self.events[1])?;
        self.events[1].synchronize()?;
        Ok(self.events[1].since(&self.events[0])? / runs)
    }

    /// The outputs for the first `vectors`, unless the call is refused or writes anywhere else.
    pub fn outputs(&mut self, solution: Option<Solution>, vectors: usize) -> Result<Option<Vec<f32>>> {
        self.stream.fill(self.out.address(), CANARY, self.out.len())?;
        if !self.queue(solution, vectors)? {
            return Ok(None);
        }
        let mut halves = vec![0u16; self.out.len() / size_of::<f16>()];
        self.stream.download(bytemuck::cast_slice_mut(&mut halves), self.out.address())?;

        let (canary, Shape { rows, stride, .. }) = (u16::from_ne_bytes([CANARY; 2]), self.product.shape);
        let slots = halves[GUARD..].chunks_mut(2 * stride).take(vectors).flat_map(|row| &mut row[..rows]);
        let outputs = slots.map(|slot| f16::from_bits(std::mem::replace(slot, canary)).to_f32()).collect();
        Ok(halves.iter().all(|&half| half == canary).then_some(outputs))
    }

    /// Whether a solution gives `reference`, also for the ragged numbers of vectors that will be sent its way.
    pub fn is_right(&mut self, solution: Solution, reference: &[f32]) -> Result<bool> {
        let all = self.product.vectors;
        let counts = [0, 1, 37, 63].map(|fewer| all.saturating_sub(fewer)).into_iter().chain([all / 2 + 1]);
        for vectors in counts.filter(|&vectors| vectors > 0) {
            let outputs = self.outputs(Some(solution), vectors)?;
            if !outputs.is_some_and(|outputs| agree(&outputs, &reference[..outputs.len()])) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn agree(outputs: &[f32], reference: &[f32]) -> bool {
    let largest = reference.iter().fold(f16::MIN_POSITIVE.to_f32(), |largest, value| largest.max(value.abs()));
    let ulp = largest.log2().floor().exp2() * f16::EPSILON.to_f32();
    let errors = || outputs.iter().zip(reference).map(|(output, expected)| output - expected);
    errors().all(|error| error.abs() <= MOST_ULPS * ulp)
        && length(errors()) <= MOST_RELATIVE_ERROR * length(reference.iter().copied())
}

fn length(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
