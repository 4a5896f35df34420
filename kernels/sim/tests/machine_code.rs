//! The kernels as real GPUs get them. One architecture stands for each family; `TEST_ARCHS` names others.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

/// The installer's test of NVRTC compiles for Turing.
const FAMILIES: &str = "sm_89,gfx1030,gfx1100,gfx1201";
/// Apart from WMMA, RDNA 3 takes the same branches as RDNA 4. Unless `TEST_ARCHS` names it, the rest is left out.
const ONLY_FOR_WMMA: &str = "gfx1100";
const LDS_BYTES: u64 = 64 << 10;

fn architectures(prefix: &str) -> Vec<String> {
    let all = env::var("TEST_ARCHS").unwrap_or(FAMILIES.into());
    all.split(',').filter(|arch| arch.starts_with(prefix)).map(str::to_owned).collect()
}

/// Builds an architecture's kernels, and lists its modules.
fn modules(arch: &str) -> Vec<PathBuf> {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _alone = BUILDING.lock().unwrap_or_else(PoisonError::into_inner);
    let is_partial = arch == ONLY_FOR_WMMA && env::var_os("TEST_ARCHS").is_none();
    let (folder, wanted) = if is_partial { (format!("{arch}-wmma"), "wmma") } else { (arch.into(), ".") };
    let build = strata_sim::repository().join("target/machine-code").join(folder);
    fs::create_dir_all(&build).unwrap();
    strata_sim::build_kernels(&build, &[("ARCHS", arch), ("TEST_KERNELS", "ON"), ("ONLY_MODULES", wanted)]);
    let files = fs::read_dir(build.join("kernels").join(arch)).unwrap().map(|entry| entry.unwrap().path());
    let modules: Vec<_> = files.filter(|file| !file.ends_with("stamp.json")).collect();
    assert!(!modules.is_empty(), "{arch} has no modules");
    modules
}

fn inspect(tool: &str, option: &str, module: &Path) -> String {
    let output = Command::new(tool).arg(option).arg(module).output().expect("scripts/prepare installs LLVM");
    assert!(output.status.success(), "{tool} cannot read {}", module.display());
    String::from_utf8(output.stdout).unwrap()
}

/// A kernel's figures, by the columns of `scripts/kernel_report.py`.
type Counts = HashMap<String, u32>;

/// That script's table for an architecture.
fn report(arch: &str, options: &[&str]) -> Vec<(String, Counts)> {
    let kernel_dir = modules(arch)[0].ancestors().nth(2).unwrap().to_owned();
    let script = strata_sim::repository().join("scripts/kernel_report.py");
    let output = Command::new(script).arg(kernel_dir).args(options).output().expect("Python is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<Vec<_>> =
        text.lines().filter_map(|line| Some(line.strip_prefix("| ")?.split(" | ").collect())).collect();
    let counts = |row: &[&str]| {
        rows[0].iter().zip(row).filter_map(|(column, cell)| Some((column.to_string(), cell.parse().ok()?))).collect()
    };
    assert!(rows.len() > 2, "no kernel in:\n{text}");
    rows[2..].iter().map(|row| (row[0].to_owned(), counts(row))).collect()
}

/// What is wrong with each kernel in a code object's metadata.
fn faults(notes: &str) -> Vec<String> {
    let kernels: Vec<_> = notes.split("  - .args:").skip(1).collect();
    assert!(!kernels.is_empty(), "no kernel in:\n{notes}");
    let mut faults = Vec::new();
    for kernel in kernels {
        let field = |key: &str| {
            let value = kernel.lines().find_map(|line| line.strip_prefix(&format!("    .{key}:")));
            value.unwrap_or_else(|| panic!("no {key} in:\n{kernel}")).trim()
        };
        let limits = [
            ("vgpr_spill_count", 0),
            ("private_segment_fixed_size", 0),
            ("group_segment_fixed_size", LDS_BYTES),
            ("wavefront_size", 32),
        ];
        let exceeded = limits.iter().filter(|(key, limit)| field(key).parse::<u64>().unwrap() > *limit);
        faults.extend(exceeded.map(|(key, _)| format!("{}: {key} is {}", field("name"), field(key))));
    }
    faults
}

/// The instructions that a module is there to use.
fn expected_instructions(arch: &str, module: &str) -> Vec<&'static str> {
    let dot4 = if arch.starts_with("gfx10") { "v_dot4c_i32_i8" } else { "v_dot4_i32_iu8" };
    let dot2 = if arch.starts_with("gfx10") { "v_dot2c_f32_f16" } else { "v_dot2" };
    let (bytes, halves) = match module.contains(".wmma.") {
        true => ("v_wmma_i32_16x16x16_iu8", "v_wmma_f32_16x16x16_f16"),
        false => (dot4, dot2),
    };
    match module.split('.').next() {
        Some("project" | "ffn" | "mix") => vec![dot4],
        Some("gemm_bytes") => vec![bytes],
        Some("gemm_halves" | "gemm_expanded" | "blend" | "attention" | "flash") => vec![halves],
        Some("tile_probes") => vec![bytes, halves],
        _ => vec![],
    }
}

