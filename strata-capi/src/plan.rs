//! What can be known before loading: the machine's GPUs, what a model would take, and whether they compute right.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use strata_core::{Device, Plan, self_check};

use crate::arguments::given;
use crate::config::strata_config;
use crate::error::{ErrorOut, call, make, strata_status};
use crate::results::Arena;

/// A GPU of this machine.
#[repr(C)]
pub struct strata_device {
    /// The values of the settings "backend" and "gpu" that choose it.
    backend: *const c_char,
    index: usize,
    name: *const c_char,
    /// Such as "sm_89" or "gfx1201".
    architecture: *const c_char,
    vram_bytes: u64,
    /// Whether that memory is the host's RAM.
    integrated: bool,
    /// Whether it is the one that the config would try.
    selected: bool,
}

/// A model on this machine: what it is, what computes it and how much memory it takes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct strata_plan {
    model: *const c_char,
    /// Such as "qwen4exp".
    architecture: *const c_char,
    vocabulary: usize,
    /// Positions in a conversation, and those that the model was trained for.
    context: usize,
    trained_context: usize,
    /// Requests that are answered at once.
    parallel: usize,
    draft_head: bool,
    on_gpu: bool,
    /// For people: "CPU (AVX2, 8 threads)".
    device: *const c_char,
    /// Why the CPU computes although the settings allowed a GPU; otherwise null.
    fallback: *const c_char,
    /// The most that the engine takes, with every context and every cache full.
    ram_bytes: u64,
    vram_bytes: u64,
    /// The model's routed experts over all layers, and how many of them fit in VRAM.
    experts: usize,
    experts_in_vram: usize,
    /// The parts of ram_bytes that hold routed experts; checkpoints and parked conversations; and requests.
    expert_ram_bytes: u64,
    cache_ram_bytes: u64,
    request_ram_bytes: u64,
    /// The part that the machine, or a limit on the process, has no room for.
    missing_ram_bytes: u64,
    /// Whether nothing is missing. Otherwise strata_engine_open fails with STRATA_OUT_OF_MEMORY.
    fits: bool,
}

pub fn release_plan(plan: &Plan) -> *mut strata_plan {
    Arena::release_one(|arena| strata_plan {
        model: arena.text(&plan.model),
        architecture: arena.text(&plan.architecture),
        vocabulary: plan.vocabulary,
        context: plan.context,
        trained_context: plan.trained_context,
        parallel: plan.parallel,
        draft_head: plan.draft_head,
        on_gpu: plan.on_gpu,
        device: arena.text(&plan.device),
        fallback: arena.optional_text(plan.fallback.as_deref()),
        ram_bytes: plan.ram_bytes,
        vram_bytes: plan.vram_bytes,
        experts: plan.experts,
        experts_in_vram: plan.experts_in_vram,
        expert_ram_bytes: plan.expert_ram_bytes,
        cache_ram_bytes: plan.cache_ram_bytes,
        request_ram_bytes: plan.request_ram_bytes,
        missing_ram_bytes: plan.missing_ram_bytes,
        fits: plan.fits,
    })
}

/// Lists every GPU whose driver works.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_devices(
    config: Option<&strata_config>,
    devices: Option<&mut MaybeUninit<*mut *const strata_device>>,
    error: ErrorOut,
) -> strata_status {
    make("devices", devices, error, || {
        let devices = Device::list(&given("config", config)?.settings)?;
        Ok(Arena::release_list(&devices, |device, arena| strata_device {
            backend: arena.text(device.backend),
            index: device.index,
            name: arena.text(&device.name),
            architecture: arena.text(&device.architecture),
            vram_bytes: device.vram_bytes,
            integrated: device.integrated,
            selected: device.selected,
        }))
    })
}

/// What strata_engine_open would take and whether that fits, or why the model cannot be placed at all. It runs the
/// loader's own code, but reads no weights.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_plan(
    config: Option<&strata_config>,
    plan: Option<&mut MaybeUninit<*mut strata_plan>>,
    error: ErrorOut,
) -> strata_status {
    make("plan", plan, error, || {
        let config = given("config", config)?;
        Ok(release_plan(&Plan::new(&config.settings, &config.log)?))
    })
}

/// Checks that the config's device and kernels compute what the portable CPU code does, on small made-up models.
/// It needs no model and takes a few seconds. The comparisons go to the log; a difference is STRATA_NUMERIC_FAULT.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_self_check(config: Option<&strata_config>, error: ErrorOut) -> strata_status {
    call(error, || given("config", config).and_then(|config| self_check(&config.settings, &config.log)))
}
