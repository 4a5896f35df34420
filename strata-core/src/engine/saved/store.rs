//! The folder `conversation_dir`, in which an engine saves conversations and finds them again by itself.
//!
//! Several models and processes may share it. Each restores only its own files, but all count against its limit.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::file::{self, SavedFile};
use super::identity::{Bounds, Identity};
use crate::backend::Backend;
use crate::error::error;
use crate::files::scratch_path;
use crate::prefill::{Archive, Cache, Export, Prefix, Prompt};
use crate::{ErrorKind, Log, Result, os};

const EXTENSION: &str = "strata-kv";
/// Fewer tokens are not worth a file, or the reading of one.
const FEWEST_TOKENS: usize = 32;

#[derive(Clone, Copy)]
pub enum Occasion {
    /// The engine is idle, or a conversation must leave RAM. Either may happen after every turn.
    Routine,
    /// The engine closes or gives its VRAM back.
    Last,
}

impl Occasion {
    /// A file is written whole. To wait until it would grow by a share bounds the writes to a multiple of its size.
    fn fewest_new_tokens(self, tokens: usize) -> usize {
        match self {
            Self::Routine => FEWEST_TOKENS.max(tokens / 8),
            Self::Last => FEWEST_TOKENS.max(tokens / 64),
        }
    }
}

pub struct Store {
    folder: PathBuf,
    limit: u64,
    identity: Identity,
    bounds: Bounds,
    /// The files that this engine can restore.
    entries: Vec<(PathBuf, Prefix)>,
    log: Log,
}

impl Store {
    pub fn open(folder: &Path, limit: u64, identity: Identity, bounds: Bounds, log: Log) -> Result<Self> {
        let made = os::create_private_folder(folder);
        made.map_err(|cause| error!(Config, "conversation_dir: {}: {cause}", folder.display()))?;
        let mut store = Self { folder: folder.into(), limit, identity, bounds, entries: Vec::new(), log };
        store.make_room(0);
        for (path, _) in store.files().into_iter().filter(|(path, _)| is_whole(path)) {
            match SavedFile::open(&path, &store.identity, bounds) {
                Ok(file) => store.entries.extend(file.has_usable_state().then_some((path, file.prefix))),
                Err(cause) => store.log.debug(format_args!("skipping {cause}")),
            }
        }
        Ok(store)
    }

    /// Restores the file that has most of a prompt, if that is more than the `cached` tokens which RAM has.
    /// A file that fails is skipped, so an error is the backend's.
    pub fn restore_best(
        &mut self,
        cache: &mut Cache,
        backend: &mut dyn Backend,
        Prompt { scope, tokens, reusable, .. }: Prompt,
        cached: usize,
    ) -> Result<()> {
        let prompt = &tokens[..reusable];
        loop {
            let positions = self.entries.iter().map(|(_, prefix)| cache.resumable_from(prefix, scope, prompt));
            let best = positions.zip(0..).max().filter(|&(position, _)| position >= cached + FEWEST_TOKENS);
            let Some((_, index)) = best else { return Ok(()) };
            let path = &self.entries[index].0.clone();
            let restored = SavedFile::open(path, &self.identity, self.bounds)
                .and_then(|file| file.restore(cache, backend, self, cache.resumable_from(&file.prefix, scope, prompt)));
            match restored {
                Ok(_) => {
                    // The time only orders the files for eviction.
                    File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now())).ok();
                    return Ok(());
                }
                Err(cause) if cause.kind() == ErrorKind::File => {
                    if fs::remove_file(path).is_ok() {
                        self.log.warn(format_args!("{cause}; it is removed, and the prompt is read again"));
                    }
                    self.entries.retain(|(entry, _)| entry != path);
                }
                Err(cause) => return Err(cause),
            }
        }
    }

    /// Saves those of the conversations that have grown. A file that cannot be written is logged. An error of `go_on`
    /// ends the work.
    pub fn save_all<'a>(
        &mut self,
        exports: impl IntoIterator<Item = Export<'a>>,
        backend: &mut dyn Backend,
        occasion: Occasion,
        go_on: impl Fn() -> Result<()>,
    ) -> Result<()> {
        for export in exports {
            self.entries.retain(|(path, _)| path.exists());
            let tokens = export.prefix.tokens.len();
            let saved = self.entries.iter().map(|(_, prefix)| prefix.common_tokens(&export.prefix)).max();
            if tokens - saved.unwrap_or(0) >= occasion.fewest_new_tokens(tokens) {
                match self.save(&export, backend, &go_on) {
                    Err(cause) if cause.kind() == ErrorKind::File => {
                        self.log.warn(format_args!("a conversation of {tokens} tokens is not saved: {cause}"));
                    }
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    fn save(&mut self, export: &Export, backend: &mut dyn Backend, go_on: impl Fn() -> Result<()>) -> Result<()> {
        let bytes = file::most_bytes(&self.identity, &export.prefix);
        if bytes > self.limit {
            return Err(error!(File, "it takes {} MiB, more than conversation_dir_mib", bytes.div_ceil(1 << 20)));
        }
        // Its earlier turns go first if room is short, and else once it is whole.
        let is_earlier = |(_, prefix): &mut (PathBuf, Prefix)| prefix.is_continued_by(&export.prefix);
        if self.files().iter().map(|(_, file)| file.len()).sum::<u64>() + bytes > self.limit {
            self.entries.extract_if(.., is_earlier).for_each(|(path, _)| _ = fs::remove_file(path));
        }
        self.make_room(bytes);
        let path = self.folder.join(format!("{:016x}.{EXTENSION}", RandomState::new().hash_one(())));
        file::write(&path, &self.identity, export, backend, go_on)?;
        self.entries.extract_if(.., is_earlier).for_each(|(path, _)| _ = fs::remove_file(path));
        self.entries.push((path, export.prefix.clone()));
        Ok(())
    }

    /// Removes what killed writers left, and the least recently used files until so many more bytes fit.
    fn make_room(&mut self, bytes: u64) {
        let mut files = self.files();
        let is_abandoned =
            |path: &Path| !is_whole(path) && File::open(path).is_ok_and(|file| os::try_lock(&file).is_ok());
        files.retain(|(path, _)| !(is_abandoned(path) && fs::remove_file(path).is_ok()));
        files.sort_by_key(|(_, file)| file.modified().ok());
        let mut total = bytes + files.iter().map(|(_, file)| file.len()).sum::<u64>();
        for (path, file) in files {
            if total > self.limit && is_whole(&path) && fs::remove_file(&path).is_ok() {
                total -= file.len();
                self.entries.retain(|(entry, _)| *entry != path);
            }
        }
    }

    /// This user's saved conversations, and those being written. Nothing else in the folder is read or removed.
    fn files(&self) -> Vec<(PathBuf, Metadata)> {
        let is_scratch = |path: &Path| {
            let whole = path.with_extension("");
            is_whole(&whole) && scratch_path(&whole) == path
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let files = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
        files
            .filter(|(path, file)| file.is_file() && (is_whole(path) || is_scratch(path)) && os::is_own(path))
            .collect()
    }
}

impl Archive for Store {
    fn offer(&mut self, export: Export, backend: &mut dyn Backend) -> Result<()> {
        self.save_all([export], backend, Occasion::Routine, || Ok(()))
    }
}

fn is_whole(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}
