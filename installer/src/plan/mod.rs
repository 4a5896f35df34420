//! Facts about the machine and the user's wishes go in; a plan with a reason for each choice comes out.
//! Nothing here reads or writes.

mod device;
mod memory;

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde_json::json;
use strata_core::{Architecture, Estimate, Offload, Survey};

pub use self::device::Device;
use self::memory::Fit;
use crate::arch::{self, Backend};
use crate::detect::{Card, Machine};
use crate::models::catalogue::{self, Summary};
use crate::progress::{Line, size};
use crate::run_config::{ENV, Entry};

/// What the user has asked for, on the command line or by editing the run config.
#[derive(Debug, Clone)]
pub struct Wishes {
    pub backend: Backend,
    pub archs: Vec<String>,
    /// With several, the last is the main one.
    pub gpus: Vec<usize>,
    /// Settings whose values are the user's.
    pub settings: BTreeMap<String, String>,
}

pub struct Plan<'a> {
    machine: &'a Machine,
    wishes: &'a Wishes,
    pub device: Device,
    pub model: Summary,
    /// The variables for `[env]` are among them.
    pub settings: Vec<Entry>,
    download_bytes: u64,
    choices: Vec<Line>,
    notes: Vec<String>,
}

/// The most that a token of a recommended model reads from RAM: some fifteen tokens a second on two memory channels.
const MOST_RAM_BYTES_A_TOKEN: f64 = 3e9;

/// The best model that has room on the disk and runs well here. Of its packs, one with all experts in RAM swaps cheaper.
pub fn recommend(machine: &Machine, device: &Device) -> Option<&'static Summary> {
    let runs_well = |entry: &catalogue::Entry, worst| {
        let Summary { survey, download_bytes, .. } = &entry.summary;
        let fit = Fit::new(survey, device.pooled().as_ref(), machine, &BTreeMap::new());
        // Every token reads all of a dense model, so that must be in VRAM.
        let worst = if survey.expert_bytes == 0 { Offload::InVram } else { worst };
        (fit.is_within(worst) || device.card.is_none() && fit.estimate.offload <= Offload::InRam)
            && fit.ram_bytes_a_token(survey, entry.expert_share) <= MOST_RAM_BYTES_A_TOKEN
            && machine.host.disk.as_ref().is_none_or(|(free, _)| free > download_bytes)
    };
    let best = catalogue::ENTRIES.chunk_by(|a, b| a.family == b.family).find_map(|packs| {
        let within = |worst| packs.iter().find(|pack| runs_well(pack, worst));
        within(Offload::InRam).or_else(|| within(Offload::Divided))
    });
    best.map(|entry| &entry.summary)
}

/// Where a model would run on this machine, in a word.
pub fn place_of(model: &Survey, machine: &Machine, device: &Device) -> &'static str {
    let Estimate { offload, kv_capacity_bytes, .. } =
        Fit::new(model, device.pooled().as_ref(), machine, &BTreeMap::new()).estimate;
    match offload {
        _ if kv_capacity_bytes.is_none() => "no",
        Offload::InVram => "vram",
        Offload::OnDisk => "disk",
        _ if device.card.is_some() => "vram+ram",
        _ => "ram",
    }
}

/// How the kernels will be got, as the probes found.
#[derive(Default)]
pub struct Tooling {
    pub lines: Vec<Line>,
    pub notes: Vec<String>,
    pub download_bytes: u64,
}

impl<'a> Plan<'a> {
    /// `why` is the reason for that model.
    pub fn new(
        machine: &'a Machine,
        wishes: &'a Wishes,
        device: Device,
        model: Summary,
        why: &str,
        tools: Tooling,
    ) -> Self {
        let obstacles = machine.cards.iter().filter_map(|card| {
            Some(format!("{} ({}) cannot be used: {}.", card.label(), card.name, card.obstacle.as_ref()?))
        });
        let notes = obstacles.chain(machine.notes.clone()).chain(tools.notes).collect();
        let download_bytes = model.download_bytes + tools.download_bytes;
        let mut plan =
            Self { machine, wishes, device, model, settings: Vec::new(), download_bytes, choices: Vec::new(), notes };
        plan.add_device();
        plan.choices.extend(tools.lines);
        plan.add_build_options();
        plan.choices.push(Line::new("Model", &plan.model.name, why));
        plan.add_memory();
        if let Some(card) = plan.device.card.clone() {
            plan.add_card_settings(&card);
        }
        plan
    }

