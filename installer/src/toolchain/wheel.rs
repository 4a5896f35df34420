//! Private copies of NVRTC and ROCm from their makers' wheels. A wheel is a zip file, so no Python is needed.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use ureq::ResponseExt;
use url::Url;

use crate::detect::toolkits::{self, OWN_COPY, Tool};
use crate::detect::version_numbers;
use crate::error::refusal;
use crate::files;
use crate::network::{Digest, Network, Remote, header, successful};
use crate::os::toolkits::{NVRTC_HASHES, is_own_wheel};

const ROCM_VERSION: &str = "10.0.0";
/// The releases that have wheels, and the same HIP library.
const ROCM_MAJORS: RangeInclusive<u64> = 7..=10;

/// One or more wheels of one version, which are unpacked into one folder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wheel {
    pub title: &'static str,
    projects: Vec<String>,
    pub version: String,
    /// Whether the nearest other version will do, for an index that lacks this one.
    flexible: bool,
    sha256: Option<&'static str>,
    index: String,
    pub folder: PathBuf,
}

impl Wheel {
    /// Every supported driver loads what CUDA 12's makes.
    pub fn nvrtc(for_cuda_12: bool, mirror: Option<&str>) -> Result<Self> {
        let [project, version, sha256] = match for_cuda_12 {
            true => ["nvidia-cuda-nvrtc-cu12", "12.9.86", NVRTC_HASHES[0]],
            false => ["nvidia-cuda-nvrtc", "13.0.88", NVRTC_HASHES[1]],
        };
        Ok(Self {
            title: "NVRTC",
            projects: vec![project.into()],
            version: version.into(),
            flexible: false,
            sha256: Some(sha256),
            index: mirror.unwrap_or("https://pypi.nvidia.com").into(),
            folder: files::toolchains()?.join(format!("nvrtc-{version}")),
        })
    }

    /// The HIP runtime, hiprtc and clang, which serve every card. rocBLAS and its kernels for one are two more wheels.
    pub fn rocm(rocblas_for: Option<&str>, version: Option<&str>, mirror: Option<&str>) -> Result<Self> {
        let flexible = version.is_none();
        let version = version.unwrap_or(ROCM_VERSION);
        let index = match (version_numbers(version).first() >= Some(&10), version.contains('a')) {
            (true, false) => "https://stable.repo.amd.com/rocm/whl-next",
            (true, true) => "https://nightly.repo.amd.com/rocm/whl-next",
            (false, false) => "https://repo.amd.com/rocm/whl-multi-arch",
            (false, true) => "https://rocm.nightlies.amd.com/whl-multi-arch",
        };
        let rocblas =
            rocblas_for.iter().flat_map(|arch| ["rocm-sdk-libraries".into(), format!("rocm-sdk-device-{arch}")]);
        let name = Vec::from_iter(["rocm", version].into_iter().chain(rocblas_for)).join("-").replace('/', "_");
        Ok(Self {
            title: "ROCm",
            projects: ["rocm-sdk-core".into()].into_iter().chain(rocblas).collect(),
            version: version.into(),
            flexible,
            sha256: None,
            index: mirror.unwrap_or(index).into(),
            folder: files::toolchains()?.join(name),
        })
    }

    /// What the unpacked wheel holds: nothing, before it is installed.
    pub fn tools(&self) -> Vec<Tool> {
        let mut tools = toolkits::rocm(&self.folder.join("_rocm_sdk_core"), OWN_COPY);
        let nvrtc =
            toolkits::CUDA_PACKAGES.iter().find_map(|package| toolkits::nvrtc(&self.folder.join(package), OWN_COPY));
        tools.extend(nvrtc.map(|tool| Tool { version: self.version.clone(), ..tool }));
        tools
    }

    /// Finds each file on the index's page for its project, which PEP 503 describes. The first settles the version.
    pub fn locate(&self, network: &Network) -> Result<Vec<Remote>> {
        let mut wanted = self.clone();
        let locate = |project: &String| {
            let page = format!("{}/{project}/", self.index.trim_end_matches('/'));
            let response = successful(&page, network.get(&page)?)?;
            // A page that has moved has links from its new place.
            let base = Url::parse(&response.get_uri().to_string())?;
            let listing = response.into_body().read_to_string()?;
            let missing = || refusal!("{page} has no {} {}", self.title, wanted.version);
            let (version, link) = wanted.pick(&listing).ok_or_else(missing)?;
            wanted.version = version.into();
            wanted.flexible = false;
            self.describe(base.join(link).with_context(|| format!("{page} has a bad link, {link}"))?, network)
        };
        self.projects.iter().map(locate).collect()
    }

