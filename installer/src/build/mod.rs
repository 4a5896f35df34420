//! Builds the engine and its kernels. Each build is cached under a hash of what it is made from.

pub mod compiler;
pub mod engine;
pub mod kernels;
pub mod library;
pub mod package;
pub mod rtc;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::files;

static ARCHIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/source.tar"));

/// The project's source, and where cargo builds it.
struct Workspace {
    root: PathBuf,
    target: PathBuf,
    /// Whether this program was built in `target`. Most of the engine is then built already.
    is_own: bool,
}

/// The checkout that this program was built in, or else a copy of the source that stays where it is, as cargo needs.
fn workspace() -> Result<Workspace> {
    let program = std::env::current_exe()?;
    let is_cargos = |folder: &&Path| folder.join(".fingerprint").is_dir();
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().filter(|root| root.join("kernels").is_dir());
    // `cargo install` copies the program away from a build that is still of use, unless the checkout has moved on.
    let left_behind = || {
        let folder = Path::new(env!("OUT_DIR")).ancestors().nth(3).filter(|folder| folder.ends_with("release"));
        folder.filter(is_cargos).filter(|_| checkout.is_some_and(holds_own_source))
    };
    let target = program.parent().filter(is_cargos).or_else(left_behind).and_then(Path::parent);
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

fn holds_own_source(root: &Path) -> bool {
    let is_there = |mut entry: tar::Entry<_>| {
        let mut own = Vec::new();
        entry.read_to_end(&mut own).ok()?;
        Some(std::fs::read(root.join(entry.path().ok()?)).ok()? == own)
    };
    let mut archive = tar::Archive::new(ARCHIVE);
    archive.entries().is_ok_and(|mut entries| entries.all(|entry| entry.ok().and_then(is_there) == Some(true)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_checkout_that_has_changed_is_not_this_programs_source() {
        let checkout = tempfile::tempdir().unwrap();
        tar::Archive::new(super::ARCHIVE).unpack(&checkout).unwrap();
        assert!(super::holds_own_source(checkout.path()));
        std::fs::write(checkout.path().join("kernels/portable.h"), "").unwrap();
        assert!(!super::holds_own_source(checkout.path()));
    }
}
