//! The commands that install what setup cannot.

use super::Host;
use super::host::Distribution::*;
use crate::arch::Backend;

pub fn nvidia_driver(host: &Host) -> &'static str {
    match host.distribution {
        _ if host.is_wsl => "update the NVIDIA driver in Windows, and install none inside WSL",
        Ubuntu => "run `sudo ubuntu-drivers install nvidia:580`",
        Debian => "add NVIDIA's CUDA repository and run `sudo apt install nvidia-open`",
        Fedora => "enable RPM Fusion and run `sudo dnf install akmod-nvidia xorg-x11-drv-nvidia-cuda`",
        Arch => "run `sudo pacman -S nvidia-open`",
        Suse => "add NVIDIA's CUDA repository and run `sudo zypper install nvidia-open`",
        Other => "install NVIDIA's driver 580 or later",
    }
}

pub fn compiler(host: &Host, backend: Backend) -> &'static str {
    match (backend, host.distribution) {
        (Backend::Hip, Debian | Ubuntu) => "run `sudo apt install clang-19 lld-19`",
        (Backend::Hip, Fedora) => "run `sudo dnf install clang lld`",
        (Backend::Hip, Arch) => "run `sudo pacman -S clang lld`",
        (Backend::Hip, Suse) => "run `sudo zypper install clang lld`",
        (Backend::Hip, Other) => "install clang and lld, version 17 or later",
        (_, Debian | Ubuntu) => "add NVIDIA's CUDA repository and run `sudo apt install cuda-nvcc-13-0`",
        (_, Fedora) => "add NVIDIA's CUDA repository and run `sudo dnf install cuda-nvcc-13-0`",
        (_, Arch) => "run `sudo pacman -S cuda`",
        (_, Suse) => "add NVIDIA's CUDA repository and run `sudo zypper install cuda-nvcc-13-0`",
        (_, Other) => "install NVIDIA's CUDA toolkit 13",
    }
}

pub fn rocm(host: &Host) -> &'static str {
    match host.distribution {
        Debian | Ubuntu => "add AMD's ROCm repository and run `sudo apt install rocm-hip-runtime`",
        Fedora => "run `sudo dnf install rocm-hip`",
        Arch => "run `sudo pacman -S hip-runtime-amd`",
        Suse => "add AMD's ROCm repository and run `sudo zypper install rocm-hip-runtime`",
        Other => "install ROCm 6 or 7",
    }
}
