//! Files: overlapped and unbuffered reads, locks and renaming.

use std::fs::{self, File, Metadata, TryLockError};
use std::ops::Range;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::os::windows::io::{AsRawHandle, HandleOrInvalid, HandleOrNull, OwnedHandle};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::time::Duration;
use std::{io, thread};

use memmap2::{Mmap, MmapMut, MmapOptions};
use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_HANDLE_EOF, ERROR_IO_PENDING, ERROR_LOCK_VIOLATION, ERROR_SHARING_VIOLATION,
    GENERIC_READ, WIN32_ERROR,
};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_NO_BUFFERING, FILE_FLAG_OVERLAPPED, FILE_SHARE_DELETE, FILE_SHARE_READ, LOCKFILE_EXCLUSIVE_LOCK,
    LOCKFILE_FAIL_IMMEDIATELY, LockFileEx, ReOpenFile, ReadFile,
};
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED, OVERLAPPED_0, OVERLAPPED_0_0};
use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
use windows_sys::Win32::System::Threading::{CreateEventW, GetCurrentProcess};

use super::limits::total_memory;

/// Others may read, rename or delete a model that is in use, but not write to it.
const NO_WRITERS: u32 = FILE_SHARE_READ | FILE_SHARE_DELETE;
/// An unbuffered read is of whole sectors, and none is larger.
const SECTOR: u64 = 4096;
/// A lock keeps everyone from its bytes, so it is on one that no file reaches.
const LOCKED_BYTE: u64 = 1 << 62;
/// A virus scanner holds a new file for a moment.
const RENAME_PAUSES_MS: [u64; 5] = [0, 10, 100, 400, 1500];

pub(super) fn has_code(cause: &io::Error, code: WIN32_ERROR) -> bool {
    cause.raw_os_error() == Some(code as i32)
}

/// Opens a file that many threads read at once, each with [`At`](crate::os::At). Unless it is overlapped, they take turns.
pub fn open_model(path: &Path) -> io::Result<File> {
    File::options().read(true).share_mode(NO_WRITERS).custom_flags(FILE_FLAG_OVERLAPPED).open(path)
}

/// Threads have nothing to gain from a handle of their own.
pub fn reopen(_file: &File) -> Option<File> {
    None
}

/// A file without a name. Windows keeps a temporary one in RAM while it can.
pub fn memory_file() -> io::Result<File> {
    tempfile::tempfile()
}

fn at(offset: u64) -> OVERLAPPED {
    let offset = OVERLAPPED_0_0 { Offset: offset as u32, OffsetHigh: (offset >> 32) as u32 };
    OVERLAPPED { Anonymous: OVERLAPPED_0 { Anonymous: offset }, ..Default::default() }
}

fn new_event() -> Option<OwnedHandle> {
    // SAFETY: no pointer is passed, and the new handle is ours to close.
    unsafe { HandleOrNull::from_raw_handle(CreateEventW(null(), 1, 0, null())) }.try_into().ok()
}

/// The standard library's positioned read aborts the process if it overlaps another.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    thread_local!(static DONE: Option<OwnedHandle> = new_event());
    let done = DONE.with(|done| done.as_ref().map(AsRawHandle::as_raw_handle)).ok_or(io::ErrorKind::OutOfMemory)?;
    let mut request = OVERLAPPED { hEvent: done, ..at(offset) };
    let (file, length) = (file.as_raw_handle(), bytes.len().min(1 << 30) as u32);
    let mut count = 0;
    // SAFETY: `bytes` and `request` outlive the read, which is waited for here.
    let is_read = unsafe {
        let has_begun = ReadFile(file, bytes.as_mut_ptr(), length, null_mut(), &mut request) != 0
            || has_code(&io::Error::last_os_error(), ERROR_IO_PENDING);
        has_begun && GetOverlappedResult(file, &request, &mut count, 1) != 0
    };
    match (!is_read).then(io::Error::last_os_error) {
        Some(cause) if !has_code(&cause, ERROR_HANDLE_EOF) => Err(cause),
        _ => Ok(count as usize),
    }
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    file.seek_write(bytes, offset)
}

/// The sectors of a range and where they start, if the file is so large that caching it would page other programs out.
pub fn read_unbuffered(file: &File, range: Range<u64>) -> Option<(u64, Mmap)> {
    (file.metadata().ok()?.len() > total_memory()? / 4).then(|| read_sectors(file, range))?
}

fn read_sectors(file: &File, range: Range<u64>) -> Option<(u64, Mmap)> {
    let flags = FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED;
    // SAFETY: the file is open, and the new handle is ours to close.
    let own =
        unsafe { HandleOrInvalid::from_raw_handle(ReOpenFile(file.as_raw_handle(), GENERIC_READ, NO_WRITERS, flags)) };
    let own = File::from(OwnedHandle::try_from(own).ok()?);
    let start = range.start / SECTOR * SECTOR;
    let mut sectors = MmapMut::map_anon((range.end.next_multiple_of(SECTOR) - start) as usize).ok()?;
    let count = read_at(&own, &mut sectors, start).ok()?;
    (start + count as u64 >= range.end).then_some((start, sectors.make_read_only().ok()?))
}

