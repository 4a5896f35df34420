//! The kernels by name, each tied to the struct that it takes.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::args::*;
use super::driver::{Function, Gpu, Kernels, Launch, Stream};
use crate::Result;
use crate::config::Settings;

/// A kernel that takes `Args`.
pub struct Kernel<Args>(Function, PhantomData<fn(Args)>);

macro_rules! kernels {
    ($($name:ident($args:ty),)+ ; $($optional:ident($optional_args:ty),)+) => {
        /// Every kernel, looked up at the start because a driver may block while it loads one.
        pub struct Catalogue {
            $(pub $name: Kernel<$args>,)+
            // These depend on build options.
            $(pub $optional: Option<Kernel<$optional_args>>,)+
            pub modules: Kernels,
        }

        impl Catalogue {
            pub fn load(gpu: &Gpu, settings: &Settings) -> Result<Self> {
                let modules = Kernels::load(gpu, settings)?;
                Ok(Self {
                    $($name: Kernel(modules.function(stringify!($name))?, PhantomData),)+
                    $($optional: modules.find(stringify!($optional))?.map(|found| Kernel(found, PhantomData)),)+
                    modules,
                })
            }
        }
    };
}

kernels! {
    repeat(RepeatArgs),
    gather(GatherArgs),
    concatenate(ConcatenateArgs),
    quantise(QuantiseArgs),
    add_and_norm(NormArgs),
    project(ProjectArgs),
    mix_down(MixArgs),
    mix_up(MixArgs),
    delta_net(DeltaArgs),
    store_cells(AttentionArgs),
    score_blocks(AttentionArgs),
    choose_blocks(AttentionArgs),
    attend_fp16(AttentionArgs),
    attend_int8(AttentionArgs),
    merge_splits(AttentionArgs),
    ngram_gate(NgramArgs),
    ngram_convolve(NgramArgs),
    ngram_remember(NgramArgs),
    route(MoeArgs),
    fetch(MoeArgs),
    combine(MoeArgs),
    ffn_hidden(FfnArgs),
    ffn_output(FfnArgs),
    rank_logits(SummaryArgs),
    summarise_logits(SummaryArgs),
    activate(ActivateArgs),
    blend_streams(BlendArgs),
    route_rows(ChunkRouteArgs),
    group_rows(ChunkRouteArgs),
    place_rows(ChunkRouteArgs),
    gemm_halves(GemmArgs),
    expand(ExpandArgs),
    widen_rows(WidenArgs),
    ;
    gemm_bytes(GemmArgs),
    gemm_bytes_by_sixteen(GemmArgs),
    gemm_bytes_with_minima(GemmArgs),
}

/// The blocks of a launch.
#[derive(Clone, Copy)]
pub struct Grid(Launch);

impl Grid {
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self(Launch { grid: blocks.map(|count| count as u32), threads: threads as u32, shared_bytes: 0 })
    }

    /// A thread for each of `width` values in each of `rows` rows.
    pub fn over(width: usize, rows: usize) -> Self {
        Self::new([width.div_ceil(256), rows, 1], width.next_multiple_of(32).min(256))
    }

    pub fn sharing(self, bytes: usize) -> Self {
        Self(Launch { shared_bytes: bytes as u32, ..self.0 })
    }
}

impl<Args: Pod> Kernel<Args> {
    pub fn launch(&self, stream: &Stream, grid: Grid, args: &Args) -> Result<()> {
        // SAFETY: the catalogue gives each kernel its own struct. The addresses in it all come from memory that the
        // backend owns, and the backend drops its streams, which wait, before that memory and the modules.
        unsafe { stream.launch(self.0, grid.0, bytemuck::bytes_of(args)) }
    }
}
