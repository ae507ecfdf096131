//! The system calls of Windows.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use windows_sys::Win32::Foundation::{ERROR_SHARING_VIOLATION, STATUS_CONTROL_C_EXIT};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_DELETE_ON_CLOSE, FILE_SHARE_READ, FILE_SHARE_WRITE, GetDiskFreeSpaceExW,
};
use windows_sys::Win32::System::Console::{CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::Memory::VirtualUnlock;
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

use super::Stop;

pub(crate) fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = file.seek_write(bytes, offset)?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        bytes = &bytes[written..];
        offset += written as u64;
    }
    Ok(())
}

/// A new file has the access rules of its folder.
pub(super) fn keep_private(_options: &mut OpenOptions) {}

/// `target` is relative to the folder of `link`. A symbolic link would need privileges.
#[cfg(feature = "hub")]
pub(crate) fn link(target: &Path, link: &Path) -> io::Result<()> {
    std::fs::hard_link(link.with_file_name("").join(target), link)
}

/// `len` zeros, of which only the pages that are written take memory.
///
/// Windows counts the whole of an anonymous mapping against its commit limit, so this maps a sparse temporary file.
#[cfg(feature = "hub")]
pub(crate) fn sparse_zeros(len: usize) -> io::Result<memmap2::MmapMut> {
    use std::os::windows::io::AsRawHandle;
    use std::ptr::null;

    use windows_sys::Win32::System::IO::DeviceIoControl;
    use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

    let file = tempfile::tempfile()?;
    let handle = file.as_raw_handle();
    let mut returned = 0;
    // SAFETY: the handle is open and synchronous, and with no buffers this code only marks its file as sparse.
    let status = unsafe {
        DeviceIoControl(
            handle,
            FSCTL_SET_SPARSE,
            null(),
            0,
            null_mut(),
            0,
            &raw mut returned,
            null_mut(),
        )
    };
    if status == 0 {
        let cause = io::Error::last_os_error();
        return Err(io::Error::other(format!(
            "the folder in TMP cannot hold a sparse file; set TMP to one on NTFS: {cause}"
        )));
    }
    file.set_len(len as u64)?;
    // SAFETY: the file is opened with no sharing, so nothing else can change it. It lasts until the mapping is dropped.
    unsafe { memmap2::MmapMut::map_mut(&file) }
}

pub(super) fn free_space(folder: &Path) -> io::Result<Option<u64>> {
    let name = Vec::from_iter(folder.as_os_str().encode_wide().chain([0]));
    let mut free = 0;
    // SAFETY: the name ends in a zero, and the other two results are optional.
    let is_known = unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &raw mut free, null_mut(), null_mut()) } != 0;
    Ok(is_known.then_some(free))
}

pub(super) fn installed_memory() -> Option<u64> {
    let mut status = MEMORYSTATUSEX {
        dwLength: size_of::<MEMORYSTATUSEX>() as u32,
        ..Default::default()
    };
    // SAFETY: `status` has its own size in it.
    (unsafe { GlobalMemoryStatusEx(&raw mut status) } != 0).then_some(status.ullTotalPhys)
}

pub(super) fn performance_cores() -> Option<usize> {
    None
}

/// Takes these pages of a file out of the process's memory.
pub(super) fn drop_pages(map: &memmap2::Mmap, range: Range<usize>) {
    let pages = &map[range];
    // SAFETY: for pages that were never locked, this only takes them out of the working set.
    unsafe { VirtualUnlock(pages.as_ptr().cast(), pages.len()) };
}

/// Waits until no other run has its turn with the file. This one's lasts as long as the result.
pub(super) fn take_turn(path: &Path) -> io::Result<File> {
    // An open file could not be replaced, so another stands in for it, which goes when it is closed.
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .share_mode(0)
        .custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    loop {
        match options.open(path.with_added_extension("ggmill-lock")) {
            Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32) => {
                std::thread::sleep(std::time::Duration::from_millis(50))
            }
            opened => return opened,
        }
    }
}

/// Tells other runs that a temporary file is in use: by holding it open, so that it cannot be removed.
pub(super) struct Claim(Option<File>);

impl Claim {
    /// Calls `sweep`, which can remove only abandoned files, and then `create`.
    pub fn new<T: AsRef<Path>>(
        _folder: &Path,
        sweep: impl FnOnce(),
        create: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(T, Self)> {
        sweep();
        let created = create()?;
        let mut options = File::options();
        let held = options
            .read(true)
            .share_mode(FILE_SHARE_READ | FILE_SHARE_WRITE)
            .open(&created)?;
        Ok((created, Self(Some(held))))
    }

    /// Before the file is renamed or removed.
    pub fn let_go(&mut self) {
        self.0 = None;
    }
}

type Handler = fn(Stop, &dyn Fn());

/// `handle` runs on a thread of its own, and gets a function that ends the program as the request would have.
pub(crate) fn on_stop(handle: Handler) {
    static HANDLER: OnceLock<Handler> = OnceLock::new();

    extern "system" fn on_event(event: u32) -> i32 {
        let stop = if event == CTRL_C_EVENT {
            Stop::Interrupt
        } else {
            Stop::Terminate
        };
        if let Some(handle) = HANDLER.get() {
            handle(stop, &|| std::process::exit(STATUS_CONTROL_C_EXIT));
        }
        true.into()
    }

    HANDLER.get_or_init(|| handle);
    // SAFETY: `on_event` has the signature of a handler, and lasts as long as the program.
    unsafe { SetConsoleCtrlHandler(Some(on_event), true.into()) };
}

/// Windows lets nobody cut a mapped file short.
pub(crate) fn on_lost_page(_handle: fn(usize)) {}
