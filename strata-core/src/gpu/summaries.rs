//! The summaries of a pass's logits, which kernels write to host memory.

use super::args::{BEST_LOGITS, LogitSummary, RankedLogit, Shortlist};
use super::driver::Gpu;
use super::mapped::Mapped;
use super::pointer::Ptr;
use crate::Result;
use crate::backend::Summary;

pub struct Summaries {
    memory: Mapped,
    pub summaries: Ptr<LogitSummary>,
    pub shortlists: Ptr<Shortlist>,
}

impl Summaries {
    pub fn new(gpu: &Gpu, rows: usize) -> Result<Self> {
        let (memory, (summaries, shortlists)) = Mapped::new(gpu, |cursor| (cursor.take(rows), cursor.take(rows)))?;
        Ok(Self { memory, summaries, shortlists })
    }

    /// Makes summaries of the shortlists of a draft pass that has ended.
    pub fn merge_shortlists(&mut self, outputs: usize) {
        // SAFETY: no pass is running.
        let (summaries, shortlists) =
            unsafe { (self.memory.slice_mut(self.summaries, outputs), self.memory.slice(self.shortlists, outputs)) };
        for (summary, Shortlist { best, log_sum_exps }) in summaries.iter_mut().zip(shortlists) {
            let top = log_sum_exps.iter().copied().fold(f32::MIN, f32::max);
            let log_sum_exp = top + log_sum_exps.iter().map(|each| (each - top).exp()).sum::<f32>().ln();
            let rank = |a: &RankedLogit, b: &RankedLogit| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token));
            let mut classes = *best;
            summary.best.copy_from_slice(classes.select_nth_unstable_by(BEST_LOGITS, rank).0);
            summary.best.sort_unstable_by(rank);
            (summary.count, summary.log_sum_exp) = (BEST_LOGITS as i32, log_sum_exp);
        }
    }

    /// # Safety
    /// No pass runs while the summary lives.
    pub unsafe fn get(&self, output: usize) -> Summary<'_> {
        // SAFETY: the caller's promise.
        let summary = &unsafe { self.memory.slice(self.summaries.skip(output), 1) }[0];
        Summary {
            best: bytemuck::cast_slice(&summary.best[..summary.count as usize]),
            log_sum_exp: summary.log_sum_exp,
        }
    }
}
