//! Writing so that an interruption breaks nothing: everything is made under a scratch name and published by rename.

use std::env;
use std::ffi::OsString;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;
use fs_err as fs;
use sha2::{Digest, Sha256};
use strata_core::files::{NewFile, expand_home, scratch_path};
use walkdir::WalkDir;

use crate::error::{refusal, require};
use crate::os;
use crate::progress::{Audience, Progress, size};

/// The longest text that setup reads is `/proc/cpuinfo`, with 2 kB for each thread.
const MAX_TEXT_BYTES: u64 = 16 << 20;
/// A file this small is hashed in a moment.
const QUIET_BYTES: u64 = 1 << 30;
/// The largest file that FAT32 holds.
const LARGEST_ON_FAT: u64 = u32::MAX as u64;

/// An environment variable that is set and not empty.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

pub fn text_variable(name: &str) -> Option<String> {
    variable(name).map(|value| value.to_string_lossy().trim().to_owned())
}

pub fn no_home() -> anyhow::Error {
    refusal!("there is no home folder\nhint: set {}", os::HOME_VARIABLE)
}

/// The folder under which programs keep what they can fetch or build again.
pub fn user_cache() -> Result<PathBuf> {
    Ok(etcetera::choose_base_strategy().map_err(|_| no_home())?.cache_dir())
}

/// Where setup keeps builds, compilers and converted models, which all installs share.
pub fn cache() -> Result<PathBuf> {
    Ok(typed_path(&user_cache()?)?.join(os::CACHE))
}

/// Where it unpacks its own copies of NVRTC and ROCm.
pub fn toolchains() -> Result<PathBuf> {
    Ok(cache()?.join("toolchains"))
}

/// Where the Hugging Face hub's own clients keep their token and their cache, which is `~/.cache` on Windows too.
pub fn hub_home() -> Result<PathBuf> {
    let usual = || Ok(join(&Xdg::new().map_err(|_| no_home())?.cache_dir(), "huggingface"));
    variable("HF_HOME").map_or_else(usual, |home| typed_path(home.as_ref()))
}

pub fn download_folder() -> Result<PathBuf> {
    let named = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    named.map_or_else(|| Ok(hub_home()?.join("hub")), |cache| typed_path(cache.as_ref()))
}

/// A path for the run config, which can hold only text.
pub fn path_text(path: &Path) -> Result<String> {
    path.to_str().map(str::to_owned).ok_or_else(|| refusal!("the path {} is not UTF-8", path.display()))
}

/// A path as the user typed it, made absolute.
pub fn typed_path(path: &Path) -> Result<PathBuf> {
    Ok(dunce::simplified(&std::path::absolute(expand_home(os::as_typed(path)))?).components().collect())
}

/// The path of a name with slashes, as the system writes it.
pub fn join(folder: &Path, name: &str) -> PathBuf {
    folder.join(name).components().collect()
}

/// A relative path with slashes, as records and the hub write it on every system.
pub fn slashed(path: &Path) -> String {
    Vec::from_iter(path.iter().map(|part| part.to_string_lossy())).join("/")
}

/// A path with its links followed, if there is something there.
pub fn real_path(path: &Path) -> PathBuf {
    dunce::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

pub fn read_text(path: &Path) -> Result<String> {
    strata_core::files::read_text(path, MAX_TEXT_BYTES).map_err(|cause| refusal!("{}: {cause}", path.display()))
}

/// The entries of a folder in order, or none if it cannot be read.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The files and links below `folder`, in order and relative to it.
pub fn walk(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(|entry| entry.relative_path().to_owned()).collect()
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn create_parent(path: &Path) -> Result<()> {
    Ok(path.parent().map_or(Ok(()), fs::create_dir_all)?)
}

/// Removes a file, link or folder, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        // It follows no link, and is how Windows removes one to a folder.
        Ok(_) if path.is_dir() => Ok(fs::remove_dir_all(path)?),
        Ok(_) => Ok(fs::remove_file(path)?),
        Err(_) => Ok(()),
    }
}

/// Renames a file over another, even one that is open or running.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    strata_core::files::replace(from, to)
        .with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))
}

/// Copies a file's bytes to the disk, and nothing else: neither its read-only flag nor Windows's mark of the web.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = BufReader::with_capacity(1 << 20, fs::File::open(from)?);
    let mut copy = fs::File::create(to)?;
    io::copy(&mut source, &mut copy)?;
    Ok(copy.sync_all()?)
}

/// Has `make` create a file, link or folder under a scratch name, which then takes the place of `path`.
/// The scratch name is fixed, so a rerun clears what a killed run left; two writers of one path need a [`lock`].
pub fn publish(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let scratch = scratch_path(path);
    create_parent(path)?;
    remove(&scratch)?;
    let outcome = make(&scratch).and_then(|()| {
        if scratch.is_file() && !scratch.is_symlink() {
            fs::OpenOptions::new().write(true).open(&scratch)?.sync_all()?;
        }
        rename(&scratch, path)
    });
    remove(&scratch).and(outcome)
}

/// [`publish`] for a file that `make` writes in place. Writers of one path take turns.
pub fn publish_file(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    create_parent(path)?;
    let file = NewFile::create(path, || announce_wait(path))?;
    make(file.scratch())?;
    Ok(file.publish()?)
}

fn announce_wait(path: &Path) {
    eprintln!("Waiting for another strata-setup to finish with {}", path.display());
}

/// Has `make` fill the folder `path`, unless an earlier or a concurrent run has.
pub fn make_once(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let _lock = lock(path.parent().unwrap_or(path))?;
    if path.exists() {
        return Ok(());
    }
    publish(path, |scratch| {
        fs::create_dir(scratch)?;
        make(scratch)
    })
}

