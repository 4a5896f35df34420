//! Files: the file cache, locks and ownership.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use memmap2::{Advice, Mmap};
use rustix::fs::{MemfdFlags, fadvise, memfd_create};

/// The system cuts a hint down to the disk's read-ahead size, which is seldom less than this.
const HINT_BYTES: u64 = 128 << 10;

/// Opens a file that many threads read at once, each with [`At`](crate::os::At).
pub fn open_model(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// The same file for one thread's many small reads. Those through a shared open file all contend for its count.
pub fn reopen(file: &File) -> Option<File> {
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

/// A file without a name, in RAM.
pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("strata", MemfdFlags::CLOEXEC)?.into())
}

pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(bytes, offset)
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    file.write_at(bytes, offset)
}

/// Linux drops cached pages as cheaply as it reads them, so everything is read through its cache.
pub fn read_unbuffered(_file: &File, _range: Range<u64>) -> Option<(u64, Mmap)> {
    None
}

/// Starts reading a range into the file cache. A hint that is refused only makes us slower.
pub fn will_read(file: &File, range: Range<u64>) {
    for start in range.clone().step_by(HINT_BYTES as usize) {
        let _ = fadvise(file, start, NonZero::new(HINT_BYTES.min(range.end - start)), rustix::fs::Advice::WillNeed);
    }
}

/// Brings a part of a mapping into RAM, and tells whether it can be touched.
pub fn populate(mapping: &Mmap, part: Range<usize>) -> bool {
    mapping.advise_range(Advice::PopulateRead, part.start, part.len()).is_ok()
}

/// A time that every write to a model moves, and that no program can set back.
pub fn change_time(metadata: &Metadata) -> i64 {
    metadata.ctime().wrapping_mul(1_000_000_000).wrapping_add(metadata.ctime_nsec())
}

/// Waits for a lock that lasts until the file is closed. It keeps out only those who ask for it.
pub fn lock(file: &File) -> io::Result<()> {
    file.lock()
}

/// Takes the lock of [`lock`] if it is free.
pub fn try_lock(file: &File) -> Result<(), TryLockError> {
    file.try_lock()
}

/// Renames a file over another, even one that is open or running.
pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)
}

/// The earlier versions of a file that [`replace`] had to leave beside it. Only Windows has any.
pub fn replaced(_: &Path) -> Vec<PathBuf> {
    Vec::new()
}

/// Opens a file for writing, or makes it. Only its owner can open it, at any moment.
pub fn open_private(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    file.set_permissions(Permissions::from_mode(0o600)).map(|()| file)
}

/// Makes a folder for private files, and those above it.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Whether a file belongs to this process's user.
pub fn is_own(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.uid() == rustix::process::geteuid().as_raw())
}
