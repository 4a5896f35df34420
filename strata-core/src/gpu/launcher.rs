//! The kernels by name, each tied to the struct that it takes.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::args::*;
use super::driver::{Function, Gpu, Kernels, Launch, Stream};
use super::pointer::Ptr;
use crate::Result;
use crate::config::Settings;
use crate::quant::Format;

/// A kernel that takes `Args`.
pub struct Kernel<Args> {
    function: Function,
    starts_early: bool,
    takes: PhantomData<fn(Args)>,
}

/// A kernel for weights of any format, and its faster builds for floats and for single quantised formats.
pub struct Family<Args> {
    general: Kernel<Args>,
    floats: Option<Kernel<Args>>,
    quantised: Vec<(Format, Kernel<Args>)>,
    /// The most threads in a block of those.
    quantised_threads: usize,
}

impl<Args: Pod> Family<Args> {
    fn load(modules: &Kernels, name: &str, quantised_threads: usize, early: bool) -> Result<Self> {
        let find = |suffix: &str| Ok(modules.find(&format!("{name}_{suffix}"))?.map(|found| Kernel::new(found, early)));
        let mut quantised = Vec::new();
        for &format in Format::ALL.iter().filter(|format| format.is_quantised()) {
            quantised.extend(find(&format!("{format:?}"))?.map(|kernel| (format, kernel)));
        }
        let general = Kernel::new(modules.function(name)?, early);
        Ok(Self { general, floats: find("floats")?, quantised, quantised_threads })
    }

    pub fn general(&self) -> &Kernel<Args> {
        &self.general
    }

    /// The kernel for a launch with these matrices, and the most threads in its blocks.
    /// A family's builds for one format take floats beside it exactly if it has a build for floats.
    pub fn choose(&self, matrices: impl Iterator<Item = Weights>) -> (&Kernel<Args>, usize) {
        let mut formats =
            matrices.map(|weights| weights.format()).filter(|format| format.is_quantised() || self.floats.is_none());
        let Some(first) = formats.next() else {
            return (self.floats.as_ref().unwrap_or(&self.general), MATMUL_THREADS);
        };
        let own = self
            .quantised
            .iter()
            .find(|(format, _)| *format == first)
            .filter(|_| formats.all(|format| format == first));
        own.map_or((&self.general, MATMUL_THREADS), |(_, kernel)| (kernel, self.quantised_threads))
    }
}

macro_rules! kernels {
    (
        by_format { $($family:ident($family_args:ty, $threads:expr),)+ }
        on_some_gpus { $($optional:ident($optional_args:ty),)+ }
        awaiting { $($early:ident($early_args:ty),)+ }
        plain { $($name:ident($args:ty),)+ }
    ) => {
        /// Every kernel, looked up at the start because a driver may block while it loads one.
        pub struct Catalogue {
            $(pub $family: Family<$family_args>,)+
            $(pub $optional: Option<Kernel<$optional_args>>,)+
            $(pub $early: Kernel<$early_args>,)+
            $(pub $name: Kernel<$args>,)+
            pub modules: Kernels,
        }

        impl Catalogue {
            pub fn load(gpu: &Gpu, settings: &Settings) -> Result<Self> {
                let modules = Kernels::load(gpu, settings)?;
                let early = settings.early_start && modules.can_start_early();
                Ok(Self {
                    $($family: Family::load(&modules, stringify!($family), $threads, early)?,)+
                    $($optional: modules.find(stringify!($optional))?.map(|found| Kernel::new(found, early)),)+
                    $($early: Kernel::new(modules.function(stringify!($early))?, early),)+
                    $($name: Kernel::new(modules.function(stringify!($name))?, false),)+
                    modules,
                })
            }
        }
    };
}

