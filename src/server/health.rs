//! Whether the model's files still hold the bytes that were loaded.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::refusal::Refusal;
use crate::common::error::Result;
use crate::engine::Engine;

/// Comparing a large file takes a while. After this long, `/health` answers with what was last known.
const MAX_WAIT: Duration = Duration::from_millis(500);

pub(super) struct Health {
    engine: Arc<Engine>,
    log: fn(&str),
    is_failing: Mutex<bool>,
}

impl Health {
    pub fn new(engine: Arc<Engine>, log: fn(&str)) -> Self {
        Self {
            engine,
            log,
            is_failing: Mutex::new(false),
        }
    }

    fn is_failing(&self) -> MutexGuard<'_, bool> {
        self.is_failing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Logs each change between sound and failing. It reads a file again if its time of modification is new.
    pub fn check(&self) -> Result<()> {
        let result = self.engine.check_files();
        let was_failing = std::mem::replace(&mut *self.is_failing(), result.is_err());
        match &result {
            Err(error) if !was_failing => (self.log)(&format!("error: {error}; restore it, or restart the server")),
            Ok(()) if was_failing => (self.log)("the model's files are as they were loaded again"),
            _ => {}
        }
        result
    }

    /// The refusal names no path, since `/health` needs no key.
    pub async fn probe(self: &Arc<Self>) -> Result<(), Refusal> {
        let health = Arc::clone(self);
        let check = tokio::task::spawn_blocking(move || health.check());
        let _the_verdict_is_recorded = tokio::time::timeout(MAX_WAIT, check).await;
        if *self.is_failing() {
            return Err(Refusal::unavailable(
                "a file of the model has changed since it was loaded",
            ));
        }
        Ok(())
    }
}
