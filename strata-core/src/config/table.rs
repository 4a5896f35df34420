//! The settings table. Parsing, `strata settings`, the C API and docs/settings.md all come from it.
//!
//! A row reads: help; `key: type = "default", syntax, effect on output`; then `for_model` if the value belongs to
//! one model and must not follow the run config to another.

use std::path::{Path, PathBuf};

use super::syntax::{
    Auto, Choice, Flag, Location, Numbers, OrNone, Paths, Prefill, PrefillSyntax, Real, Syntax, Text, Whole,
};
use super::{Effect, Source};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendChoice {
    Auto,
    Cpu,
    Cuda,
    Hip,
}

const BACKENDS: Choice<BackendChoice> = Choice(&[
    ("auto", BackendChoice::Auto),
    ("cpu", BackendChoice::Cpu),
    ("cuda", BackendChoice::Cuda),
    ("hip", BackendChoice::Hip),
]);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SimdChoice {
    Auto,
    Avx512,
    AvxVnni,
    Avx2,
    Portable,
}

const SIMD: Choice<SimdChoice> = Choice(&[
    ("auto", SimdChoice::Auto),
    ("avx512", SimdChoice::Avx512),
    ("avx_vnni", SimdChoice::AvxVnni),
    ("avx2", SimdChoice::Avx2),
    ("portable", SimdChoice::Portable),
]);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvChoice {
    Auto,
    F32,
    Fp16,
    Int8,
    Int4,
}

impl KvChoice {
    /// Of a stored value without its scale, where `auto` is FP16.
    pub fn bits(self) -> usize {
        match self {
            Self::Int4 => 4,
            Self::Int8 => 8,
            Self::Auto | Self::Fp16 => 16,
            Self::F32 => 32,
        }
    }
}

const KV: Choice<KvChoice> = Choice(&[
    ("auto", KvChoice::Auto),
    ("f32", KvChoice::F32),
    ("fp16", KvChoice::Fp16),
    ("int8", KvChoice::Int8),
    ("int4", KvChoice::Int4),
]);

/// Which tokens' hidden states make an embedding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    Last,
    Mean,
    First,
}

const POOLING: Choice<Pooling> = Choice(&[("last", Pooling::Last), ("mean", Pooling::Mean), ("cls", Pooling::First)]);

/// One row of the table, with its type erased.
pub struct Definition {
    pub key: &'static str,
    pub help: &'static str,
    pub effect: Effect,
    pub for_model: bool,
    /// Returns `None` if the text is not a value of this setting.
    pub assign: fn(&mut Settings, &str, &Path) -> Option<()>,
    pub show: fn(&Settings) -> String,
    pub expected: fn() -> String,
    pub has_paths: fn() -> bool,
}