// All but the last kind call `await_earlier`, so they may start before the kernel ahead has ended.
kernels! {
    by_format {
        project(ProjectArgs, PROJECT_THREADS),
        mix_down(MixArgs, MATMUL_THREADS),
        mix_up(MixArgs, MATMUL_THREADS),
        ffn_hidden(FfnArgs, EXPERT_THREADS),
        ffn_output(FfnArgs, EXPERT_THREADS),
    }
    on_some_gpus {
        mix_down_tiles(MixArgs),
        mix_up_tiles(MixArgs),
        mix_down_wide(MixArgs),
        mix_add_shares(MixArgs),
        mix_up_wide(MixArgs),
        project_wide(ProjectArgs),
    }
    awaiting {
        repeat(RepeatArgs),
        gather(GatherArgs),
        concatenate(ConcatenateArgs),
        quantise(QuantiseArgs),
        adjust(AdjustArgs),
        add_and_norm(NormArgs),
        delta_net(DeltaArgs),
        store_kv(StoreKvArgs),
        store_wide_kv(StoreKvArgs),
        score_blocks(AttentionArgs),
        choose_blocks(AttentionArgs),
        page_in(AttentionArgs),
        attend_fp16(AttentionArgs),
        attend_int8(AttentionArgs),
        attend_int4(AttentionArgs),
        attend_wide_fp16(AttentionArgs),
        attend_wide_int8(AttentionArgs),
        attend_wide_int4(AttentionArgs),
        merge_splits(AttentionArgs),
        finish_heads(AttentionArgs),
        ngram_gate(NgramArgs),
        ngram_convolve(NgramArgs),
        ngram_remember(NgramArgs),
        choose_experts(RouteArgs),
        route(RouteArgs),
        combine(MoeArgs),
        rank_logits(SummaryArgs),
        summarise_logits(SummaryArgs),
        shortlist(ShortlistArgs),
    }
    plain {
        delta_prepare(DeltaArgs),
        delta_scan(DeltaArgs),
        delta_gate(DeltaArgs),
        score_tiles(AttentionArgs),
        expand_queries(FlashArgs),
        expand_kv(FlashArgs),
        mark_chosen(FlashArgs),
        flash_64(FlashArgs),
        flash_80(FlashArgs),
        flash_128(FlashArgs),
        flash_256(FlashArgs),
        flash_wide(FlashArgs),
        quantise_vectors(QuantiseArgs),
        half_rests(QuantiseArgs),
        activate(ActivateArgs),
        add_expert_biases(GemmArgs),
        blend_streams(BlendArgs),
        route_rows(ChunkRouteArgs),
        group_rows(ChunkRouteArgs),
        place_rows(ChunkRouteArgs),
        send_rows(SendRowsArgs),
        expand(ExpandArgs),
        widen_rows(WidenArgs),
        coarsen(ShortlistArgs),
        resize_positions(PositionArgs),
        cut_patches(PatchArgs),
        split_heads(HeadArgs),
        join_heads(HeadArgs),
        gelu(GeluArgs),
    }
}

impl Catalogue {
    /// One of the kernels of `gemm`, which depend on the build.
    pub fn find(&self, name: &str) -> Result<Option<Kernel<GemmArgs>>> {
        Ok(self.modules.find(name)?.map(|found| Kernel::new(found, false)))
    }

    /// Queues the turning of packed matrices into plain rows of halves. One launch takes as many as a matmul has parts.
    pub fn expand_weights(&self, stream: &Stream, matrices: &[(Ptr<u16>, Weights)]) -> Result<()> {
        let mut args = ExpandArgs::default();
        let mut blocks = 0;
        for (index, &(out, weights)) in matrices.iter().enumerate() {
            blocks += (weights.rows as usize).div_ceil(GEMM_ROWS);
            args.parts[index] = ExpandPart { out, weights, end_block: blocks as i64 };
        }
        let steps = (args.parts[0].weights.columns as usize).div_ceil(GEMM_STEP);
        self.expand.launch(stream, Grid::new([blocks, steps, 1], GEMM_ROWS), &args)
    }
}

/// The blocks of a launch.
#[derive(Clone, Copy)]
pub struct Grid(Launch);

impl Grid {
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self(Launch {
            grid: blocks.map(|count| count as u32),
            threads: threads as u32,
            shared_bytes: 0,
            starts_early: false,
        })
    }

    /// A thread for each of `width` values in each of `rows` rows.
    pub fn over(width: usize, rows: usize) -> Self {
        Self::new([width.div_ceil(256), rows, 1], width.next_multiple_of(32).min(256))
    }

    /// A block for each of `vectors` vectors, with a thread for every four of their `width` values, up to 1,024.
    pub fn per_vector(width: usize, vectors: usize) -> Self {
        Self::new([vectors, 1, 1], width.div_ceil(4).next_multiple_of(32).min(1024))
    }

    pub fn sharing(self, bytes: usize) -> Self {
        Self(Launch { shared_bytes: bytes as u32, ..self.0 })
    }
}

impl<Args: Pod> Kernel<Args> {
    fn new(function: Function, starts_early: bool) -> Self {
        Self { function, starts_early, takes: PhantomData }
    }

    pub fn launch(&self, stream: &Stream, grid: Grid, args: &Args) -> Result<()> {
        let launch = Launch { starts_early: self.starts_early, ..grid.0 };
        // SAFETY: the catalogue gives each kernel its own struct. The addresses in it all come from memory that the
        // backend owns, and the backend drops its streams, which wait, before that memory and the modules.
        unsafe { stream.launch(self.function, launch, bytemuck::bytes_of(args)) }
    }
}
