//! What the system knows of a GPU and its runtime does not.

use libloading::Library;
use windows_sys::Wdk::Graphics::Direct3D::{
    D3DKMT_CLOSEADAPTER, D3DKMT_OPENADAPTERFROMLUID, D3DKMT_QUERYVIDEOMEMORYINFO,
};
use windows_sys::Win32::Foundation::{LUID, NTSTATUS};

use super::library::load_from_system;
use super::limits::total_memory;

/// Whether Windows drives the GPUs.
pub fn is_wddm() -> bool {
    true
}

/// Whether an APU's memory is what the BIOS has set aside. Windows shares at most half of its own RAM with a GPU.
pub fn is_carve_out(total_bytes: usize, _pci_address: &str) -> bool {
    total_memory().is_some_and(|ram| total_bytes as u64 > ram)
}

pub struct Adapter {
    handle: u32,
    /// Loaded only for a GPU, as it brings the whole window system along.
    gdi: Library,
}

/// # Safety
/// The function takes a pointer to a `T`, and nothing else.
unsafe fn call<T>(gdi: &Library, name: &str, mut request: T) -> Option<T> {
    // SAFETY: the caller's promise.
    let status = unsafe { gdi.get::<unsafe extern "system" fn(*mut T) -> NTSTATUS>(name).ok()?(&mut request) };
    (status == 0).then_some(request)
}

impl Adapter {
    pub fn open(luid: [u8; 8]) -> Option<Self> {
        let gdi = load_from_system("gdi32.dll")?;
        let luid = u64::from_le_bytes(luid);
        let luid = LUID { LowPart: luid as u32, HighPart: (luid >> 32) as i32 };
        let request = D3DKMT_OPENADAPTERFROMLUID { AdapterLuid: luid, hAdapter: 0 };
        // SAFETY: this is the function's published signature.
        let opened = unsafe { call(&gdi, "D3DKMTOpenAdapterFromLuid", request) }?;
        Some(Self { handle: opened.hAdapter, gdi })
    }

    pub fn limit_and_usage(&self, segment: i32) -> Option<(usize, usize)> {
        let request =
            D3DKMT_QUERYVIDEOMEMORYINFO { hAdapter: self.handle, MemorySegmentGroup: segment, ..Default::default() };
        // SAFETY: this is the function's published signature. A null process is the calling one.
        let memory = unsafe { call(&self.gdi, "D3DKMTQueryVideoMemoryInfo", request) }?;
        Some((memory.Budget as usize, memory.CurrentUsage as usize))
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        // SAFETY: this is the function's published signature.
        unsafe { call(&self.gdi, "D3DKMTCloseAdapter", D3DKMT_CLOSEADAPTER { hAdapter: self.handle }) };
    }
}
