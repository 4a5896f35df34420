//! Files: names, access lists, locks, disks and running programs.

use std::fs::{File, Metadata};
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::time::Duration;
use std::{env, io, thread};

use fs_err as fs;
/// It takes developer mode or an administrator, so whoever calls it has another way too.
pub use fs_err::os::windows::fs::symlink_file as symlink;
use winapi_util::Handle;
use windows_sys::Win32::Foundation::ERROR_SHARING_VIOLATION;
use windows_sys::Win32::Security::{DACL_SECURITY_INFORMATION, GetFileSecurityW, SetFileSecurityW};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_ADD_FILE, FILE_ADD_SUBDIRECTORY, FILE_FLAG_BACKUP_SEMANTICS, FILE_FLAG_DELETE_ON_CLOSE, GetDiskFreeSpaceExW,
    GetVolumeInformationByHandleW,
};
use windows_sys::Win32::System::IO::DeviceIoControl;
use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

const DEVICES: [&str; 6] = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"];
const LOCK_PAUSE: Duration = Duration::from_millis(100);
/// A file that is being deleted refuses access for a moment, and one that is not ours does so for ever.
const REFUSALS_TO_OUTLAST: usize = 20;

/// A path without what a shell has added to it. Windows PowerShell hands `'C:\My models\'` on as `C:\My models"`.
pub fn as_typed(path: &Path) -> &Path {
    path.to_str().map_or(path, |text| text.trim_matches('"').as_ref())
}

/// Whether a file can have this name, which holds no slash.
pub fn is_file_name(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or(name).trim_end().to_uppercase();
    let number = stem.strip_prefix("COM").or(stem.strip_prefix("LPT"));
    let is_port = number.is_some_and(|number| number.chars().count() == 1 && number.starts_with(char::is_numeric));
    let is_device = is_port || DEVICES.contains(&&*stem);
    !is_device && !name.contains(['<', '>', ':', '"', '\\', '|', '?', '*']) && !name.ends_with(['.', ' '])
}

/// No compiler here hands a path to a shell or a makefile.
pub fn is_plain(path: &Path) -> bool {
    path.is_absolute()
}

/// A place for temporary files whose path [`is_plain`].
pub fn plain_temp_folder() -> PathBuf {
    env::temp_dir()
}

/// Files have no modes: a name says whether one runs, and its folder who may read it.
pub fn has_mode(_file: &Metadata, _bits: u32) -> bool {
    true
}

pub fn set_mode(_path: &Path, _mode: u32) -> io::Result<()> {
    Ok(())
}

/// For a call of Windows's own, which takes a long path only in its verbatim form.
fn wide(path: &Path) -> Vec<u16> {
    path.canonicalize().as_deref().unwrap_or(path).as_os_str().encode_wide().chain([0]).collect()
}

/// Opens `to` to just those who can open `from`.
pub fn copy_access(from: &Path, to: &Path) -> io::Result<()> {
    // An access list has at most 64 KiB.
    let mut descriptor = vec![0_u64; 1 << 14];
    let (bytes, descriptor) = (size_of_val(&*descriptor) as u32, descriptor.as_mut_ptr().cast());
    // SAFETY: the paths end in a zero, and the descriptor has the room that is claimed.
    let is_refused = unsafe {
        // Drives such as exFAT have no lists.
        GetFileSecurityW(wide(from).as_ptr(), DACL_SECURITY_INFORMATION, descriptor, bytes, &mut 0) != 0
            && SetFileSecurityW(wide(to).as_ptr(), DACL_SECURITY_INFORMATION, descriptor) == 0
    };
    let cause = is_refused.then(io::Error::last_os_error);
    // Nor need a network drive let a user change them.
    cause.filter(|cause| cause.kind() != io::ErrorKind::Unsupported).map_or(Ok(()), Err)
}

/// Lets a file grow without taking room for its zeros, on a drive that can do that.
pub fn make_sparse(file: &fs::File) {
    // SAFETY: the file is open and not overlapped, and the request has no buffers.
    unsafe { DeviceIoControl(file.as_raw_handle(), FSCTL_SET_SPARSE, null(), 0, null_mut(), 0, &mut 0, null_mut()) };
}

/// The numbers of a file's or a folder's disk, and of it on that disk.
pub fn disk_and_inode(path: &Path) -> io::Result<(u64, u64)> {
    let file = winapi_util::file::information(Handle::from_path_any(path)?)?;
    Ok((file.volume_serial_number(), file.file_index()))
}

/// The bytes that this user may still write to a folder's disk.
pub fn free_bytes(folder: &Path) -> Option<u64> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the path ends in a zero, and the other pointers are to locals or null.
    let is_known = unsafe { GetDiskFreeSpaceExW(wide(folder).as_ptr(), &mut free, &mut total, null_mut()) } != 0;
    // Some network drives do not know their size.
    (is_known && total > 0).then_some(free)
}

pub fn is_on_fat32(folder: &Path) -> bool {
    let Ok(folder) = Handle::from_path_any(folder) else { return false };
    let mut name = [0; 32];
    // SAFETY: the folder is open, the name has the room that is claimed, and all else may be null.
    unsafe {
        let (folder, none) = (folder.as_raw_handle(), null_mut());
        GetVolumeInformationByHandleW(folder, null_mut(), 0, none, none, none, name.as_mut_ptr(), name.len() as u32)
    };
    String::from_utf16_lossy(&name).starts_with("FAT")
}

/// Whether a file can be made in `folder`, or else a folder. The root of `C:` takes only folders.
pub fn check_writable(folder: &Path, is_for_file: bool) -> io::Result<()> {
    let right = if is_for_file { FILE_ADD_FILE } else { FILE_ADD_SUBDIRECTORY };
    File::options().access_mode(right).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(folder).map(drop)
}

fn is_held(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32)
}

/// Locks a folder until the result is closed, by a file that only one process can open and that goes with it.
pub fn lock_folder(_folder: &Path, lock_file: &Path, on_wait: impl Fn()) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    let mut on_wait = Some(on_wait);
    let mut refusals = 0;
    loop {
        match options.open(lock_file) {
            Err(cause) if is_held(&cause) => on_wait.take().into_iter().for_each(|tell| tell()),
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied && refusals < REFUSALS_TO_OUTLAST => {
                refusals += 1;
            }
            outcome => return outcome,
        }
        thread::sleep(LOCK_PAUSE);
    }
}

/// Whether a running program keeps this file from being removed.
pub fn is_in_use(path: &Path) -> bool {
    File::options().write(true).open(path).is_err_and(|cause| is_held(&cause))
}

/// Moves this program's own file out of `prefix`, and has it deleted once it has ended.
pub fn remove_own_program(_path: &Path, prefix: &Path) -> io::Result<()> {
    // The crate runs `cmd.exe`, which Windows would look for in the working folder. That folder could not go, either.
    env::set_current_dir(super::detect::system32())?;
    self_replace::self_delete_outside_path(prefix)
}