/// Starts reading a range into the file cache. A hint that is refused only makes us slower.
pub fn will_read(file: &File, range: Range<u64>) {
    let length = (range.end - range.start) as usize;
    // SAFETY: the mapping is never read.
    if let Ok(mapping) = unsafe { MmapOptions::new().offset(range.start).len(length).map(file) } {
        populate(&mapping, 0..mapping.len());
    }
}

/// Has a part of a mapping read in large pieces. It can always be touched, as a mapped file cannot shrink.
pub fn populate(mapping: &Mmap, part: Range<usize>) -> bool {
    let part = &mapping[part];
    let entry = WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: part.as_ptr().cast_mut().cast(), NumberOfBytes: part.len() };
    // SAFETY: this changes no contents.
    unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &entry, 0) };
    true
}

/// Nobody can write to a model that is open.
pub fn change_time(_metadata: &Metadata) -> i64 {
    0
}

fn lock_with(file: &File, flags: u32) -> io::Result<()> {
    // SAFETY: the file is not overlapped, so the request is not used after the call.
    let is_locked =
        unsafe { LockFileEx(file.as_raw_handle(), LOCKFILE_EXCLUSIVE_LOCK | flags, 0, 1, 0, &mut at(LOCKED_BYTE)) };
    if is_locked != 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Waits for a lock that lasts until the file is closed. It keeps out only those who ask for it.
pub fn lock(file: &File) -> io::Result<()> {
    lock_with(file, 0)
}

/// Takes the lock of [`lock`] if it is free.
pub fn try_lock(file: &File) -> Result<(), TryLockError> {
    lock_with(file, LOCKFILE_FAIL_IMMEDIATELY).map_err(|cause| match has_code(&cause, ERROR_LOCK_VIOLATION) {
        true => TryLockError::WouldBlock,
        false => TryLockError::Error(cause),
    })
}

/// Renames a file over another, even one that is open or running.
pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
    remove_replaced(to);
    let mut outcome = Ok(());
    for pause in RENAME_PAUSES_MS {
        thread::sleep(Duration::from_millis(pause));
        outcome = fs::rename(from, to).or_else(|cause| if to.is_file() { move_aside(from, to) } else { Err(cause) });
        let is_held = |cause| has_code(cause, ERROR_SHARING_VIOLATION) || has_code(cause, ERROR_ACCESS_DENIED);
        if !outcome.as_ref().is_err_and(is_held) {
            break;
        }
    }
    outcome
}

fn replaced_prefix(path: &Path) -> String {
    format!("{}.strata-old-", path.file_name().unwrap_or_default().display())
}

/// A file that is running or mapped can be renamed, but neither replaced nor removed.
fn move_aside(from: &Path, to: &Path) -> io::Result<()> {
    from.symlink_metadata()?;
    let aside = to.with_file_name(format!("{}{:08x}", replaced_prefix(to), fastrand::u32(..)));
    fs::rename(to, &aside)?;
    fs::rename(from, to).inspect_err(|_| _ = fs::rename(&aside, to))?;
    fs::remove_file(aside).ok();
    Ok(())
}

/// The earlier versions of a file that [`replace`] had to leave beside it, as they were in use.
pub fn replaced(path: &Path) -> Vec<PathBuf> {
    let prefix = replaced_prefix(path);
    let names = fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten().map(|file| file.file_name());
    names.filter(|name| name.to_string_lossy().starts_with(&prefix)).map(|name| path.with_file_name(name)).collect()
}

/// Removes those that are no longer in use.
fn remove_replaced(path: &Path) {
    for old in replaced(path).into_iter().filter(|_| path.exists()) {
        fs::remove_file(old).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unbuffered_read_gives_the_sectors_around_any_range_of_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let bytes = Vec::from_iter((0..20_000).map(|at| (at % 251) as u8));
        fs::write(&path, &bytes).unwrap();
        let file = open_model(&path).unwrap();
        for range in [0..4096, 5000..5001, 4097..20_000] {
            let (start, sectors) = read_sectors(&file, range.clone()).unwrap();
            assert_eq!(sectors[..(range.end - start) as usize], bytes[start as usize..range.end as usize]);
            assert!(start <= range.start);
        }
        assert!(read_sectors(&file, 19_000..20_001).is_none() && read_unbuffered(&file, 0..1).is_none());
    }

    #[test]
    fn nobody_can_write_to_a_model_that_is_open() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        fs::write(&path, "weights").unwrap();
        let _file = open_model(&path).unwrap();
        assert!(has_code(&fs::write(&path, "other").unwrap_err(), ERROR_SHARING_VIOLATION));
    }
}
