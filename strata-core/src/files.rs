//! Paths as Strata reads them, and writing a file without harm: never over an input, never in part, and one writer at
//! a time.
//!
//! A program that saves logits, a converted model or a tuning table calls [`check_output`] with its [`input_files`], and
//! then writes through a [`NewFile`].

use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::error::{ensure, error};
use crate::gguf::Gguf;
use crate::os::link_chain;
pub use crate::os::{default_prefix, expand_home, read_text};
use crate::{Config, Result};

/// What a file is called until it is whole.
pub fn scratch_path(path: &Path) -> PathBuf {
    path.with_added_extension("strata-new")
}

/// The files that an engine with this config reads.
pub fn input_files(config: &Config) -> Result<Vec<PathBuf>> {
    let settings = config.resolve()?;
    let mut files = Vec::from_iter(config.path().map(Path::to_owned));
    for model in [settings.model, settings.mtp, settings.mmproj].into_iter().flatten() {
        // Whoever needs a model that does not open says why.
        if let Ok(gguf) = Gguf::open(&model) {
            files.extend(gguf.snapshots().iter().map(|file| file.shard.path.clone()));
        }
        files.push(model);
    }
    files.extend(settings.lora.into_iter().chain(settings.chat_template));
    files.extend([settings.expert_profile, settings.gemm_tuning, settings.rocblas_tuning].into_iter().flatten());
    Ok(files)
}

/// Refuses an output that is one of `inputs`, under whatever name.
pub fn check_output(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let Some(input) = inputs.iter().find(|input| is_same_file(output, input)) else { return Ok(()) };
    let [output, input] = [output, input].map(Path::display);
    Err(error!(InvalidInput, "the output {output} would overwrite the input {input}; choose another path"))
}

/// Whether two paths lead to one regular file, or would once it is made. Devices and pipes can be shared.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    match (first.metadata(), second.metadata()) {
        (Ok(first), Ok(second)) => first.is_file() && is_same_inode(&first, &second),
        (Err(_), Err(_)) => follow_links(first) == follow_links(second),
        _ => false,
    }
}

fn is_same_inode(first: &Metadata, second: &Metadata) -> bool {
    first.dev() == second.dev() && first.ino() == second.ino()
}

/// Where a path leads, even if nothing is there yet.
pub fn follow_links(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let end = link_chain(&path).last().unwrap_or(path);
    let in_real_folder = || Some(end.parent()?.canonicalize().ok()?.join(end.file_name()?));
    in_real_folder().unwrap_or(end)
}

/// A file that takes the place of `path` once it is whole, and is removed if it is dropped before.
///
/// The scratch name is fixed, so that a rerun reuses what a killed run left, and writers take turns by locking it.
pub struct NewFile {
    path: PathBuf,
    scratch: PathBuf,
    file: File,
}

impl NewFile {
    /// Calls `on_wait` and waits if another process is writing the same path.
    pub fn create(path: &Path, on_wait: impl Fn()) -> Result<Self> {
        Self::create_with_mode(path, 0o666, on_wait)
    }

    /// A file that only its owner can open, at any moment.
    pub(crate) fn create_private(path: &Path) -> Result<Self> {
        let new = Self::create_with_mode(path, 0o600, || ())?;
        let restricted = new.file.set_permissions(Permissions::from_mode(0o600));
        restricted.map(|()| new).map_err(|cause| error!(File, "{}: {cause}", path.display()))
    }

    fn create_with_mode(path: &Path, mode: u32, on_wait: impl Fn()) -> Result<Self> {
        let name = path.display();
        let is_special = path.metadata().is_ok_and(|present| !present.is_file());
        ensure!(!is_special, File, "{name} is not a regular file; give the path of a file to write");
        let scratch = scratch_path(path);
        let file = lock_empty(&scratch, mode, on_wait).map_err(|cause| error!(File, "{name}: {cause}"))?;
        Ok(Self { path: path.to_owned(), scratch, file })
    }

    /// Where to write.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// Puts the file in its place.
    pub fn publish(self) -> Result<()> {
        let renamed = self.file.sync_all().and_then(|()| fs::rename(&self.scratch, &self.path));
        renamed.map_err(|cause| error!(File, "{}: {cause}", self.path.display()))
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        // After a rename the name may be the next writer's.
        if is_named(&self.file, &self.scratch) {
            fs::remove_file(&self.scratch).ok();
        }
    }
}

fn lock_empty(path: &Path, mode: u32, on_wait: impl Fn()) -> io::Result<File> {
    loop {
        if path.is_symlink() {
            fs::remove_file(path)?;
        }
        let file = File::options().write(true).create(true).truncate(false).mode(mode).open(path)?;
        // Some network drives have no locks, and are written to all the same.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            on_wait();
            file.lock()?;
        }
        // The writer before may have renamed or removed the file that was opened here.
        if is_named(&file, path) {
            return file.set_len(0).map(|()| file);
        }
    }
}

fn is_named(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.symlink_metadata()), (Ok(open), Ok(named)) if is_same_inode(&open, &named))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::sync::mpsc::channel;
    use std::thread;

    use super::*;

    #[test]
    fn a_file_is_the_same_through_any_link_and_before_it_exists() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        ["file", "other"].iter().for_each(|name| fs::write(at(name), "").unwrap());
        fs::hard_link(at("file"), at("hard")).unwrap();
        for (link, target) in [("soft", "file"), ("here", "."), ("dangling", "absent")] {
            symlink(target, at(link)).unwrap();
        }
        for (first, second, is_same) in [
            ("file", "hard", true),
            ("soft", "here/file", true),
            ("absent", "here/dangling", true),
            ("file", "other", false),
            ("absent", "missing", false),
            ("/dev/null", "/dev/null", false),
        ] {
            assert_eq!(is_same_file(&at(first), &at(second)), is_same, "{first} and {second}");
        }
    }

    #[test]
    fn writers_take_turns_and_only_whole_files_appear() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(folder.path().join("out.strata-new"), "what a killed writer left").unwrap();
        let first = NewFile::create(&path, || panic!("nobody holds it")).unwrap();
        fs::write(first.scratch(), "first").unwrap();
        let (tell, waits) = channel();
        let second = thread::scope(|scope| {
            let second = scope.spawn(|| NewFile::create(&path, || tell.send(()).unwrap()).unwrap());
            waits.recv().unwrap();
            assert!(!path.exists());
            first.publish().unwrap();
            second.join().unwrap()
        });
        fs::write(second.scratch(), "never finished").unwrap();
        drop(second);
        assert_eq!(fs::read(&path).unwrap(), b"first");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert!(NewFile::create(folder.path(), || ()).is_err());
    }
}