    fn add_device(&mut self) {
        let Device { backend, ref card, ref partners, ref archs, reason } = self.device;
        // Kernels for a card that is not here are used once it is.
        let backend = if card.is_none() && !archs.is_empty() { Backend::Auto } else { backend };
        self.settings.push(Entry::new("backend", backend.to_string(), reason));
        let Some(card) = card else {
            let text = if archs.is_empty() { "the CPU".into() } else { archs.join(", ") };
            return self.choices.push(Line::new("Device", text, reason));
        };
        self.settings.push(Entry::new("gpu", card.ordinal.unwrap_or_default() as i64, &card.name));
        let (standing, why) = arch::evidence(card.backend, &card.arch, &card.name);
        let line = |card: &Card, reason| Line::new("Device", format!("{}, {}", card.label(), card.name), reason);
        self.choices.push(line(card, reason));
        self.choices.extend(partners.iter().map(|partner| line(partner, "it takes earlier layers")));
        self.choices.push(Line::new("Evidence", standing, why));
        if card.backend == Backend::Hip {
            self.notes.push("The AMD kernels are compiled and simulated, not yet run on AMD hardware.".into());
        }
    }

    fn add_build_options(&mut self) {
        if self.device.archs.is_empty() {
            return;
        }
        let names: Vec<_> =
            self.device.build_options().into_iter().filter_map(|(name, on)| on.then_some(name)).collect();
        let reason = match (names.contains(&"WMMA"), self.device.backend) {
            (true, _) => "integer matmuls on matrix cores give the fastest prefill",
            (false, Backend::Hip) => "integer matmuls give the fastest prefill; RDNA 2 has no WMMA",
            (false, _) => "integer matmuls give the fastest prefill; WMMA is AMD's",
        };
        self.choices.push(Line::new("Build", names.join(", "), reason));
    }

    /// Adds a line and the setting behind it, unless the user's own value stands.
    fn choose(&mut self, topic: &str, text: impl Into<String>, entry: Entry) {
        self.choices.push(match self.wishes.settings.get(&entry.key) {
            Some(value) => Line::new(topic, format!("{} = {value}", entry.key), "your setting"),
            None => Line::new(topic, text, &entry.reason),
        });
        self.settings.push(entry);
    }

    fn add_memory(&mut self) {
        let machine = self.machine;
        let survey = self.model.survey.clone();
        let card = self.device.pooled();
        let fit = Fit::new(&survey, card.as_ref(), machine, &self.wishes.settings);
        let Estimate { context, kv_bytes, kv_capacity_bytes, expert_vram_bytes, offload, .. } = fit.estimate;
        if kv_capacity_bytes.is_some_and(|capacity| kv_bytes > capacity) {
            self.notes.push(format!("A context of {context} may not fit here; `--set max_context=N` lowers it."));
        } else if card.is_some() && expert_vram_bytes.is_none() {
            let needed = size(survey.dense_bytes);
            self.notes.push(format!("The card may be too small for the {needed} of weights that every token needs."));
        }
        if let (Some(own), Some(spare)) = (&card, self.device.spare_card(machine))
            && offload != Offload::InVram
        {
            let [first, last] = [spare, own].map(|card| card.ordinal.unwrap_or_default());
            let shares = format!("`--gpu {first},{last}` shares the layers with {}", spare.label());
            self.notes.push(format!("Not all experts fit on one card. {shares}."));
        }
        if offload == Offload::OnDisk && machine.host.is_wsl {
            self.notes.push("WSL gets half of the RAM by default; `memory=` in .wslconfig gives it more.".into());
        }
        let better = recommend(machine, &self.device).filter(|_| self.model.name == catalogue::SMALL_DEFAULT);
        if let Some(Summary { name, download_bytes, .. }) = better.filter(|better| better.name != self.model.name) {
            let download = size(*download_bytes);
            self.notes.push(format!("This machine can run a better model: `--model {name}` downloads {download}."));
        }

        let entry = Entry::new("max_context", context as i64, fit.context_reason(&survey));
        self.choose("Context", format!("{context} tokens"), entry);
        let (format, entry) = match &fit.int8_reason {
            Some(reason) => ("int8", Entry::new("kv", "int8", reason)),
            None if card.is_some() => ("fp16", Entry::new("kv", "fp16", "int8 would be lossy")),
            None => ("unquantised", Entry::new("kv", "auto", "int8 would be lossy")),
        };
        self.choose("KV cache", format, entry);
        let (mode, reason) = fit.describe(&survey, machine);
        self.choices.push(Line::new("Memory", mode, reason));
        let (drafts, reason) = match survey.draft_head {
            true => ("the draft head, and repeats", "drafts share a pass and cannot change the text"),
            false => ("repeats of earlier text", "the model has no draft head"),
        };
        self.choices.push(Line::new("Drafting", drafts, reason));
        if survey.takes_images {
            self.choices.push(Line::new("Images", "the vision encoder", "it takes memory only while it reads one"));
        }
    }