#[test]
fn kernels_compile_for_nvidia() {
    for module in architectures("sm_").iter().flat_map(|arch| modules(arch)) {
        assert!(inspect("llvm-readelf-19", "--file-header", &module).contains("NVIDIA CUDA"), "{}", module.display());
    }
}

#[test]
fn kernels_for_amd_have_their_instructions_and_fit_without_spills() {
    let mut problems = Vec::new();
    for arch in architectures("gfx") {
        let mut has_wmma = false;
        for module in modules(&arch) {
            let name = module.file_name().unwrap().to_str().unwrap();
            let code = inspect("llvm-objdump-19", "--disassemble", &module);
            let mut found = faults(&inspect("llvm-readelf-19", "--notes", &module));
            let missing = expected_instructions(&arch, name).into_iter().filter(|wanted| !code.contains(wanted));
            found.extend(missing.map(|instruction| format!("no {instruction}")));
            if code.contains("v_wmma") != name.contains(".wmma.") {
                found.push("hip_wmma does not decide whether it uses WMMA".into());
            }
            if ["attention.", "flash.", "gemm_"].iter().any(|tiled| name.starts_with(tiled))
                && code.contains("bpermute")
            {
                found.push("lanes exchange through the LDS".into());
            }
            has_wmma |= name.contains(".wmma.");
            problems.extend(found.iter().map(|problem| format!("{arch}/{name}: {problem}")));
        }
        assert_eq!(has_wmma, !arch.starts_with("gfx10"), "{arch}");
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

/// Which of the limits in `docs/amd.md` a hot kernel misses.
fn missed_limits(arch: &str, name: &str, counts: &Counts) -> Vec<&'static str> {
    let is_one_of = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let has_tiles = is_one_of(&["attend", "flash", "delta_scan", "score_tiles", "gemm"]);
    // One WMMA does the work of up to 64 dot instructions.
    let products = counts["Matrix"] + counts["Dot"] / 64;
    // Before RDNA 4, a lane needs four words from another to make an operand of its sums, and DeltaNet makes eleven.
    let exchanges = if name == "delta_scan" && !arch.starts_with("gfx12") { 4 * 11 + 1 } else { products };
    let (loads, bytes) = (counts["Loads in flight"], counts["Bytes in flight"]);
    let decodes = is_one_of(&["project", "ffn"]);
    let limits = [
        ("no flat load", counts["Flat loads"] == 0),
        ("two blocks at once", counts["Blocks"] >= 2),
        ("products in its main loop", !has_tiles || products > 0),
        ("one lane exchange for each product", !has_tiles || counts["Exchange"] <= exchanges),
        ("eight loads in flight", !is_one_of(&["combine", "gemm"]) || loads >= 8),
        ("eight words in flight", !decodes || bytes >= 32),
        // Codes come 16 bytes at a time, and the scales that stand apart from them 2 or 4.
        ("nine bytes for each load", !decodes || bytes >= 9 * loads),
        ("no more lane exchanges than adding two slots takes", !decodes || counts["Exchange"] <= 1),
        (
            "16 dots for each access to the LDS",
            !has_tiles || counts["Matrix"] > 0 || counts["Dot"] >= 16 * counts["Shared"],
        ),
    ];
    limits.into_iter().filter(|(_, is_kept)| !is_kept).map(|(limit, _)| limit).collect()
}

#[test]
fn hot_kernels_for_amd_keep_to_their_counts() {
    let mut problems = Vec::new();
    for arch in architectures("gfx") {
        for (name, counts) in report(&arch, &[]) {
            let missed = missed_limits(&arch, &name, &counts);
            problems.extend(missed.iter().map(|limit| format!("{arch}/{name} should have {limit}: {counts:?}")));
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn two_blocks_of_a_prompt_kernel_fit_on_a_gaming_card() {
    let kernels = "gemm_(bytes.*|halves|expanded_lean)|flash_[0-9]+|delta_(prepare|scan)|score_tiles|blend_streams";
    for arch in ["sm_86", "sm_89", "sm_120"].into_iter().flat_map(architectures) {
        for (name, counts) in report(&arch, &["--kernels", kernels]) {
            assert!(counts["Blocks"] >= 2, "{arch}/{name}: {counts:?}");
        }
    }
}
