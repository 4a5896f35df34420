//! The settings that look inside a pass: `dbg_nan` and `prefill_timing`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Recorder;
use crate::Result;
use crate::gpu::driver::Event;

impl Recorder<'_> {
    /// Comes between two operations.
    pub(super) fn diagnose(&mut self, next: &'static str) -> Result<()> {
        if self.context.settings.prefill_timing && self.is_chunk() {
            let start = Event::timed(&self.context.gpu)?;
            self.stream.record(&start)?;
            self.starts.push((next, start));
        }
        self.inspect(next)
    }

    /// Reports the first operation of a pass whose output is not finite.
    fn inspect(&mut self, next: &'static str) -> Result<()> {
        let Some((operation, written)) = self.suspects.take() else { return Ok(()) };
        for buffer in written {
            let mut values = vec![0f32; self.rows * buffer.width];
            self.stream.download(bytemuck::cast_slice_mut(&mut values), self.values(buffer).address())?;
            let count = values.iter().filter(|value| !value.is_finite()).count();
            let layers = self.recorded.layers.len();
            if count > 0 {
                self.context.log.warn(format_args!(
                    "dbg_nan: {count} values are not finite after {operation}, {layers} expert layers into the pass"
                ));
                return Ok(());
            }
        }
        self.suspects = Some((next, Vec::new()));
        Ok(())
    }

    pub(super) fn report_times(&self) -> Result<()> {
        let Some((_, end)) = self.starts.last() else { return Ok(()) };
        end.synchronize()?;
        let mut times = BTreeMap::<_, Duration>::new();
        for pair in self.starts.windows(2) {
            *times.entry(pair[0].0).or_default() += pair[1].1.since(&pair[0].1)?;
        }
        let times: Vec<_> = times.iter().map(|(operation, time)| format!("{operation} {time:.1?}")).collect();
        self.context.log.info(format_args!("prefill_timing: {} rows: {}", self.rows, times.join(", ")));
        Ok(())
    }
}