    fn add_card_settings(&mut self, card: &Card) {
        let machine = self.machine;
        if let Some(mebibytes) = memory::display_reserve(card, machine).map(|bytes| bytes >> 20) {
            let reason =
                if machine.host.is_wddm { "Windows draws on this card too" } else { "this card drives a display" };
            let entry = Entry::new("vram_reserve_mib", mebibytes as i64, reason);
            self.choose("Spare", format!("{mebibytes} MiB of VRAM"), entry);
        }
        let mut variables: Vec<[&str; 3]> = Architecture(&card.arch).environment().to_vec();
        let peers = machine.cards.iter().filter(|other| other.backend == card.backend).count();
        if card.backend == Backend::Cuda && peers > 1 {
            variables.push(["CUDA_DEVICE_ORDER", "PCI_BUS_ID", "counts cards as nvidia-smi does"]);
        }
        let kept = machine.kept.iter().filter(|kept| kept.backend == card.backend);
        variables.extend(kept.map(|kept| [&*kept.name, &kept.value, kept.reason]));
        for [name, value, reason] in variables {
            self.choices.push(Line::new("Env", format!("{name}={value}"), reason));
            self.settings.push(Entry::new(&format!("{ENV}{name}"), value, reason));
        }
    }

    pub fn json(&self) -> serde_json::Value {
        let own = Vec::from_iter(self.device.card.iter().chain(&self.device.partners).map(Card::label));
        let gpus = self.machine.cards.iter().map(|card| {
            json!({
                "index": card.index, "backend": card.backend, "name": card.name, "arch": card.arch,
                "vram_bytes": card.vram_bytes, "selected": own.contains(&card.label()),
            })
        });
        let mut plan = json!({
            "backend": self.device.backend, "archs": self.device.archs, "gpus": Vec::from_iter(gpus),
            "build": serde_json::Value::from_iter(self.device.build_options()), "env": {}, "notes": self.notes,
            "model": self.model.name, "download_bytes": self.download_bytes, "settings": {},
            "facts": self.machine.lines(), "choices": self.choices,
        });
        for Entry { key, value, .. } in &self.settings {
            let (table, key) = key.strip_prefix(ENV).map_or(("settings", &**key), |name| ("env", name));
            plan[table][key] = value.as_integer().map_or_else(|| json!(value.as_str()), Into::into);
        }
        plan
    }
}

impl Display for Plan<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (title, lines) in [("This machine", &self.machine.lines()), ("Plan", &self.choices)] {
            writeln!(out, "{title}")?;
            lines.iter().try_for_each(|line| writeln!(out, "{line}"))?;
        }
        let download = if self.download_bytes == 0 { "nothing".into() } else { size(self.download_bytes) };
        writeln!(out, "  {:<10}{download}", "Download")?;
        self.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))
    }
}
