//! How many of each layer's experts RAM holds. `docs/tuning.md` describes the modes.

use std::fmt;

use super::ExpertStore;
use crate::Result;
use crate::backend::ExpertRows;
use crate::config::Settings;

/// RAM left to the system when experts must be rationed, and the least that must stay free if they are not.
const RESERVE: u64 = 4 << 30;
const MARGIN: u64 = 1 << 30;
/// With room for less than this share, the file cache does as well as we would, and can give the memory back.
const LEAST_SHARE: f64 = 0.1;

/// One layer's experts.
#[derive(Clone, Copy)]
pub struct Demand {
    pub experts: usize,
    /// Those that VRAM does not hold at all times.
    pub lacking: usize,
    pub expert_bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    All,
    /// At least those that VRAM lacks.
    Resident,
    /// Fewer than that.
    Budget,
    /// None: the files are mapped.
    Mapped,
}

pub struct Ration {
    pub mode: Mode,
    /// For each layer.
    counts: Vec<usize>,
    pub bytes: u64,
    all_bytes: u64,
}

impl Ration {
    /// `available` is the RAM that everything else leaves.
    pub fn new(settings: &Settings, layers: &[Demand], available: u64) -> Self {
        let sum = |count: &dyn Fn(&Demand) -> usize| -> u64 {
            layers.iter().map(|layer| (count(layer) * layer.expert_bytes) as u64).sum()
        };
        let (all, lacking) = (sum(&|layer| layer.experts), sum(&|layer| layer.lacking));
        let room = match settings.resident_budget_gib {
            _ if settings.mmap_experts => 0,
            Some(gibibytes) => (f64::from(gibibytes) * f64::from(1 << 30)) as u64,
            None if all <= available - MARGIN.min(available / 8) => all,
            None => Some(available - RESERVE.min(available / 4))
                .filter(|&room| room as f64 >= LEAST_SHARE * lacking as f64)
                .unwrap_or(0),
        };
        let room = room.min(if settings.resident_experts { lacking } else { all });
        let mode = match room {
            _ if room == all => Mode::All,
            0 => Mode::Mapped,
            _ if room >= lacking => Mode::Resident,
            _ => Mode::Budget,
        };
        let part =
            |count: usize, share: u64, whole: u64| (count as u128 * u128::from(share) / u128::from(whole)) as usize;
        let count = |layer: &Demand| match mode {
            Mode::All => layer.experts,
            Mode::Resident => layer.lacking + part(layer.experts - layer.lacking, room - lacking, all - lacking),
            Mode::Budget => part(layer.lacking, room, lacking),
            Mode::Mapped => 0,
        };
        Self { mode, counts: layers.iter().map(count).collect(), bytes: sum(&count), all_bytes: all }
    }

    /// A layer's store, for as many of the `wanted` experts as it has room for.
    pub fn store(
        &self,
        layer: usize,
        sources: Vec<ExpertRows>,
        wanted: impl Iterator<Item = usize>,
    ) -> Result<ExpertStore> {
        match self.mode {
            Mode::Mapped => ExpertStore::mapped(sources),
            _ => ExpertStore::new(sources, &wanted.take(self.counts[layer]).collect::<Vec<_>>()),
        }
    }
}

impl fmt::Display for Ration {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [held, all] = [self.bytes, self.all_bytes].map(|bytes| bytes.div_ceil(1 << 20));
        write!(formatter, "RAM holds {held} of the experts' {all} MiB")?;
        formatter.write_str(match self.mode {
            Mode::All => "",
            Mode::Resident => ": all that VRAM lacks",
            Mode::Budget => ": the most used; others are read from the model's files when needed",
            Mode::Mapped => ": the model's files are mapped, and the system caches them",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mode_follows_the_available_memory_unless_a_setting_names_one() {
        let layers = [200, 300].map(|lacking| Demand { experts: 320, lacking, expert_bytes: 1 << 26 });
        let ration = |settings: &Settings, gibibytes: u64| {
            let Ration { mode, counts, bytes, .. } = Ration::new(settings, &layers, gibibytes << 30);
            assert_eq!(bytes, counts.iter().sum::<usize>() as u64 * (1 << 26));
            (mode, counts)
        };
        let auto = Settings::default();
        assert_eq!(ration(&auto, 41), (Mode::All, vec![320, 320]));
        assert_eq!(ration(&auto, 40), (Mode::Resident, vec![265, 310]));
        assert_eq!(ration(&auto, 20), (Mode::Budget, vec![102, 153]));
        assert_eq!(ration(&auto, 4), (Mode::Mapped, vec![0, 0]));
        assert_eq!(ration(&Settings { resident_experts: true, ..auto.clone() }, 64), (Mode::Resident, vec![200, 300]));
        assert_eq!(ration(&Settings { mmap_experts: true, ..auto.clone() }, 64).0, Mode::Mapped);
        for (budget, mode) in [(0.0, Mode::Mapped), (1.0, Mode::Budget), (50.0, Mode::All)] {
            assert_eq!(ration(&Settings { resident_budget_gib: Some(budget), ..auto.clone() }, 8).0, mode);
        }
        assert_eq!(Ration::new(&auto, &[], 0).mode, Mode::All);
    }
}
