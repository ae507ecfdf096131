//! The operating system's calls for files, locks, memory and console events, on Windows.
//!
//! This file is compiled as the module `sys::os`. `unix.rs` takes its place elsewhere, and must define the same items.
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

/// Writes all of `bytes` at `offset` in `file`. Several threads may write to different parts of one file at once.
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

/// Does nothing on Windows, where a new file inherits the access rules of its folder.
pub(super) fn restrict_to_owner(_options: &mut OpenOptions) {}

/// Creates a hard link at `link` to `target`, which is relative to the folder of `link`. A symbolic link, as on Unix,
/// would need privileges.
#[cfg(feature = "hub")]
pub(crate) fn link(target: &Path, link: &Path) -> io::Result<()> {
    std::fs::hard_link(link.with_file_name("").join(target), link)
}

/// Makes a writable mapping of `len` zero bytes, of which only the pages that are written take memory.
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

/// Returns how many bytes this process can still write to the volume of `folder`, or `None` if that cannot be found
/// out.
pub(super) fn free_space(folder: &Path) -> io::Result<Option<u64>> {
    let name: Vec<u16> = folder.as_os_str().encode_wide().chain([0]).collect();
    let mut free = 0;
    // SAFETY: the name ends in a zero, and the other two results are optional.
    let is_known = unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &raw mut free, null_mut(), null_mut()) } != 0;
    if is_known { Ok(Some(free)) } else { Ok(None) }
}

/// Returns the size of the machine's physical memory, in bytes.
pub(super) fn installed_memory() -> Option<u64> {
    let mut status = MEMORYSTATUSEX {
        dwLength: size_of::<MEMORYSTATUSEX>() as u32,
        ..Default::default()
    };
    // SAFETY: `status` is valid for writing, and `dwLength` holds its size, as the call requires.
    let is_known = unsafe { GlobalMemoryStatusEx(&raw mut status) } != 0;
    if is_known { Some(status.ullTotalPhys) } else { None }
}

/// Returns `None`, because performance cores are told from efficiency cores only on Apple silicon.
pub(super) fn performance_cores() -> Option<usize> {
    None
}

/// Drops the pages in a byte range of a mapped file from the process's resident memory. They can still be read later.
pub(super) fn drop_pages(map: &memmap2::Mmap, range: Range<usize>) {
    let pages = &map[range];
    // SAFETY: for pages that were never locked, this only takes them out of the working set.
    unsafe { VirtualUnlock(pages.as_ptr().cast(), pages.len()) };
}

/// Waits for an exclusive advisory lock on the file at `path`, and holds it until the result is dropped.
pub(super) fn lock_exclusively(path: &Path) -> io::Result<File> {
    // Holding the file itself open would keep it from being replaced. So the lock is a second file beside it, which is
    // opened with no sharing and is deleted when it is closed.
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

/// Marks a temporary file as in use, so that other runs do not remove it as the leftover of a killed run.
///
/// On Windows this holds the file open without `FILE_SHARE_DELETE`, so that nobody can remove or rename it.
pub(super) struct InUseGuard(Option<File>);

impl InUseGuard {
    /// Calls `remove_stale_files`, which cannot remove a file that has a guard, and then `create`, which makes a
    /// temporary file. Returns that file's path with its guard.
    pub fn new<T: AsRef<Path>>(
        _folder: &Path,
        remove_stale_files: impl FnOnce(),
        create: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(T, Self)> {
        remove_stale_files();
        let created = create()?;
        let mut options = File::options();
        let held = options
            .read(true)
            .share_mode(FILE_SHARE_READ | FILE_SHARE_WRITE)
            .open(&created)?;
        Ok((created, Self(Some(held))))
    }

    /// Closes the file. This must be called before the file is renamed or removed.
    pub fn release(&mut self) {
        self.0 = None;
    }
}

type Handler = fn(Stop, &dyn Fn());

/// Calls `handle`, on a thread of its own, for each console event, such as Ctrl-C or the closing of the window. Its
/// second argument is a function that ends the process as the event would have.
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

/// Does nothing. On Unix this handles reads from a mapped file that has been truncated, but Windows lets nobody
/// truncate a mapped file.
pub(crate) fn on_lost_page(_handle: fn(usize)) {}