    fn describe(&self, mut url: Url, network: &Network) -> Result<Remote> {
        let listed = url.fragment().and_then(|fragment| Digest::parse(fragment.strip_prefix("sha256=")?));
        url.set_fragment(None);
        let url = String::from(url);
        let response = successful(&url, network.get(&url)?)?;
        let bytes = header(&response, "content-length").and_then(|length| length.parse().ok());
        let digest = self.sha256.and_then(Digest::parse).or(listed);
        Ok(Remote { bytes: bytes.with_context(|| format!("{url} has no size"))?, tag: url.clone(), url, digest })
    }

    /// The version and link of the pinned wheel. Else the newest of its minor line, its major or any, a release first.
    fn pick<'a>(&self, listing: &'a str) -> Option<(&'a str, &'a str)> {
        let links = listing.split("href=").skip(1).filter_map(|rest| rest.split(['"', '\'']).nth(1));
        let pin = version_numbers(&self.version);
        let rank = |link: &'a str| {
            let name = link.split('#').next()?.rsplit('/').next()?;
            let version = name.split('-').nth(1).filter(|_| is_own_wheel(name))?;
            let numbers = version_numbers(version);
            let shared = numbers.iter().zip(&pin).take(2).take_while(|(a, b)| a == b).count();
            let is_pin = version == self.version;
            let is_release = !version.contains(char::is_alphabetic);
            let will_do = is_pin || self.flexible && ROCM_MAJORS.contains(numbers.first()?);
            will_do.then_some((is_pin, shared, is_release, numbers, version, link))
        };
        links.filter_map(rank).max().map(|(.., version, link)| (version, link))
    }

    pub fn install(&self, remotes: &[Remote], network: &Network) -> Result<()> {
        files::make_once(&self.folder, |folder| {
            let archive_of = |project: &String| self.folder.with_added_extension(format!("{project}.whl"));
            let archives = Vec::from_iter(self.projects.iter().map(archive_of));
            for ((remote, archive), project) in remotes.iter().zip(&archives).zip(&self.projects) {
                if !archive.exists() {
                    network.download(remote, archive, project)?;
                }
            }
            remotes.iter().zip(&archives).try_for_each(|(remote, archive)| {
                // An index may give no hash, and then the archive's own checksums are the first to notice damage.
                let unpacked = unpack(archive, folder);
                fs::remove_file(archive)?;
                unpacked.with_context(|| format!("cannot unpack {}", remote.url))
            })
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
    fn a_missing_pin_falls_to_its_minor_line_its_major_and_then_any() {
        let pick = |wanted, versions: &[&str]| {
            let mut tags = ["linux_x86_64.whl", "win_amd64.whl"];
            tags.sort_by_key(|tag| is_own_wheel(tag));
            let [other, own] = tags;
            let link = |version| format!("<a href=\"../core-{version}-py3-none-{own}\">x</a>");
            let listing: String = versions.iter().map(link).collect();
            let listing = listing + &format!("<a href='core-10.0.9-py3-none-{other}'>");
            Wheel::rocm(None, wanted, None).unwrap().pick(&listing).map(|(version, _)| version.to_owned())
        };
        assert_eq!(pick(None, &["10.0.0", "10.0.1", "10.1.0"]).unwrap(), "10.0.0");
        assert_eq!(pick(None, &["10.0.2", "10.1.0", "10.0.1"]).unwrap(), "10.0.2");
        assert_eq!(pick(None, &["7.14.0", "10.1.0", "10.2.0a20261201", "11.0.0"]).unwrap(), "10.1.0");
        assert_eq!(pick(None, &["7.9.0", "7.14.0"]).unwrap(), "7.14.0");
        assert_eq!(pick(None, &["0.1.0"]), None);
        assert_eq!(pick(Some("10.0.1"), &["10.0.2"]), None);
    }

    #[test]
    fn each_version_of_rocm_comes_from_the_index_that_has_it() {
        let host =
            |version| Url::parse(&Wheel::rocm(None, version, None).unwrap().index).unwrap().authority().to_owned();
        let hosts = [None, Some("10.1.0a20260823"), Some("7.14.0"), Some("7.15.0a20260630")].map(host);
        assert_eq!(hosts, ["stable.repo.amd.com", "nightly.repo.amd.com", "repo.amd.com", "rocm.nightlies.amd.com"]);
    }
}
