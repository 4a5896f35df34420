//! Who computes the missed experts of a prefill chunk, so that PCIe and the CPU are both busy throughout.

use super::pcie::PcieShare;

/// What each row after the first adds to the CPU's time for an expert.
const COST_OF_A_ROW: f32 = 0.25;
/// By these factors a layer corrects the CPU's cost, and the number of experts that are sent ahead.
const CPU_STEP: f32 = 1.04;
const AHEAD_STEP: f32 = 1.12;

/// What earlier layers have shown.
pub struct PrefillBalance {
    /// The CPU's time for an expert, against what decode windows suggest.
    cpu_cost: f32,
    /// The share of the ring that is filled before a layer is routed.
    ahead: f32,
}

impl Default for PrefillBalance {
    fn default() -> Self {
        Self { cpu_cost: 1.0, ahead: 0.5 }
    }
}

impl PrefillBalance {
    /// The CPU has ended its share, before the GPU or after it.
    pub fn measure_cpu(&mut self, was_late: bool) {
        self.cpu_cost = (self.cpu_cost * if was_late { CPU_STEP } else { CPU_STEP.recip() }).clamp(0.25, 4.0);
    }

    /// A layer has been routed, before what was sent ahead had come or after it.
    pub fn measure_ahead(&mut self, pcie_was_idle: bool) {
        self.ahead = (self.ahead * if pcie_was_idle { AHEAD_STEP } else { AHEAD_STEP.recip() }).clamp(0.05, 1.0);
    }

    /// How many experts to send ahead, into a ring with room for `room`.
    pub fn ahead(&self, room: usize) -> usize {
        (self.ahead * room as f32).ceil() as usize
    }

    /// Shares the misses of a layer in which `rows[e]` rows use expert `e`. The CPU takes those with the fewest.
    pub fn share(&self, mut misses: Vec<usize>, rows: &[u32], pcie: &PcieShare, cpu: CpuShare) -> SharedMisses {
        misses.sort_by_key(|&expert| rows[expert]);
        let share = pcie.share();
        let mut cpu_time = 0.0;
        let mut routes = 0;
        let takes = |&(taken, &expert): &(usize, &usize)| {
            cpu_time += share * self.cpu_cost * (1.0 + COST_OF_A_ROW * (rows[expert] - 1) as f32);
            routes += rows[expert] as usize;
            let is_due = match cpu.fixed {
                Some(fixed) => taken < (fixed * misses.len() as f32) as usize,
                None => cpu_time <= (1.0 - share) * (misses.len() - taken) as f32,
            };
            is_due && routes <= cpu.most_routes
        };
        let on_cpu = misses.iter().enumerate().take_while(takes).count();
        let mut over_pcie = misses.split_off(on_cpu);
        over_pcie.sort_unstable();
        SharedMisses { on_cpu: misses, over_pcie }
    }
}

/// How much the CPU may take.
#[derive(Clone, Copy)]
pub struct CpuShare {
    /// Of the missed experts. Without it, both sides are to end together.
    pub fixed: Option<f32>,
    pub most_routes: usize,
}

/// The misses of one layer that were not sent ahead.
pub struct SharedMisses {
    pub on_cpu: Vec<usize>,
    pub over_pcie: Vec<usize>,
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: [u32; 8] = [9, 1, 40, 1, 5, 1, 2, 17];
    const FREE: CpuShare = CpuShare { fixed: None, most_routes: usize::MAX };

    /// With a CPU that takes as long for an expert's first row as PCIe takes for the expert.
    fn on_cpu(balance: &PrefillBalance, cpu: CpuShare) -> Vec<usize> {
        let shared = balance.share(Vec::from_iter(0..ROWS.len()), &ROWS, &PcieShare::new(5e9, 1, 1 << 20), cpu);
        assert!(shared.over_pcie.iter().copied().eq((0..ROWS.len()).filter(|expert| !shared.on_cpu.contains(expert))));
        shared.on_cpu
    }

    #[test]
    fn the_cpu_takes_the_experts_with_the_fewest_rows() {
        let balance = PrefillBalance::default();
        assert_eq!(on_cpu(&balance, FREE), [1, 3, 5, 6]);
        assert_eq!(on_cpu(&balance, CpuShare { most_routes: 2, ..FREE }), [1, 3]);
        assert_eq!(on_cpu(&balance, CpuShare { fixed: Some(0.75), ..FREE }), [1, 3, 5, 6, 4, 0]);
    }

    #[test]
    fn a_late_cpu_gets_less_and_an_early_one_more() {
        for (was_late, experts) in [(true, 1), (false, 6)] {
            let mut balance = PrefillBalance::default();
            (0..100).for_each(|_| balance.measure_cpu(was_late));
            assert_eq!(on_cpu(&balance, FREE).len(), experts);
        }
    }
}
