//! The system calls of Linux and macOS.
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

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::Stop;

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Makes a file that `options` creates readable by its owner alone.
pub(super) fn keep_private(options: &mut OpenOptions) {
    options.mode(0o600);
}

/// `target` is relative to the folder of `link`.
#[cfg(feature = "hub")]
pub(crate) fn link(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// `len` zeros, of which only the pages that are written take memory.
#[cfg(feature = "hub")]
pub(crate) fn sparse_zeros(len: usize) -> io::Result<memmap2::MmapMut> {
    memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon()
}

/// `None` where the file system does not say, as some on a network do not.
pub(super) fn free_space(folder: &Path) -> io::Result<Option<u64>> {
    let disk = rustix::fs::statvfs(folder)?;
    // Root may also use the reserved blocks.
    let is_root = rustix::process::geteuid().is_root();
    let blocks = if is_root { disk.f_bfree } else { disk.f_bavail };
    Ok((disk.f_blocks > 0).then(|| blocks.saturating_mul(disk.f_frsize)))
}

pub(super) fn installed_memory() -> Option<u64> {
    // SAFETY: `sysconf` only reads the system's settings.
    let [pages, page_size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    Some(u64::try_from(pages).ok()? * u64::try_from(page_size).ok()?)
}

/// On Apple silicon, whose other cores are so much slower that they would hold these up.
pub(super) fn performance_cores() -> Option<usize> {
    #[cfg(target_os = "macos")]
    {
        let mut count = 0u32;
        let mut len = size_of_val(&count);
        let name = c"hw.perflevel0.physicalcpu".as_ptr();
        // SAFETY: `len` is the size of `count`, and no new value is given.
        let status =
            unsafe { libc::sysctlbyname(name, (&raw mut count).cast(), &raw mut len, std::ptr::null_mut(), 0) };
        (status == 0 && count > 0).then_some(count as usize)
    }
    #[cfg(not(target_os = "macos"))]
    None
}

/// Takes these pages of a file out of the process's memory.
pub(super) fn drop_pages(map: &memmap2::Mmap, range: Range<usize>) {
    let advice = memmap2::UncheckedAdvice::DontNeed;
    // SAFETY: the mapping is read-only and backed by a file, so dropped pages read back the same.
    let _only_advice = unsafe { map.unchecked_advise_range(advice, range.start, range.len()) };
}

/// Waits until no other run has its turn with the file. This one's lasts as long as the result.
pub(super) fn take_turn(path: &Path) -> io::Result<File> {
    loop {
        let identity = file_id::get_file_id(path)?;
        let file = File::open(path)?;
        let _some_file_systems_have_no_locks = file.lock();
        // Whoever held the lock may have put a new file in its place.
        if file_id::get_file_id(path)? == identity {
            return Ok(file);
        }
    }
}

/// Tells other runs that a temporary file is in use: by a shared lock on its folder, which ends with the process.
pub(super) struct Claim {
    _folder: Option<Arc<File>>,
}

impl Claim {
    /// Calls `sweep` if no run is writing in `folder`, and then `create`.
    pub fn new<T: AsRef<Path>>(
        folder: &Path,
        sweep: impl FnOnce(),
        create: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<(T, Self)> {
        // One for each folder, since a model may have more shards than a process may have open files.
        static FOLDERS: Mutex<BTreeMap<PathBuf, Weak<File>>> = Mutex::new(BTreeMap::new());
        let mut folders = FOLDERS.lock().unwrap_or_else(PoisonError::into_inner);
        folders.retain(|_, lock| lock.strong_count() > 0);
        let lock = folders.get(folder).and_then(Weak::upgrade).or_else(|| {
            let lock = File::open(folder).ok()?;
            if lock.try_lock().is_ok() {
                sweep();
            }
            // Another run's sweep takes a moment. A program that keeps the folder locked must not stop this one.
            let pause = || std::thread::sleep(std::time::Duration::from_millis(10));
            (0..100).find(|_| lock.try_lock_shared().inspect_err(|_| pause()).is_ok())?;
            Some(Arc::new(lock))
        });
        folders.extend(lock.as_ref().map(|lock| (folder.to_owned(), Arc::downgrade(lock))));
        Ok((create()?, Self { _folder: lock }))
    }

    /// Before the file is renamed. The lock outlasts that.
    pub fn let_go(&mut self) {}
}

/// A job under `nohup` must outlive its terminal.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills in the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}

/// `handle` runs on a thread of its own, and gets a function that ends the program as the request would have.
pub(crate) fn on_stop(handle: fn(Stop, &dyn Fn())) {
    let signals = [SIGINT, SIGTERM, SIGHUP, SIGXFSZ];
    let signals = signals
        .into_iter()
        .filter(|&signal| signal != SIGHUP || !is_ignored(signal));
    let Ok(mut signals) = signal_hook::iterator::Signals::new(signals) else {
        return;
    };
    std::thread::spawn(move || {
        // Once SIGXFSZ is caught, passing a file size limit is an ordinary error of the write.
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            let stop = if signal == SIGINT {
                Stop::Interrupt
            } else {
                Stop::Terminate
            };
            handle(stop, &|| drop(signal_hook::low_level::emulate_default_handler(signal)));
        }
    });
}

/// When a thread reads a mapped page that its file no longer has, it stops there, and `handle` gets the address on another
/// thread. That must end the program.
pub(crate) fn on_lost_page(handle: fn(usize)) {
    static PIPE: AtomicI32 = AtomicI32::new(-1);

    extern "C" fn report(_signal: i32, details: *mut libc::siginfo_t, _context: *mut libc::c_void) {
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
    // SAFETY: all zeros is a valid `sigaction`, and `report` has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = report as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut());
    }
}
