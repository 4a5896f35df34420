//! Paths as Strata reads them, and writing a file without harm: never over an input, never in part, and one writer at
//! a time.
//!
//! A program that saves logits, a converted model or a tuning table calls [`check_output`] with its [`input_files`], and
//! then writes through a [`NewFile`].

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use same_file::Handle;

pub use crate::config::read_run_config;
use crate::error::{ensure, error};
use crate::gguf::Gguf;
pub use crate::input::{read_text, read_text_from};
use crate::os::{self, link_chain};
pub use crate::os::{default_prefix, expand_home, lock, replace, replaced, try_lock};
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
        (Ok(one), Ok(other)) => {
            one.is_file() && other.is_file() && same_file::is_same_file(first, second).unwrap_or(false)
        }
        (Err(_), Err(_)) => os::is_same_name(&follow_links(first), &follow_links(second)),
        _ => false,
    }
}

/// Where a path leads, even if nothing is there yet.
pub fn follow_links(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let end = link_chain(&path).last().unwrap_or(path);
    let in_real_folder = || Some(dunce::canonicalize(end.parent()?).ok()?.join(end.file_name()?));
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
        Self::create_with(path, |path| File::options().write(true).create(true).truncate(false).open(path), on_wait)
    }

    /// A file that only its owner can open, at any moment.
    pub(crate) fn create_private(path: &Path) -> Result<Self> {
        Self::create_with(path, os::open_private, || ())
    }

    fn create_with(path: &Path, open: Open, on_wait: impl Fn()) -> Result<Self> {
        let name = path.display();
        let is_special = path.metadata().is_ok_and(|present| !present.is_file());
        ensure!(!is_special, File, "{name} is not a regular file; give the path of a file to write");
        let scratch = scratch_path(path);
        let file = lock_empty(&scratch, open, on_wait).map_err(|cause| error!(File, "{name}: {cause}"))?;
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
        let renamed = self.file.sync_all().and_then(|()| replace(&self.scratch, &self.path));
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

type Open = fn(&Path) -> io::Result<File>;

fn lock_empty(path: &Path, open: Open, on_wait: impl Fn()) -> io::Result<File> {
    loop {
        if path.is_symlink() {
            fs::remove_file(path)?;
        }
        let file = open(path)?;
        // Some network drives have no locks, and are written to all the same.
        if let Err(TryLockError::WouldBlock) = try_lock(&file) {
            on_wait();
            lock(&file)?;
        }
        // The writer before may have renamed or removed the file that was opened here.
        if is_named(&file, path) {
            return file.set_len(0).map(|()| file);
        }
    }
}

fn is_named(file: &File, path: &Path) -> bool {
    let open = file.try_clone().and_then(Handle::from_file);
    !path.is_symlink() && matches!((open, Handle::from_path(path)), (Ok(open), Ok(named)) if open == named)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::thread;

    use super::*;

    #[test]
    fn a_file_is_the_same_through_any_link_and_before_it_exists() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        ["file", "other"].iter().for_each(|name| fs::write(at(name), "").unwrap());
        fs::hard_link(at("file"), at("hard")).unwrap();
        let is_same = |first, second| is_same_file(&at(first), &at(second));
        assert!(is_same("file", "hard") && is_same("absent", "./absent"));
        assert!(!is_same("file", "other") && !is_same("absent", "missing"));
        #[cfg(unix)]
        {
            for (link, target) in [("soft", "file"), ("here", "."), ("dangling", "absent")] {
                std::os::unix::fs::symlink(target, at(link)).unwrap();
            }
            assert!(is_same("soft", "here/file") && is_same("absent", "here/dangling"));
            assert!(!is_same("/dev/null", "/dev/null"));
        }
        #[cfg(windows)]
        assert!(is_same("file", "FILE") && is_same("absent", "ABSENT"));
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
