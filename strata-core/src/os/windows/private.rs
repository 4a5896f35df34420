//! Files that only their owner can open.

use std::fs::{self, File};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{ERROR_SHARING_VIOLATION, GENERIC_WRITE};
use windows_sys::Win32::Security::{
    ACL, ACL_REVISION, AddAccessAllowedAce, CheckTokenMembership, DACL_SECURITY_INFORMATION, EqualSid,
    GetKernelObjectSecurity, GetSecurityDescriptorOwner, GetTokenInformation, InitializeAcl,
    InitializeSecurityDescriptor, OWNER_SECURITY_INFORMATION, PSID, SE_DACL_PROTECTED, SECURITY_DESCRIPTOR,
    SetKernelObjectSecurity, SetSecurityDescriptorControl, SetSecurityDescriptorDacl, TOKEN_QUERY, TOKEN_USER,
    TokenUser,
};
use windows_sys::Win32::Storage::FileSystem::{FILE_ALL_ACCESS, READ_CONTROL, WRITE_DAC};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

use super::files::has_code;

/// Aligned room for a struct with one security identifier, which has at most 68 bytes.
type Buffer = [u64; 32];
const BUFFER_BYTES: u32 = size_of::<Buffer>() as u32;
const SECURITY_DESCRIPTOR_REVISION: u32 = 1;

fn check(has_succeeded: i32) -> io::Result<()> {
    if has_succeeded != 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Opens a file for writing, or makes it. Only its owner can open it, at any moment.
pub fn open_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(false);
    // While this handle is open there is no other, so none outlasts the change.
    match options.clone().access_mode(GENERIC_WRITE | WRITE_DAC).share_mode(0).open(path) {
        Ok(alone) => restrict(&alone)?,
        // Another writer holds it, and has done this.
        Err(cause) if has_code(&cause, ERROR_SHARING_VIOLATION) => {}
        Err(cause) => return Err(cause),
    }
    options.open(path)
}

/// This process's user.
struct User(Box<Buffer>);

impl User {
    fn current() -> io::Result<Self> {
        let mut user = Box::<Buffer>::default();
        let mut token = null_mut();
        // SAFETY: the buffer has the room that is claimed, and the token is ours to close.
        unsafe {
            check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
            let _token = OwnedHandle::from_raw_handle(token);
            check(GetTokenInformation(token, TokenUser, user.as_mut_ptr().cast(), BUFFER_BYTES, &mut 0))?;
        }
        Ok(Self(user))
    }

    fn identifier(&self) -> PSID {
        // SAFETY: Windows has written this struct, which points into the same buffer.
        unsafe { (*self.0.as_ptr().cast::<TOKEN_USER>()).User.Sid }
    }
}

/// Gives a file an access list with this user alone, to which its folder adds nothing.
fn restrict(file: &File) -> io::Result<()> {
    let user = User::current()?;
    let mut list = Buffer::default();
    let list = list.as_mut_ptr().cast::<ACL>();
    let mut descriptor = SECURITY_DESCRIPTOR::default();
    let descriptor = (&raw mut descriptor).cast();
    // SAFETY: each pointer is to a local with the room that is claimed.
    unsafe {
        check(InitializeAcl(list, BUFFER_BYTES, ACL_REVISION))?;
        check(AddAccessAllowedAce(list, ACL_REVISION, FILE_ALL_ACCESS, user.identifier()))?;
        check(InitializeSecurityDescriptor(descriptor, SECURITY_DESCRIPTOR_REVISION))?;
        check(SetSecurityDescriptorDacl(descriptor, 1, list, 0))?;
        check(SetSecurityDescriptorControl(descriptor, SE_DACL_PROTECTED, SE_DACL_PROTECTED))?;
        check(SetKernelObjectSecurity(file.as_raw_handle(), DACL_SECURITY_INFORMATION, descriptor))
    }
}

/// Makes a folder for private files, and those above it. Each file has its own access list.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)
}

/// Whether a file belongs to this process's user, or to a group of theirs, as an administrator's files do.
pub fn is_own(path: &Path) -> bool {
    let (Ok(file), Ok(user)) = (File::options().access_mode(READ_CONTROL).open(path), User::current()) else {
        return false;
    };
    let mut descriptor = Buffer::default();
    let descriptor = descriptor.as_mut_ptr().cast();
    let (mut owner, mut is_member) = (null_mut(), 0);
    // SAFETY: each pointer is to a local with the room that is claimed, and `owner` points into the descriptor.
    unsafe {
        GetKernelObjectSecurity(file.as_raw_handle(), OWNER_SECURITY_INFORMATION, descriptor, BUFFER_BYTES, &mut 0) != 0
            && GetSecurityDescriptorOwner(descriptor, &mut owner, &mut 0) != 0
            && !owner.is_null()
            && (EqualSid(owner, user.identifier()) != 0
                || CheckTokenMembership(null_mut(), owner, &mut is_member) != 0 && is_member != 0)
    }
}
