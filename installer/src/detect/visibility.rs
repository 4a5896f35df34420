//! The variables that choose among cards, each read by the rules of the runtime that obeys it.

use super::{Card, Machine, Variables};
use crate::arch::Backend;
use crate::os::detect::HAS_ROCR;

/// Takes a variable's value and the cards so far, and gives the place among them of each that stays visible.
type Reader = fn(&str, &[Card]) -> Vec<usize>;

impl Machine {
    /// Renumbers the cards that stay visible, and gives the others an obstacle.
    pub(super) fn hide_cards(&mut self, variables: &Variables) {
        let for_hip = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
        let for_hip = for_hip.into_iter().find(|name| variables.get(name).is_some()).unwrap_or(for_hip[0]);
        // HIP counts among the cards that ROCr leaves.
        let filters: [(Backend, &str, Reader); 3] = [
            (Backend::Cuda, "CUDA_VISIBLE_DEVICES", by_cuda),
            (Backend::Hip, "ROCR_VISIBLE_DEVICES", by_rocr),
            (Backend::Hip, for_hip, by_hip),
        ];
        for (backend, name, read) in filters.into_iter().filter(|(_, name, _)| HAS_ROCR || !name.starts_with("ROCR")) {
            let Some(value) = variables.get(name) else { continue };
            let is_counted = |card: &&mut Card| card.backend == backend && card.ordinal.is_some();
            let mut cards = Vec::from_iter(self.cards.iter_mut().filter(is_counted));
            cards.sort_by_key(|card| card.ordinal);
            let visible = read(&value, &Vec::from_iter(cards.iter().map(|card| (*card).clone())));
            for (place, card) in cards.into_iter().enumerate() {
                card.ordinal = visible.iter().position(|&other| other == place);
                card.obstacle = card.ordinal.map_or(Some(format!("{name} hides it")), |_| card.obstacle.take());
                let slice = value.split(',').find_map(|word| mig_slice(word.trim(), card));
                card.vram_bytes = slice.unwrap_or(card.vram_bytes);
            }
            self.keep(backend, name, value, "as it was during setup, since `gpu` counts visible cards");
        }
    }
}

/// The place of the one card that `is_meant`.
fn only(cards: &[Card], is_meant: impl Fn(&Card) -> bool) -> Option<usize> {
    let mut places = (0..cards.len()).filter(|&place| is_meant(&cards[place]));
    places.next().filter(|_| places.next().is_none())
}

/// The VRAM of the part of `card` that `word` names. The older form, `MIG-GPU-UUID/1/0`, does not tell which.
fn mig_slice(word: &str, card: &Card) -> Option<u64> {
    let parent = word.strip_prefix("MIG-")?.split('/').next()?;
    let is_on_card = parent.starts_with("GPU-") && card.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(parent));
    let named = card.mig_slices.iter().filter(|(uuid, _)| is_on_card || uuid.starts_with(word));
    named.map(|&(_, bytes)| bytes).min()
}

/// Numbers, and UUIDs of cards or MIG devices or their unique beginnings, up to the first that names nothing.
fn by_cuda(value: &str, cards: &[Card]) -> Vec<usize> {
    let place = |word: &str| match word.get(..4) {
        Some("GPU-") => only(cards, |card| card.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(word))),
        Some("MIG-") => only(cards, |card| mig_slice(word, card).is_some()),
        _ => word.parse().ok().filter(|&place| place < cards.len()),
    };
    value.split(',').map(str::trim).map_while(place).collect()
}

/// The same without MIG and in any case. A repeat ends the list too.
fn by_rocr(value: &str, cards: &[Card]) -> Vec<usize> {
    let has_uuid = |card: &Card, start: &str| card.uuid.as_ref().is_some_and(|it| it.to_uppercase().starts_with(start));
    let place = |word: String| match word.starts_with('G') {
        true => only(cards, |card| word.len() > "GPU-".len() && has_uuid(card, &word)),
        false => word.parse().ok().filter(|&place| place < cards.len()),
    };
    let mut visible = Vec::new();
    for place in value.split(',').map(|word| word.trim().to_uppercase()).map_while(place) {
        if visible.contains(&place) {
            break;
        }
        visible.push(place);
    }
    visible
}

/// Numbers in their plainest form, and UUIDs that fit the first card that has them. A repeat is skipped.
fn by_hip(value: &str, cards: &[Card]) -> Vec<usize> {
    let place = |word: &str| match word.starts_with("GPU-") {
        true => cards.iter().position(|card| card.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(word))),
        false => (0..cards.len()).find(|place| place.to_string() == word),
    };
    let named = Vec::from_iter(value.split(',').map_while(place));
    named.iter().enumerate().filter(|&(at, place)| !named[..at].contains(place)).map(|(_, &place)| place).collect()
}
