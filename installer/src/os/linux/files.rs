//! Files: modes, links, locks and disks.

use std::env;
use std::fs::{Metadata, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
pub use fs_err::os::unix::fs::symlink;
use rustix::fs::{Access, FsWord, access, statfs, statvfs};

/// What `statfs` calls FAT32.
const FAT: FsWord = 0x4d44;

/// A path without what a shell has added to it.
pub fn as_typed(path: &Path) -> &Path {
    path
}

/// Whether a file can have this name, which holds no slash.
pub fn is_file_name(_name: &str) -> bool {
    true
}

/// Whether a path is absolute and free of all that a shell or a makefile reads as syntax.
pub fn is_plain(path: &Path) -> bool {
    let is_safe = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    path.is_absolute() && path.as_os_str().as_encoded_bytes().iter().all(is_safe)
}

/// A place for temporary files whose path [`is_plain`].
pub fn plain_temp_folder() -> PathBuf {
    Some(env::temp_dir()).filter(|folder| is_plain(folder) && folder.is_dir()).unwrap_or("/tmp".into())
}

/// Whether a file has all these bits of a mode.
pub fn has_mode(file: &Metadata, bits: u32) -> bool {
    file.mode() & bits == bits
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Opens `to` to just those who can open `from`.
pub fn copy_access(from: &Path, to: &Path) -> io::Result<()> {
    let mode = fs::metadata(from)?.mode() & 0o777;
    // Drives such as exFAT have no modes, which matters only for a private file.
    set_mode(to, mode).or_else(|cause| (mode & 0o004 != 0).then_some(()).ok_or(cause))
}

/// Lets a file grow without taking room for its zeros, as every file here does.
pub fn make_sparse(_file: &fs::File) {}

/// The numbers of a file's or a folder's disk, and of it on that disk.
pub fn disk_and_inode(path: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

/// The bytes that this user may still write to a folder's disk.
pub fn free_bytes(folder: &Path) -> Option<u64> {
    // Some network drives do not know their size.
    statvfs(folder).ok().filter(|disk| disk.f_blocks > 0).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

pub fn is_on_fat32(folder: &Path) -> bool {
    statfs(folder).is_ok_and(|disk| disk.f_type == FAT)
}

/// Whether a file can be made in `folder`, or else a folder.
pub fn check_writable(folder: &Path, _is_for_file: bool) -> io::Result<()> {
    Ok(access(folder, Access::WRITE_OK | Access::EXEC_OK)?)
}

/// Locks a folder until the result is closed. On a drive that has no locks at all, it does not.
pub fn lock_folder(folder: &Path, lock_file: &Path, on_wait: impl Fn()) -> io::Result<std::fs::File> {
    let take = |file: &std::fs::File| match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            on_wait();
            file.lock().is_ok()
        }
        outcome => outcome.is_ok(),
    };
    let own = fs::File::open(folder)?.into();
    if take(&own) {
        return Ok(own);
    }
    // NFS locks only what is open for writing.
    let file = fs::OpenOptions::new().create(true).append(true).open(lock_file)?.into();
    take(&file);
    Ok(file)
}

/// Whether a running program keeps this file from being removed.
pub fn is_in_use(_path: &Path) -> bool {
    false
}

/// Removes this program's own file, so that `prefix` can go too.
pub fn remove_own_program(path: &Path, _prefix: &Path) -> io::Result<()> {
    fs::remove_file(path)
}
