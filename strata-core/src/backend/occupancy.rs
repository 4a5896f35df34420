//! What a backend's memory holds, for people to look at.

/// Where the VRAM, or the RAM, of a model went, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The weights that every token uses.
    pub dense_weights: u64,
    /// Routed experts.
    pub experts: u64,
    /// The KV cache and the recurrent state, when they are full.
    pub kv_cache: u64,
    /// Activations, staging buffers and the GPU's runtime, at their most.
    pub workspace: u64,
}

impl MemoryUse {
    /// What the parts leave of `total` is the workspace.
    pub(crate) fn of(total: u64, dense_weights: u64, experts: u64, kv_cache: u64) -> Self {
        Self { dense_weights, experts, kv_cache, workspace: total.saturating_sub(dense_weights + experts + kv_cache) }
    }

    fn add(&mut self, other: Self) {
        self.dense_weights += other.dense_weights;
        self.experts += other.experts;
        self.kv_cache += other.kv_cache;
        self.workspace += other.workspace;
    }
}

/// The fastest memory that holds an expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// That of any card.
    Vram,
    /// The host's.
    Ram,
    /// Only the model's files.
    Files,
}

/// One routed expert.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct ExpertUse {
    /// The rows that went to it. A GPU that holds every expert does not count them.
    pub rows: f32,
    /// Where it is now.
    pub tier: Tier,
}

#[derive(Debug, Clone, Default)]
pub struct Occupancy {
    pub vram: MemoryUse,
    pub ram: MemoryUse,
    /// For each layer that has experts.
    pub experts: Vec<Vec<ExpertUse>>,
}

impl Occupancy {
    /// With that of the card which has the next layers.
    pub fn join(mut self, next: Self) -> Self {
        self.vram.add(next.vram);
        self.ram.add(next.ram);
        self.experts.extend(next.experts);
        self
    }
}