/// A temporary folder whose path CMake and nvcc can take.
pub fn plain_scratch() -> Result<tempfile::TempDir> {
    let scratch = tempfile::Builder::new().prefix("strata-").tempdir_in(os::plain_temp_folder());
    let variable = os::TEMP_VARIABLES[0];
    scratch
        .map_err(|cause| refusal!("{cause}\nhint: set {variable} to a folder with a plain path that can be written to"))
}

/// Makes `path` hold `bytes` for all to read, and leaves it untouched if it does.
pub fn put(path: &Path, bytes: &[u8]) -> Result<()> {
    let is_readable = path.metadata().is_ok_and(|file| os::has_mode(&file, 0o644));
    if is_readable && fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    publish_file(path, |scratch| {
        // Drives such as exFAT have no modes.
        os::set_mode(scratch, 0o644).ok();
        Ok(fs::write(scratch, bytes)?)
    })
}

/// Gives a file of the user's other bytes. It stays as private as it is, and a link to it stays a link.
pub fn rewrite(path: &Path, bytes: &[u8]) -> Result<()> {
    let path = real_path(path);
    publish_file(&path, |scratch| {
        let mut file = fs::File::create(scratch)?;
        os::copy_access(&path, scratch)?;
        Ok(file.write_all(bytes)?)
    })
}

/// Makes `path` a symbolic link to `target`.
pub fn put_link(path: &Path, target: &Path) -> Result<()> {
    publish(path, |scratch| Ok(os::symlink(target, scratch)?))
}

/// Gives `take` everything that `reader` holds, piece by piece.
pub fn drain(mut reader: impl Read, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 18];
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(()),
            count => take(&buffer[..count]),
        }
    }
}

/// [`drain`] for a file of `total` bytes that is being checked, which shows its progress if that takes long.
pub fn drain_showing(reader: impl Read, total: u64, name: &str, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut progress = (total > QUIET_BYTES).then(|| Progress::new(Audience::Person, "Checking", name));
    let mut done = 0;
    drain(reader, |bytes| {
        take(bytes);
        done += bytes.len() as u64;
        progress.iter_mut().for_each(|progress| progress.bytes(done, total));
    })
}

pub fn sha256(path: &Path) -> Result<String> {
    let mut hasher = Sha256::new();
    drain(fs::File::open(path)?, |bytes| hasher.update(bytes))?;
    Ok(hex::encode(hasher.finalize()))
}

/// A short name for a list of inputs, under which their result is cached.
pub fn cache_key<T: AsRef<[u8]>>(inputs: impl IntoIterator<Item = T>) -> String {
    let hasher = inputs.into_iter().fold(Sha256::new(), |hasher, input| hasher.chain_update(Sha256::digest(input)));
    hex::encode(&hasher.finalize()[..8])
}

/// `path`, or the nearest folder above it that exists.
fn nearest_folder(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| folder.is_dir())
}

/// The bytes free on the disk that holds `path`, or will hold it.
pub fn free_bytes(path: &Path) -> Option<u64> {
    os::free_bytes(nearest_folder(path)?)
}

pub fn require_space(path: &Path, bytes: u64) -> Result<()> {
    let Some(free) = free_bytes(path).filter(|&free| free < bytes) else { return Ok(()) };
    let hint = "make room and run this again; what is done so far is kept";
    Err(refusal!("{} needs {}, but its disk has {} free\nhint: {hint}", path.display(), size(bytes), size(free)))
}

/// A file that is to be written, with its size and the bytes that it still lacks.
pub struct Growth {
    pub path: PathBuf,
    pub size: u64,
    pub missing: u64,
}

/// Refuses to start on files that their disks cannot take, all together.
pub fn require_room(files: &[Growth]) -> Result<()> {
    let disk = |file: &Growth| Some(os::disk_and_inode(nearest_folder(&file.path)?).ok()?.0);
    for file @ Growth { path, .. } in files.iter().filter(|file| file.missing > 0) {
        require_writable_beside(path)?;
        let fits = file.size <= LARGEST_ON_FAT || !nearest_folder(path).is_some_and(os::is_on_fat32);
        require!(
            fits,
            "{} will have {}, but its disk is FAT32, whose files end at 4 GiB",
            path.display(),
            size(file.size)
        );
        let together = files.iter().filter(|other| disk(other) == disk(file)).map(|other| other.missing);
        require_space(path, together.fold(0, u64::saturating_add))?;
    }
    Ok(())
}

/// [`require_writable`] for the folder of a file that is to be written.
pub fn require_writable_beside(file: &Path) -> Result<()> {
    require!(!file.is_dir(), "{} is not a regular file; give the path of a file to write", file.display());
    require_writable(file.parent().unwrap_or(file))
}

/// Refuses a folder in which no file could be made, and makes nothing itself.
pub fn require_writable(folder: &Path) -> Result<()> {
    let present = folder.ancestors().find(|above| above.symlink_metadata().is_ok());
    let present =
        present.ok_or_else(|| refusal!("nothing can be written to {}: its drive is not there", folder.display()))?;
    let fault = match os::check_writable(present, present == folder) {
        _ if !present.exists() => "is a link that leads nowhere".into(),
        _ if !present.is_dir() => "is no folder".into(),
        Err(cause) => format!("refuses it: {cause}"),
        Ok(()) => return Ok(()),
    };
    Err(refusal!("nothing can be written to {}: {} {fault}", folder.display(), present.display()))
}

/// Creates `folder`, and keeps other setups away from it until the result is dropped or the process ends.
pub fn lock(folder: &Path) -> Result<std::fs::File> {
    fs::create_dir_all(folder)?;
    let lock = os::lock_folder(folder, &folder.join(".strata-lock"), || announce_wait(folder));
    lock.with_context(|| format!("cannot lock {}", folder.display()))
}
