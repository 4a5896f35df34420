//! How missed experts are shared between PCIe and the CPU, so that both finish a layer together.

use std::time::{Duration, Instant};

/// What a thread is taken to read, and what RAM is taken to give them all, until the CPU has been measured.
const THREAD_BYTES_PER_SECOND: f32 = 5e9;
const RAM_BYTES_PER_SECOND: f32 = 50e9;
/// An estimate rests on about this many of the latest experts: a few windows' worth.
const MEMORY: f32 = 1000.0;
/// A measurement counts as at most this many times the estimate, because a thread that lost its core says nothing
/// about the next layer.
const OUTLIER: f32 = 3.0;
/// A side that is given no work is taken to be this much faster next time, or it could never show that it has become
/// so.
const OPTIMISM: f32 = 0.9995;
/// The time of the kernel launches around a layer's fetches, during which PCIe is free for the other micro-batch.
const HANDOVER: Duration = Duration::from_micros(10);

/// A running mean of the time that one side takes for an expert, or for a layer.
struct Pace {
    seconds: f32,
    /// The experts behind that figure.
    weight: f32,
}

impl Pace {
    fn guess(seconds: f32) -> Self {
        Self { seconds: seconds.clamp(1e-9, 1.0), weight: 10.0 }
    }

    fn measure(&mut self, experts: usize, time: Duration) {
        if experts > 0 {
            let experts = experts as f32;
            let seconds = (time.as_secs_f32() / experts).clamp(1e-9, self.seconds * OUTLIER);
            self.weight = self.weight.min(MEMORY) + experts;
            self.seconds += (seconds - self.seconds) * experts / self.weight;
        }
    }
}

/// What the GPU took for a layer's experts.
#[derive(Debug, Clone, Copy)]
pub struct GpuTimes {
    pub fetches: usize,
    /// For the fetches, and meanwhile the hidden layers of the experts in VRAM.
    pub first_part: Duration,
    /// For all that is left then.
    pub second_part: Duration,
}

/// The controller behind `pcie_frac = auto`.
pub struct PcieShare {
    /// For an expert.
    pcie: Pace,
    cpu: Pace,
    /// For a layer: the first part if it has no fetches, and the second.
    first_part: Pace,
    second_part: Pace,
    /// When each side is expected to have done what it has been given.
    free_at: Instant,
    cpu_free_at: Instant,
    /// The fraction of a fetch that earlier layers owe PCIe under a fixed share.
    owed: f32,
    /// Of this pass.
    misses: usize,
}

impl PcieShare {
    pub fn new(pcie_bytes_per_second: f32, threads: usize, expert_bytes: usize) -> Self {
        let cpu_bytes_per_second = (threads as f32 * THREAD_BYTES_PER_SECOND).min(RAM_BYTES_PER_SECOND);
        let pace = |bytes_per_second| Pace::guess(expert_bytes as f32 / bytes_per_second);
        Self {
            pcie: pace(pcie_bytes_per_second),
            cpu: pace(cpu_bytes_per_second),
            first_part: Pace::guess(HANDOVER.as_secs_f32()),
            second_part: Pace::guess(HANDOVER.as_secs_f32()),
            free_at: Instant::now(),
            cpu_free_at: Instant::now(),
            owed: 0.0,
            misses: 0,
        }
    }

    /// The fraction of very many misses that PCIe should take.
    pub fn share(&self) -> f32 {
        self.cpu.seconds / (self.cpu.seconds + self.pcie.seconds)
    }

    pub fn begin_pass(&mut self) {
        self.misses = 0;
    }

    /// The time that this pass's misses would take if neither side were ever idle.
    pub fn least_time(&self) -> Duration {
        Duration::from_secs_f32(self.misses as f32 * self.share() * self.pcie.seconds)
    }

    /// How many of a layer's misses PCIe should take: a fixed share, or so many that the layer ends soonest.
    pub fn fetches(&mut self, misses: usize, fixed_share: Option<f32>, now: Instant) -> usize {
        self.misses += misses;
        if let Some(share) = fixed_share {
            let wanted = self.owed + share * misses as f32;
            self.owed = wanted.fract();
            return misses.min(wanted as usize);
        }
        let busy_for = |experts: usize, pace: &Pace, free_at: Instant| match experts {
            0 => 0.0,
            _ => free_at.saturating_duration_since(now).as_secs_f32() + experts as f32 * pace.seconds,
        };
        let end = |fetches: usize| {
            let gpu =
                busy_for(fetches, &self.pcie, self.free_at).max(self.first_part.seconds) + self.second_part.seconds;
            gpu.max(busy_for(misses - fetches, &self.cpu, self.cpu_free_at))
        };
        let fetches = (0..=misses).min_by(|&a, &b| end(a).total_cmp(&end(b))).unwrap_or(0);
        for (pace, experts) in [(&mut self.pcie, fetches), (&mut self.cpu, misses - fetches)] {
            if experts == 0 && misses > 0 {
                pace.seconds = (pace.seconds * OPTIMISM).max(1e-9);
            }
        }
        fetches
    }

    /// Notes that PCIe has been given some fetches, and tells how long they should wait for the earlier ones.
    pub fn enqueue(&mut self, fetches: usize, now: Instant) -> Duration {
        if fetches == 0 {
            return Duration::ZERO;
        }
        let delay = self.free_at.saturating_duration_since(now);
        self.free_at =
            now + (delay + Duration::from_secs_f32(fetches as f32 * self.pcie.seconds)).saturating_sub(HANDOVER);
        delay
    }

    /// Notes that the CPU has been given some experts.
    pub fn enqueue_on_cpu(&mut self, experts: usize, now: Instant) {
        self.cpu_free_at = self.cpu_free_at.max(now) + Duration::from_secs_f32(experts as f32 * self.cpu.seconds);
    }

    /// Notes that the GPU has got past all that it was given.
    pub fn drain(&mut self, now: Instant) {
        self.free_at = now;
    }

    pub fn measure_gpu(&mut self, times: GpuTimes) {
        match times.fetches {
            0 => self.first_part.measure(1, times.first_part),
            fetches => self.pcie.measure(fetches, times.first_part),
        }
        self.second_part.measure(1, times.second_part);
    }

    /// The CPU has just ended some experts, and `waiting` more are queued.
    pub fn measure_cpu(&mut self, experts: usize, time: Duration, waiting: usize, now: Instant) {
        self.cpu.measure(experts, time);
        self.cpu_free_at = now;
        self.enqueue_on_cpu(waiting, now);
    }
}
