//! Ctrl-C and its kin: remove unfinished files and stop, or in a chat, end the reply only, or let a server finish.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

static REPLYING: AtomicBool = AtomicBool::new(false);

static GENTLE_STOP: Mutex<Option<Box<dyn FnOnce() + Send>>> = Mutex::new(None);

/// The next signal calls `stop`, and only the one after it ends the program.
#[cfg(feature = "server")]
pub(super) fn on_first_stop(stop: impl FnOnce() + Send + 'static) {
    if let Ok(mut gentle_stop) = GENTLE_STOP.lock() {
        *gentle_stop = Some(Box::new(stop));
    }
}

pub(super) fn watch() {
    let Ok(mut signals) = Signals::new(
        [SIGINT, SIGTERM, SIGHUP, SIGXFSZ]
            .into_iter()
            .filter(|&signal| !is_ignored(signal)),
    ) else {
        return;
    };
    std::thread::spawn(move || {
        // Once SIGXFSZ is caught, passing a file size limit is an ordinary error of the write.
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            if let Some(stop) = GENTLE_STOP.lock().ok().and_then(|mut stop| stop.take()) {
                stop();
            } else if signal != SIGINT || !REPLYING.swap(false, Ordering::Relaxed) {
                crate::sys::atomic::abandon_all(|| drop(signal_hook::low_level::emulate_default_handler(signal)));
            }
        }
    });
}

/// A job under `nohup` must outlive its terminal.
#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills in the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        signal == SIGHUP
            && libc::sigaction(signal, std::ptr::null(), &raw mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}

/// While this lives, the first Ctrl-C is only noted.
pub(super) struct Interruptible(());

impl Interruptible {
    pub fn begin() -> Self {
        REPLYING.store(true, Ordering::Relaxed);
        Self(())
    }

    pub fn may_go_on(&self) -> bool {
        REPLYING.load(Ordering::Relaxed)
    }
}

impl Drop for Interruptible {
    fn drop(&mut self) {
        REPLYING.store(false, Ordering::Relaxed);
    }
}
