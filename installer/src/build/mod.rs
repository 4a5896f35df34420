//! Builds the engine and its kernels. Each build is cached under a hash of what it is made from.

pub mod compiler;
pub mod engine;
pub mod kernels;
pub mod library;
pub mod package;
pub mod rtc;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::files;

static ARCHIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/source.tar"));

/// The project's source, and where cargo builds it.
struct Workspace {
    root: PathBuf,
    target: PathBuf,
    /// Whether this program runs from `target`. Most of the engine is then built already.
    is_own: bool,
}

/// The checkout that this program runs from, or else a copy of the source that stays where it is, as cargo needs.
fn workspace() -> Result<Workspace> {
    let program = std::env::current_exe()?;
    let target = program.parent().filter(|folder| folder.join(".fingerprint").is_dir()).and_then(Path::parent);
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().filter(|root| root.join("kernels").is_dir());
    if let (Some(target), Some(root)) = (target, checkout) {
        return Ok(Workspace { root: root.into(), target: target.into(), is_own: true });
    }
    let root = files::cache()?.join("source").join(files::cache_key([ARCHIVE]));
    let mut archive = tar::Archive::new(ARCHIVE);
    // With the archive's fixed dates, cargo would take an older version's build for this one's.
    archive.set_preserve_mtime(false);
    files::make_once(&root, |folder| Ok(archive.unpack(folder)?))?;
    let target = files::variable("CARGO_TARGET_DIR").map_or(files::cache()?.join("target"), PathBuf::from);
    Ok(Workspace { root, target, is_own: false })
}
