//! Has the CPU compute its share of a layer, while the calling thread also keeps the GPU supplied.

use std::time::Instant;

use super::ExpertOffload;
use crate::Result;
use crate::experts::{ExpertCompute, Job, Route};

/// Some of a layer's routes, and the rows that they read and write.
pub struct CpuWork<'a> {
    pub layer: usize,
    pub job: Job<'a>,
    pub routes: &'a [Route],
    pub is_chunk: bool,
}

impl ExpertOffload {
    /// Calls `attend` at least once, and between this thread's tasks if RAM holds the whole layer. `attend` must not
    /// move an expert in RAM.
    pub(super) fn compute_on_cpu(
        &mut self,
        cpu: &mut dyn ExpertCompute,
        CpuWork { layer, mut job, routes, is_chunk }: CpuWork,
        mut attend: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if self.staging.is_some() {
            attend(self)?;
            return self.store.compute_misses(cpu, layer, &mut job, routes, is_chunk);
        }
        let start = Instant::now();
        let ram = &self.store.ram[layer];
        let layout = ram.layout;
        // SAFETY: RAM holds every expert, so nothing changes where they lie or their bytes.
        let blobs = unsafe { ram.detach() };
        let mut attended = Ok(());
        let mut poll = || attended = std::mem::replace(&mut attended, Ok(())).and_then(|()| attend(self));
        cpu.compute(&mut job, routes, layout, &blobs, &mut poll)?;
        poll();
        self.store.counters.routed_to_cpu += routes.len() as u64;
        self.store.counters.cpu_expert_seconds += start.elapsed().as_secs_f64();
        attended
    }
}
