//! Ctrl-C and its kin: remove unfinished files and stop, or in a chat, end the reply only, or let a server finish.
//! A mapped file that is cut short also stops the program from outside.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ggmill::signals::{self, Stop};

use crate::failure::Failure;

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
    signals::on_stop(|stop, exit| {
        if let Some(stop_gently) = GENTLE_STOP.lock().ok().and_then(|mut stop| stop.take()) {
            stop_gently();
        } else if stop != Stop::Interrupt || !REPLYING.swap(false, Ordering::Relaxed) {
            signals::abandon_outputs(exit);
        }
    });
    signals::on_truncated_input(|error| {
        Failure::from(error).report();
        std::process::exit(1)
    });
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