macro_rules! settings {
    (@for_model for_model) => { true };
    (@for_model) => { false };
    ($($(#[doc = $help:literal])+ $key:ident: $type:ty = $default:literal, $syntax:expr, $effect:ident $(, $scope:ident)?;)+) => {
        /// One engine's settings, resolved and typed. `None` stands for `auto`, or for no path.
        #[derive(Debug, Clone)]
        pub struct Settings {
            $($(#[doc = $help])+ pub $key: $type,)+
            /// Where each value came from, in the order of [`TABLE`].
            pub sources: Vec<Source>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($key: $syntax.parse($default, Path::new("")).expect("a default is a valid value"),)+
                    sources: vec![Source::Default; TABLE.len()],
                }
            }
        }

        pub const TABLE: &[Definition] = &[$(Definition {
            key: stringify!($key),
            help: concat!($($help),+).trim_ascii(),
            effect: Effect::$effect,
            for_model: settings!(@for_model $($scope)?),
            assign: |settings, text, base| $syntax.parse(text, base).map(|value| settings.$key = value),
            show: |settings| $syntax.show(&settings.$key),
            expected: || $syntax.expected(),
            has_paths: || $syntax.has_paths(),
        }),+];
    };
}

settings! {
    /// The model's GGUF file, or any shard of it.
    model: Option<PathBuf> = "", Location, Same;
    /// A GGUF file with the model's MTP head, the draft model of speculative decoding, if the model's own file has
    /// none.
    mtp: Option<PathBuf> = "", Location, Same, for_model;
    /// A GGUF file with the model's vision encoder, which lets it see images.
    mmproj: Option<PathBuf> = "", Location, Same, for_model;
    /// An image that would make fewer tokens than this is enlarged. A token stands for 32 by 32 pixels.
    image_min_tokens: usize = "64", Whole(1..=4096), Lossy;
    /// An image that would make more is scaled down.
    image_max_tokens: usize = "4096", Whole(1..=8192), Lossy;
    /// The name that responses and the server's list give the model, in place of the one in its file.
    model_name: Option<String> = "", Text("a name"), Same, for_model;
    /// A Jinja file to use in place of the model's own chat template.
    chat_template: Option<PathBuf> = "", Location, Lossy, for_model;
    /// LoRA adapters in GGUF, which are merged into the weights as the model loads.
    lora: Vec<PathBuf> = "", Paths("files"), Lossy, for_model;
    /// The strength of all adapters, or of each.
    lora_scale: Vec<f32> = "1", Numbers(Real(-100.0..=100.0)), Lossy, for_model;
    /// Which tokens make an embedding: the last, the mean of all, or the first. `auto` is what the model's file says.
    pooling: Option<Pooling> = "auto", Auto(POOLING), Same, for_model;

    /// The system message of a chat that has none.
    system_prompt: Option<String> = "", Text("a text"), Lossy;
    /// Whether the model reasons first, in a request that does not say. `auto` leaves it to the chat template.
    thinking: Option<bool> = "auto", Auto(Flag), Lossy;
    /// The temperature of a request that sets none. `auto` is what the model's file suggests, or else 0.7.
    temperature: Option<f32> = "auto", Auto(Real(0.0..=100.0)), Lossy;
    /// The same for `top_k`, which keeps so many of the likeliest tokens. 0 keeps all.
    top_k: Option<usize> = "auto", Auto(Whole(0..=16_777_216)), Lossy;
    /// The same for `top_p`, which keeps the likeliest tokens until their probabilities add up to it.
    top_p: Option<f32> = "auto", Auto(Real(0.0..=1.0)), Lossy;
    /// The same for `min_p`, which keeps the tokens that are at least this share as likely as the best.
    min_p: Option<f32> = "auto", Auto(Real(0.0..=1.0)), Lossy;
    /// The same for `repetition_penalty`, which divides the logits of tokens in the prompt or the answer.
    repetition_penalty: f32 = "1", Real(0.01..=100.0), Lossy;
    /// The same for `presence_penalty`, which is subtracted from the logits of tokens in the answer.
    presence_penalty: f32 = "0", Real(-100.0..=100.0), Lossy;
    /// The same for `frequency_penalty`, which is subtracted for each time that a token is in the answer.
    frequency_penalty: f32 = "0", Real(-100.0..=100.0), Lossy;

    /// What computes. `auto` takes a GPU if one works, and otherwise says why and takes the CPU.
    backend: BackendChoice = "auto", BACKENDS, Rounding;
    /// Which GPU, as its driver counts them. Several of one vendor divide the layers; name the fastest last.
    gpu: Vec<usize> = "0", Numbers(Whole(0..=255)), Same;
    /// With several GPUs, the first layer of each after the first. `auto` divides the layers as the VRAM is divided.
    layer_split: Option<Vec<usize>> = "auto", Auto(Numbers(Whole(1..=1024))), Same, for_model;
    /// Further GPUs of the same vendor that hold only experts, and compute them during a decode step while the first
    /// GPU computes its own.
    expert_gpus: Vec<usize> = "none", OrNone(Numbers(Whole(0..=255))), Same;
    /// The folder of GPU kernels, with one folder per architecture. Unset, it is found beside the library.
    kernel_dir: Option<PathBuf> = "", Location, Same;
    /// Folders to search for the GPU's runtime libraries before the system's.
    library_dirs: Vec<PathBuf> = "", Paths("folders"), Same;
    /// CPU threads that compute. `auto` is one per physical core.
    threads: Option<usize> = "auto", Auto(Whole(1..=1024)), Same;
    /// The CPU's vector instructions. `auto` is the widest that it has.
    simd: SimdChoice = "auto", SIMD, Same;

    /// The format of the KV cache.
    kv: KvChoice = "auto", KV, Lossy;
    /// Positions in a conversation, prompt and answer together. `auto` is the model's own limit, up to 32,768.
    max_context: Option<usize> = "auto", Auto(Whole(1..=16_777_216)), Same, for_model;
    /// Stretches the model's context this many times, with YaRN. It changes the answers to short prompts too.
    yarn_factor: f32 = "1", Real(1.0..=64.0), Lossy, for_model;
    /// How many positions of the KV cache VRAM holds, while pinned RAM holds all of it. 0 keeps all of it in VRAM alone.
    /// Left alone, it is raised for a `max_context` that VRAM cannot hold.
    kv_resident: usize = "0", Whole(0..=16_777_216), Same;
    /// The most positions in the KV caches of all conversations together; at least `max_context`. `auto` grows as far as
    /// VRAM allows. In RAM it is `max_context`, times `parallel` if that is set.
    kv_pool: Option<usize> = "auto", Auto(Whole(1..=1_073_741_824)), Rounding;
    /// Conversations that are answered at once. Each takes memory only for the positions that it has.
    parallel: usize = "8", Whole(1..=32), Same;
    /// Requests that may wait for their turn. One more is refused at once.
    max_queue: usize = "64", Whole(0..=65_536), Same;
    /// RAM that all requests together may hold, in MiB: their bodies, their prompts and their unread answers.
    request_memory_mib: usize = "1024", Whole(16..=16_777_216), Same;
    /// The most prompt tokens in one prefill pass. `auto` goes up to 8,192, and `auto:N` up to N. Passes of up to 32
    /// use the decode kernels.
    prefill: Prefill = "auto", PrefillSyntax, Rounding;
    /// Prefill multiplies quantised weights as 8-bit integers (MMQ), if the kernels were built for it, and otherwise as
    /// FP16.
    prefill_mmq: bool = "true", Flag, Rounding;
    /// Prefill uses MMQ for the dense weights too, and not only for the experts.
    dense_mmq: bool = "true", Flag, Rounding;
    /// A table of the fastest tiles for the matmuls of prefill, or a folder of tables, as `strata-setup tune gemm`
    /// writes them.
    gemm_tuning: Option<PathBuf> = "", Location, Same;
    /// The share of the experts outside VRAM that the CPU computes during prefill. `auto` has it finish when the
    /// PCIe transfers do.
    prefill_cpu_share: Option<f32> = "auto", Auto(Real(0.0..=1.0)), Same;
    /// A prompt of up to this many new tokens is prefilled with the decode kernels.
    short_read: usize = "64", Whole(0..=32_768), Rounding;
    /// The checkpoints that the prefix cache keeps for each conversation. `auto` fills 1 GiB, and 0 turns prefix reuse
    /// off.
    prompt_cache: Option<usize> = "auto", Auto(Whole(0..=1024)), Rounding;
    /// RAM for the cached prefixes of conversations that have no slot, in MiB.
    parked_mib: usize = "2048", Whole(0..=16_777_216), Rounding;
    /// A folder in which conversations are saved, so that they outlast the engine. Unset, none is written to disk.
    conversation_dir: Option<PathBuf> = "", Location, Rounding;
    /// The most that the saved conversations in that folder take, in MiB. The least recently used make room.
    conversation_dir_mib: usize = "32768", Whole(1..=1_073_741_824), Rounding;
    /// Makes a request's text independent of any prefix that it resumes, and gives it seed 0 unless it has one.
    reproducible: bool = "false", Flag, Rounding;

    /// Experts kept in VRAM. `auto` fills the free memory.
    expert_cache: Option<usize> = "auto", Auto(Whole(0..=16_777_216)), Same, for_model;
    /// RAM for experts, in GiB. Those that do not fit are read from the model's files when they are needed. `auto`
    /// holds all if it can, and otherwise leaves 4 GiB of the available memory free. 0 is `mmap_experts`.
    resident_budget_gib: Option<f32> = "auto", Auto(Real(0.0..=65_536.0)), Same, for_model;
    /// Keeps in RAM only the experts that VRAM lacks, and not a copy of all.
    resident_experts: bool = "false", Flag, Same, for_model;
    /// Keeps no expert in RAM: the model's files are mapped, and must not change while the engine runs.
    mmap_experts: bool = "false", Flag, Same, for_model;
    /// Lets dense matrices that VRAM has no room for stay in pinned RAM. Left alone, it is turned on for a model that
    /// would otherwise be refused.
    dense_in_ram: bool = "false", Flag, Same, for_model;
    /// VRAM left free for other programs, in MiB.
    vram_reserve_mib: usize = "700", Whole(0..=1_048_576), Same;
    /// Gives the VRAM back after this many idle seconds; the next request takes it again. 0 is never.
    release_after_s: usize = "0", Whole(0..=31_536_000), Same;
    /// A file that ranks experts by use. It is read at the start and saved as the engine learns.
    expert_profile: Option<PathBuf> = "", Location, Same, for_model;
    /// The most experts that are swapped into VRAM between two decode steps.
    adapt_swaps: usize = "96", Whole(0..=4096), Same;
    /// The share of an expert's use count that is kept after each decode step.
    adapt_decay: f32 = "0.96", Real(0.0..=1.0), Same;
    /// The share of missed experts that the GPU reads over PCIe while the CPU computes the rest. `auto` measures.
    pcie_frac: Option<f32> = "auto", Auto(Real(0.0..=1.0)), Same;
    /// Cuts a decode step into up to three micro-batches, so that some compute while others wait for their missed experts.
    /// `auto` does while that measures faster.
    micro_batches: Option<bool> = "auto", Auto(Flag), Same;

    /// Records each shape of decode step once, and replays it as a GPU graph.
    graphs: bool = "true", Flag, Same;
    /// Lets a kernel fetch its weights while the one before it still runs, on NVIDIA's sm_90 and later.
    early_start: bool = "true", Flag, Same;
    /// Prefill multiplies dense matrices and Q2_0 experts as FP16, with the instructions that only sm_90 has.
    warpgroup_mma: bool = "true", Flag, Rounding;
    /// Synchronises at every layer, so that no kernel waits for the CPU. For sanitizers and doubtful drivers.
    stepped: bool = "false", Flag, Same;
    /// The longest wait for the GPU, in milliseconds, before it counts as hung.
    gpu_timeout_ms: usize = "30000", Whole(1..=86_400_000), Same;

    /// Uses the matrix instructions of RDNA 3 and 4. `auto` does wherever the kernels were built with them.
    hip_wmma: Option<bool> = "auto", Auto(Flag), Rounding;
    /// Swaps experts into VRAM with a kernel instead of the GPU's copy engine.
    hip_adapt_kernel_copy: bool = "false", Flag, Same;
    /// On AMD, the dense matmuls of prefill go through rocBLAS, if it is installed. Its rounding depends on the length
    /// of a pass.
    hip_prompt_f16: bool = "false", Flag, Rounding;
    /// A table of rocBLAS's fastest kernels, or a folder of them, as `strata-setup tune gemm` writes.
    rocblas_tuning: Option<PathBuf> = "", Location, Rounding;

    /// The most tokens that one decode step verifies: one token and its drafts. 1 turns speculative decoding off.
    spec: usize = "8", Whole(1..=8), Same;
    /// A draft token is not verified if the MTP head gives it a lower probability than this.
    spec_min_p: f32 = "0", Real(0.0..=1.0), Same;
    /// Drafts read a 2-bit copy of the output matrix, and compute exact logits only for a short list of tokens.
    draft_shortlist: bool = "true", Flag, Same;
    /// Mixes the residual streams for all tokens of a decode step in one launch.
    head_mix_multi: bool = "true", Flag, Same;
    /// A decode step of one token writes the recurrent state itself and needs no commit step.
    one_token_commit: bool = "true", Flag, Same;
    /// Computes the MTP head's shared expert beside its routing, and not among its routed experts.
    mtp_shared_branch: bool = "true", Flag, Same;
    /// The same for each layer's shared expert.
    sh_stream: bool = "true", Flag, Same;
    /// Replaces a low-ranked missed expert by one in VRAM whose router logit is within this margin. 0 is off.
    route_resident: f32 = "0", Real(0.0..=100.0), Lossy;
    /// Drops a missed expert that every token of the decode step ranks at this place or later. 0 is off.
    route_tail_skip: usize = "0", Whole(0..=64), Lossy;

    /// Logs where the time of each answer went.
    decode_timing: bool = "false", Flag, Same;
    /// Logs where the time of each prefill went.
    prefill_timing: bool = "false", Flag, Same;
    /// Looks for values that are not finite after each operation, and logs where they first appear.
    dbg_nan: bool = "false", Flag, Same;
}
