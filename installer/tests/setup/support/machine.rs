//! The files and tools that make a sandbox look like some PC.

use std::path::Path;

use super::{Sandbox, script};

/// A compiler that notes its arguments in `$HOME/calls` and writes its own name as the module.
/// It fails on a source whose name holds `fails_on`.
pub fn compiler_script(banner: &str, fails_on: &str) -> String {
    format!(
        r#"[ "$1" = --version ] && echo '{banner}' && exit
case "$*" in *{fails_on}*.cu*) echo 'a remark'; echo 'x.h(3): error: this compiler is broken' >&2; exit 1 ;; esac
echo "$*" >>"$HOME/calls"
while [ "$1" != -o ]; do shift; done
echo '{banner}' >"$2""#
    )
}

pub const NEVER: &str = "no-such-source";

pub fn nvcc(path: &Path, version: &str, fails_on: &str) {
    script(path, &compiler_script(&format!("Cuda compilation tools, release 13, V{version}"), fails_on));
}

pub fn clang(path: &Path) {
    script(path, &compiler_script("AMD clang version 20.0.0", NEVER));
}

impl Sandbox {
    /// Six cores of two threads each.
    pub fn host(&self, distribution: &str, ram_gib: u64) {
        let cpu =
            |id| format!("processor\t: {id}\nphysical id\t: 0\ncore id\t\t: {}\nflags\t\t: fpu avx avx2\n\n", id % 6);
        self.system_file("proc/cpuinfo", &String::from_iter((0..12).map(cpu)));
        self.system_file("proc/meminfo", &format!("MemTotal:       {} kB\nMemFree: 1 kB\n", (ram_gib << 20) * 49 / 50));
        self.system_file("etc/os-release", &format!("NAME=\"A Linux\"\nID=remix\nID_LIKE=\"{distribution} other\"\n"));
    }

    /// An `nvidia-smi` at `path` with these lines of index, name, MiB, capability and driver.
    pub fn nvidia_at(&self, path: &str, cards: &[&str], displays: &str) {
        let cards = cards.join("\n");
        let body = format!("case $1 in *display_active) echo '{displays}' ;; *) echo '{cards}' ;; esac");
        script(&self.path(path), &body);
    }

    pub fn nvidia(&self, cards: &[&str]) {
        self.nvidia_at("bin/nvidia-smi", cards, "Disabled");
    }

    pub fn cuda(&self, version: &str, fails_on: &str) {
        nvcc(&self.path(&format!("root/usr/local/cuda-{version}/bin/nvcc")), version, fails_on);
    }

    /// AMD cards after a CPU node, each with its name, `gfx_target_version` and GiB of its own.
    pub fn amd(&self, cards: &[(&str, u32, u64)]) {
        let nodes = "sys/class/kfd/kfd/topology/nodes";
        self.system_file(&format!("{nodes}/0/properties"), "cpu_cores_count 12\nsimd_count 0\ngfx_target_version 0\n");
        self.system_file("dev/kfd", "");
        for (index, (name, version, gib)) in cards.iter().enumerate() {
            let minor = 128 + index;
            let properties = format!("simd_count 64\ngfx_target_version {version}\ndrm_render_minor {minor}\n");
            let properties = format!("{properties}unique_id {}\n", u64::MAX - index as u64);
            // Node 10 comes before node 9 as text.
            self.system_file(&format!("{nodes}/{}/properties", 9 + index), &properties);
            self.system_file(&format!("dev/dri/renderD{minor}"), "");
            let device = format!("sys/class/drm/renderD{minor}/device");
            self.system_file(&format!("{device}/product_name"), name);
            self.system_file(&format!("{device}/mem_info_vram_total"), &format!("{}\n", gib << 30));
            self.system_file(&format!("{device}/mem_info_gtt_total"), &format!("{}\n", 96u64 << 30));
        }
    }

    pub fn rocm(&self, version: &str) {
        self.system_file(&format!("opt/rocm-{version}/.info/version"), &format!("{version}-81\n"));
        self.system_file(&format!("opt/rocm-{version}/lib/libamdhip64.so.7"), "");
        clang(&self.path(&format!("root/opt/rocm-{version}/llvm/bin/clang")));
    }
}
