//! Handles Ctrl-C, SIGTERM and SIGHUP. As a rule the program removes its unfinished files and ends. While a reply
//! is being generated, Ctrl-C ends only that reply, and a server first finishes the requests that it has.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ggmill::signals::{self, Stop};

use crate::failure::Failure;

/// Whether a reply is being generated. Ctrl-C clears it.
static REPLYING: AtomicBool = AtomicBool::new(false);

/// What the next signal calls, in place of ending the program.
static GRACEFUL_SHUTDOWN: Mutex<Option<Box<dyn FnOnce() + Send>>> = Mutex::new(None);

/// Makes the next signal call `stop`, so that only the one after it ends the program.
#[cfg(feature = "server")]
pub(super) fn on_first_stop(stop: impl FnOnce() + Send + 'static) {
    if let Ok(mut shutdown) = GRACEFUL_SHUTDOWN.lock() {
        *shutdown = Some(Box::new(stop));
    }
}

/// Installs the handlers, and one for the SIGBUS of a model file that is cut short while it is mapped.
pub(super) fn install() {
    signals::on_stop(|stop, exit| {
        if let Some(shut_down) = GRACEFUL_SHUTDOWN.lock().ok().and_then(|mut stop| stop.take()) {
            shut_down();
        } else if stop != Stop::Interrupt || !REPLYING.swap(false, Ordering::Relaxed) {
            signals::abandon_outputs(exit);
        }
    });
    signals::on_truncated_input(|error| {
        Failure::from(error).report();
        std::process::exit(1)
    });
}

/// Keeps the first Ctrl-C from ending the program while it lives. That Ctrl-C makes [`Self::may_go_on`] false.
pub(super) struct Interruptible(());

impl Interruptible {
    /// Marks the start of a reply that Ctrl-C may end.
    pub fn begin() -> Self {
        REPLYING.store(true, Ordering::Relaxed);
        Self(())
    }

    /// Returns false once Ctrl-C has been pressed.
    pub fn may_go_on(&self) -> bool {
        REPLYING.load(Ordering::Relaxed)
    }
}

impl Drop for Interruptible {
    fn drop(&mut self) {
        REPLYING.store(false, Ordering::Relaxed);
    }
}
