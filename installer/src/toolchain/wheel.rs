//! Private copies of NVRTC and ROCm from their makers' wheels. A wheel is a zip file, so no Python is needed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use strata_core::Architecture;
use url::Url;

use crate::detect::toolkits::{self, Kind, Tool};
use crate::detect::version_numbers;
use crate::error::refusal;
use crate::files;
use crate::network::{Digest, Network, Remote, header, successful};

const SOURCE: &str = "setup's own copy";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wheel {
    pub title: &'static str,
    project: &'static str,
    pub version: String,
    /// Whether the nearest later version will do. AMD deletes old builds.
    flexible: bool,
    sha256: Option<&'static str>,
    index: String,
    pub folder: PathBuf,
}

impl Wheel {
    /// The NVRTC whose output every supported driver loads.
    pub fn nvrtc(mirror: Option<&str>) -> Result<Self> {
        const VERSION: &str = "13.0.88";
        Ok(Self {
            title: "NVRTC",
            project: "nvidia-cuda-nvrtc",
            version: VERSION.into(),
            flexible: false,
            sha256: Some("ad9b6d2ead2435f11cbb6868809d2adeeee302e9bb94bcf0539c7a40d80e8575"),
            index: mirror.unwrap_or("https://pypi.nvidia.com").into(),
            folder: files::cache()?.join(format!("toolchains/nvrtc-{VERSION}")),
        })
    }

    /// The HIP runtime, hiprtc and clang for an architecture.
    pub fn rocm(arch: &str, version: Option<&str>, mirror: Option<&str>) -> Result<Self> {
        let [family, pin] = Architecture(arch).rocm_wheels().with_context(|| format!("{arch} has no ROCm wheels"))?;
        let flexible = version.is_none();
        let version = version.unwrap_or(pin);
        Ok(Self {
            title: "ROCm",
            project: "rocm-sdk-core",
            version: version.into(),
            flexible,
            sha256: None,
            index: mirror.map_or_else(|| format!("https://rocm.nightlies.amd.com/v2/{family}"), str::to_owned),
            folder: files::cache()?.join(format!("toolchains/rocm-{family}-{}", version.replace('/', "_"))),
        })
    }

    /// What the unpacked wheel holds: nothing, before it is installed.
    pub fn tools(&self) -> Vec<Tool> {
        let rocm = self.folder.join("_rocm_sdk_core");
        let mut tools = toolkits::rocm(&rocm, &rocm.join("lib"), SOURCE);
        tools.extend(toolkits::library(Kind::Nvrtc, &self.folder.join("nvidia/cu13/lib"), SOURCE));
        tools
    }

    /// Finds the file on the index's page for the project, which PEP 503 describes.
    pub fn locate(&self, network: &Network) -> Result<Remote> {
        let page = format!("{}/{}/", self.index.trim_end_matches('/'), self.project);
        let listing = successful(&page, network.get(&page)?)?.into_body().read_to_string()?;
        let link = self.pick(&listing).ok_or_else(|| refusal!("{page} has no {} {}", self.title, self.version))?;
        let mut url = Url::parse(&page)?.join(link).with_context(|| format!("{page} has a bad link, {link}"))?;
        let listed = url.fragment().and_then(|fragment| Digest::parse(fragment.strip_prefix("sha256=")?));
        url.set_fragment(None);
        let url = String::from(url);
        let response = successful(&url, network.get(&url)?)?;
        let bytes = header(&response, "content-length").and_then(|length| length.parse().ok());
        let digest = self.sha256.and_then(Digest::parse).or(listed);
        Ok(Remote { bytes: bytes.with_context(|| format!("{url} has no size"))?, url, digest, tag: link.into() })
    }

    /// The pinned version, else the newest of its minor line, else of its major.
    fn pick<'a>(&self, listing: &'a str) -> Option<&'a str> {
        let links = listing.split("href=").skip(1).filter_map(|rest| rest.split(['"', '\'']).nth(1));
        let pin = version_numbers(&self.version);
        let rank = |link: &'a str| {
            let name = link.split('#').next()?.rsplit('/').next()?;
            let version = name.split('-').nth(1).filter(|_| name.contains("linux") && name.ends_with("x86_64.whl"))?;
            let numbers = version_numbers(version);
            let shared = numbers.iter().zip(&pin).take(2).take_while(|(a, b)| a == b).count();
            let is_pin = version == self.version;
            (is_pin || (self.flexible && shared > 0)).then_some((is_pin, shared, numbers, link))
        };
        links.filter_map(rank).max().map(|(.., link)| link)
    }

    pub fn install(&self, remote: &Remote, network: &Network) -> Result<()> {
        files::make_once(&self.folder, |folder| {
            let archive = self.folder.with_added_extension("whl");
            if !archive.exists() {
                network.download(remote, &archive, &format!("{} {}", self.title, self.version))?;
            }
            // An index may give no hash, and then the archive's own checksums are the first to notice damage.
            let unpacked = unpack(&archive, folder);
            fs::remove_file(&archive)?;
            unpacked.with_context(|| format!("cannot unpack {}", remote.url))
        })
    }
}

fn unpack(archive: &Path, folder: &Path) -> Result<()> {
    let mut archive = zip::ZipArchive::new(fs::File::open(archive)?)?;
    files::require_space(folder, archive.decompressed_size().unwrap_or(0) as u64)?;
    Ok(archive.extract(folder)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pruned_pin_falls_to_its_minor_line_and_then_its_major() {
        let pick = |wanted, versions: &[&str]| {
            let link = |version| format!("<a href=\"../core-{version}-py3-none-linux_x86_64.whl\">x</a>");
            let listing: String = versions.iter().map(link).collect();
            let listing = listing + "<a href='core-7.10.9-py3-none-win_amd64.whl'>";
            let wheel = Wheel::rocm("gfx1201", wanted, None).unwrap();
            wheel.pick(&listing).map(|link| link.split('-').nth(1).unwrap().to_owned())
        };
        assert_eq!(pick(None, &["7.10.0a20251120", "7.10.0a20251121"]).unwrap(), "7.10.0a20251120");
        assert_eq!(pick(None, &["7.10.0a20251121", "7.11.0", "7.10.0a20251101"]).unwrap(), "7.10.0a20251121");
        assert_eq!(pick(None, &["7.9.0", "7.11.0", "8.0.0"]).unwrap(), "7.11.0");
        assert_eq!(pick(None, &["0.1.0"]), None);
        assert_eq!(pick(Some("7.10.1"), &["7.10.2"]), None);
    }
}
