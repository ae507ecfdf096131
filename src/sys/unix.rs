//! The operating system's calls for files, locks, memory and signals, on Linux and macOS.
//!
//! This file is compiled as the module `sys::os`. `windows.rs` takes its place on Windows, and must define the same
//! items.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::Stop;

/// Writes all of `bytes` at `offset` in `file`. Several threads may write to different parts of one file at once.
pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Makes a file that `options` creates accessible to its owner alone.
pub(super) fn restrict_to_owner(options: &mut OpenOptions) {
    options.mode(0o600);
}

/// Creates a symbolic link at `link` that points to `target`, which is relative to the folder of `link`.
#[cfg(feature = "hub")]
pub(crate) fn link(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// Makes a writable mapping of `len` zero bytes, of which only the pages that are written take memory.
#[cfg(feature = "hub")]
pub(crate) fn sparse_zeros(len: usize) -> io::Result<memmap2::MmapMut> {
    memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon()
}

/// Returns how many bytes this process can still write to the file system of `folder`. It is `None` if the file system
/// does not report its size, as some network file systems do not.
pub(super) fn free_space(folder: &Path) -> io::Result<Option<u64>> {
    let disk = rustix::fs::statvfs(folder)?;
    if disk.f_blocks == 0 {
        return Ok(None);
    }
    // Root may also use the reserved blocks.
    let is_root = rustix::process::geteuid().is_root();
    let blocks = if is_root { disk.f_bfree } else { disk.f_bavail };
    Ok(Some(blocks.saturating_mul(disk.f_frsize)))
}

/// Returns the size of the machine's physical memory, in bytes.
pub(super) fn installed_memory() -> Option<u64> {
    // SAFETY: `sysconf` only reads the system's settings.
    let [pages, page_size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    Some(u64::try_from(pages).ok()? * u64::try_from(page_size).ok()?)
}

/// Returns the number of performance cores on Apple silicon, and `None` elsewhere. The efficiency cores are so much
/// slower that threads on them would hold up the others.
pub(super) fn performance_cores() -> Option<usize> {
    #[cfg(target_os = "macos")]
    {
        let mut count = 0u32;
        let mut len = size_of_val(&count);
        let name = c"hw.perflevel0.physicalcpu".as_ptr();
        // SAFETY: `len` is the size of `count`, and no new value is given.
        let status =
            unsafe { libc::sysctlbyname(name, (&raw mut count).cast(), &raw mut len, std::ptr::null_mut(), 0) };
        if status == 0 && count > 0 {
            Some(count as usize)
        } else {
            None
        }
    }
    #[cfg(not(target_os = "macos"))]
    None
}

/// Drops the pages in a byte range of a mapped file from the process's resident memory. They can still be read later.
pub(super) fn drop_pages(map: &memmap2::Mmap, range: Range<usize>) {
    let advice = memmap2::UncheckedAdvice::DontNeed;
    // This is only advice, so a failure is ignored.
    // SAFETY: the mapping is read-only and backed by a file, so dropped pages read back the same.
    let _ = unsafe { map.unchecked_advise_range(advice, range.start, range.len()) };
}

/// Waits for an exclusive advisory lock on the file at `path`, and holds it until the result is dropped.
pub(super) fn lock_exclusively(path: &Path) -> io::Result<File> {
    loop {
        let identity = file_id::get_file_id(path)?;
        let file = File::open(path)?;
        // Some file systems have no locks.
        let _ = file.lock();
        // The previous holder of the lock may have replaced the file, in which case the new one has to be locked.
        if file_id::get_file_id(path)? == identity {
            return Ok(file);
        }
    }
}

/// Marks a temporary file as in use, so that other runs do not remove it as the leftover of a killed run.
///
/// On Unix this is a shared `flock` on the file's folder, which the system releases however the process ends. A run
/// cleans up a folder only if it can lock it exclusively.
pub(super) struct InUseGuard {
    /// The locked folder, or `None` if it could not be locked.
    _folder: Option<Arc<File>>,
}

impl InUseGuard {
    /// Calls `remove_stale_files` if no run is writing in `folder`, and then `create`, which makes a temporary file
    /// there. Returns that file's path with its guard.
    pub fn new<T: AsRef<Path>>(
        folder: &Path,
        remove_stale_files: impl FnOnce(),
        create: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(T, Self)> {
        // All the files in a folder share one lock, since a model may have more shards than a process may have open
        // files.
        static FOLDER_LOCKS: Mutex<BTreeMap<PathBuf, Weak<File>>> = Mutex::new(BTreeMap::new());
        let mut folder_locks = FOLDER_LOCKS.lock().unwrap_or_else(PoisonError::into_inner);
        folder_locks.retain(|_, lock| lock.strong_count() > 0);
        let mut lock = folder_locks.get(folder).and_then(Weak::upgrade);
        if lock.is_none() {
            lock = clean_and_lock_folder(folder, remove_stale_files).map(Arc::new);
        }
        if let Some(lock) = &lock {
            folder_locks.insert(folder.to_owned(), Arc::downgrade(lock));
        }
        Ok((create()?, Self { _folder: lock }))
    }

    /// Must be called before the file is renamed or removed. Only Windows needs that: a lock on the folder prevents
    /// neither, so it is kept until the guard is dropped.
    pub fn release(&mut self) {}
}

/// Calls `remove_stale_files` if nobody else has a lock on `folder`, and then takes a shared lock on it. Returns the
/// locked folder, or `None` if it cannot be opened or locked.
fn clean_and_lock_folder(folder: &Path, remove_stale_files: impl FnOnce()) -> Option<File> {
    const MAX_ATTEMPTS: usize = 100;
    const RETRY_DELAY: Duration = Duration::from_millis(10);

    let folder = File::open(folder).ok()?;
    if folder.try_lock().is_ok() {
        remove_stale_files();
    }
    // Another run holds the exclusive lock only for the moment that it cleans up. The wait is limited, because some
    // other program that keeps the folder locked must not stop this one.
    for _ in 0..MAX_ATTEMPTS {
        if folder.try_lock_shared().is_ok() {
            return Some(folder);
        }
        std::thread::sleep(RETRY_DELAY);
    }
    None
}

/// Returns whether the process is set to ignore `signal`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills in the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}

/// Calls `handle`, on a thread of its own, for each SIGINT, SIGTERM or SIGHUP. Its second argument is a function that
/// ends the process as the signal would have.
pub(crate) fn on_stop(handle: fn(Stop, &dyn Fn())) {
    let mut caught = vec![SIGINT, SIGTERM, SIGXFSZ];
    // `nohup` sets SIGHUP to be ignored, and a job that it starts must outlive its terminal.
    if !is_ignored(SIGHUP) {
        caught.push(SIGHUP);
    }
    let Ok(mut signals) = signal_hook::iterator::Signals::new(caught) else {
        return;
    };
    std::thread::spawn(move || {
        for signal in signals.forever() {
            let stop = match signal {
                // SIGXFSZ is caught only so that a write beyond the limit on file size fails with an ordinary error.
                SIGXFSZ => continue,
                SIGINT => Stop::Interrupt,
                _ => Stop::Terminate,
            };
            handle(stop, &|| drop(signal_hook::low_level::emulate_default_handler(signal)));
        }
    });
}

/// Installs a handler for SIGBUS, which a thread gets when it reads a mapped page that its file no longer has.
///
/// Almost nothing may be done inside a signal handler. So the faulting thread only writes the address to a pipe and
/// then sleeps for ever, while another thread calls `handle` with that address. `handle` must end the process.
pub(crate) fn on_lost_page(handle: fn(usize)) {
    /// The file descriptor of the pipe's writing end.
    static PIPE: AtomicI32 = AtomicI32::new(-1);

    extern "C" fn on_sigbus(_signal: i32, details: *mut libc::siginfo_t, _context: *mut libc::c_void) {
        // SAFETY: the system passes valid details, and `write` and `pause` may be called in a signal handler.
        unsafe {
            let address = (*details).si_addr().addr().to_ne_bytes();
            libc::write(PIPE.load(Ordering::Relaxed), address.as_ptr().cast(), address.len());
            loop {
                libc::pause();
            }
        }
    }

    let Ok((mut reader, writer)) = io::pipe() else { return };
    PIPE.store(writer.into_raw_fd(), Ordering::Relaxed);
    std::thread::spawn(move || {
        let mut address = [0; size_of::<usize>()];
        if reader.read_exact(&mut address).is_ok() {
            handle(usize::from_ne_bytes(address));
        }
    });
    // SAFETY: all zeros is a valid `sigaction`, and `on_sigbus` has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_sigbus as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut());
    }
}
