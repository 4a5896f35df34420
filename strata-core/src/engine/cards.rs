//! Opens the GPUs that `gpu` names, and divides the model's layers among them.

use super::Device;
use crate::backend::{Capacity, Loader};
use crate::config::Settings;
use crate::cpu::Compute;
use crate::error::ensure;
use crate::gpu::{GpuLoader, SplitLoader};
use crate::{Log, Result};

pub fn open(settings: &Settings, layers: usize, capacity: Capacity, log: &Log) -> Result<Box<dyn Loader>> {
    let open = |settings: &Settings| GpuLoader::open(settings, capacity, log, Compute::new);
    if settings.gpu.len() == 1 {
        return Ok(Box::new(open(settings)?));
    }
    let devices = Device::found(settings);
    let mut settings = settings.clone();
    // All are of the first one's vendor. Without a first one, opening it says why.
    let vendor = devices.iter().find(|device| device.selected).map(|device| device.backend);
    settings.backend = vendor.map_or(settings.backend, Device::choice);
    let vram = |&index: &usize| {
        let device = devices.iter().find(|device| (Some(device.backend), device.index) == (vendor, index));
        device.map_or(1, |device| device.vram_bytes)
    };
    let cuts = settings.layer_split.clone();
    let cuts = cuts.unwrap_or_else(|| cuts_by_vram(&settings.gpu.iter().map(vram).collect::<Vec<_>>(), layers));
    let bounds = [&[0][..], &cuts, &[layers]].concat();

    let open_card = |(&index, bounds): (&usize, &[usize])| {
        let mut own = Settings { gpu: vec![index], ..settings.clone() };
        // A profile ranks the experts of one run of layers.
        let suffix = format!(".layers-{}-{}", bounds[0], bounds[1] - 1);
        own.expert_profile.iter_mut().for_each(|path| path.as_mut_os_string().push(&suffix));
        Ok((open(&own)?, bounds[0]..bounds[1]))
    };
    let cards = settings.gpu.iter().zip(bounds.windows(2)).map(open_card).collect::<Result<_>>()?;
    Ok(Box::new(SplitLoader::new(cards)))
}

/// Settings that no machine could meet are an error, and no reason to fall back to the CPU.
pub fn check(settings: &Settings, layers: usize) -> Result<()> {
    let cards = settings.gpu.len();
    ensure!(cards <= layers, Config, "gpu names {cards} cards, but the model has only {layers} layers");
    check_expert_gpus(settings)?;
    let Some(cuts) = settings.layer_split.as_ref().filter(|_| cards > 1) else { return Ok(()) };
    ensure!(
        cuts.len() + 1 == cards && cuts.is_sorted_by(|a, b| a < b) && cuts.last() < Some(&layers),
        Config,
        "layer_split is {cuts:?}, but needs the first layer of each card after the first: {} in all, rising and below {layers}",
        cards - 1
    );
    Ok(())
}

fn check_expert_gpus(Settings { gpu, expert_gpus, expert_cache, .. }: &Settings) -> Result<()> {
    for (position, index) in expert_gpus.iter().enumerate() {
        ensure!(gpu.len() == 1, Config, "expert_gpus cannot be combined with a layer split; name one card in gpu");
        // Two caches on one card are of use only to test this mode.
        let is_new = !gpu.contains(index) && !expert_gpus[..position].contains(index);
        ensure!(
            is_new || expert_cache.is_some(),
            Config,
            "expert_gpus names GPU {index} a second time, but one expert cache takes all its VRAM; name another card"
        );
    }
    Ok(())
}

/// The first layer of each card after the first. Each gets at least one, and the output counts as one more.
fn cuts_by_vram(vram: &[u64], layers: usize) -> Vec<usize> {
    let total = vram.iter().sum::<u64>() as f64;
    let mut previous = 0;
    let cut = |card: usize| {
        let share = vram[..card].iter().sum::<u64>() as f64 / total;
        previous = ((share * (layers + 1) as f64) as usize).clamp(previous + 1, layers - (vram.len() - card));
        previous
    };
    (1..vram.len()).map(cut).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_follow_the_vram_and_every_card_gets_one() {
        assert_eq!(cuts_by_vram(&[16, 16], 48), [24]);
        assert_eq!(cuts_by_vram(&[8, 24], 48), [12]);
        assert_eq!(cuts_by_vram(&[1, 1000, 1], 4), [1, 3]);
        assert_eq!(cuts_by_vram(&[1000, 1, 1], 3), [1, 2]);
    }
}
