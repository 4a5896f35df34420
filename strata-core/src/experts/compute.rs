//! What computes experts that lie in RAM.

use std::fmt::Display;

use crate::Result;
use crate::backend::ExpertLayout;
use crate::pool::Pool;
use crate::quant::arithmetic::{Activation, Summation};

/// One row through one expert.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub expert: usize,
    /// The row of the input, and the row of the output, which no other route has.
    pub input: usize,
    pub output: usize,
}

/// The rows that one layer's routes read and write, and their arithmetic.
pub struct Job<'a> {
    pub out: &'a mut [f32],
    pub x: &'a [f32],
    pub activation: Activation,
    pub summation: Summation,
}

/// A GPU backend is handed one for the experts that it misses. It displays as its name for people.
pub trait ExpertCompute: Display + Send {
    /// Its threads, which also read experts from the files.
    fn pool(&mut self) -> &mut Pool;

    /// Sets each route's row of `out` to its expert's unweighted output for its row of `x`. Other rows are not touched.
    /// The routes of one expert stand together, and `blob` gives its bytes. The calling thread calls `poll` between its
    /// tasks.
    fn compute<'a>(
        &mut self,
        job: &mut Job,
        routes: &[Route],
        layout: ExpertLayout,
        blob: &(dyn Fn(usize) -> &'a [u8] + Sync),
        poll: &mut dyn FnMut(),
    ) -> Result<()>;
}
