//! Bounds the memory that all requests hold together, from when they are parsed until their responses are sent.
//!
//! This is bookkeeping only: a handler estimates what its prompts, grammar and output will take, and reserves that
//! much. The larger a request is, the sooner it is turned away, so that a few huge requests cannot lock out the rest.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::api_error::ApiError;
use crate::common::text;

/// A request of up to this size is never rejected. The limit on connections bounds the sum of these.
const MAX_SMALL_BYTES: usize = 256 << 10;
/// A request of up to this size is a medium one, and any other is large.
const MAX_MEDIUM_BYTES: usize = 2 << 20;
/// A large request is rejected if it would take the total beyond this, which leaves room for medium ones.
const TOTAL_LIMIT_FOR_LARGE: usize = 160 << 20;
/// A medium request is rejected if it would take the total beyond this.
const TOTAL_LIMIT_FOR_MEDIUM: usize = 224 << 20;

/// Counts the bytes that all requests have reserved.
#[derive(Default)]
pub(super) struct MemoryBudget {
    total: Arc<AtomicUsize>,
}

/// One request's part of the budget, which is given back when this is dropped.
pub(super) struct Reservation {
    /// The budget's counter, which includes `bytes`.
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl MemoryBudget {
    /// Reserves `bytes` for a new request. It fails as [`Reservation::grow`] does.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation, ApiError> {
        let mut reservation = Reservation {
            total: Arc::clone(&self.total),
            bytes: 0,
        };
        reservation.grow(bytes)?;
        Ok(reservation)
    }
}

impl Reservation {
    /// Reserves `additional` more bytes. The error is a 400 if the request could never fit, and a 503 if other
    /// requests are in the way.
    pub fn grow(&mut self, additional: usize) -> Result<(), ApiError> {
        let bytes = self.bytes.saturating_add(additional);
        if bytes > TOTAL_LIMIT_FOR_LARGE {
            let limit = text::size(TOTAL_LIMIT_FOR_LARGE as u64);
            let problem = format!("the request needs over {limit} of memory; ask for fewer choices or logprobs");
            return Err(ApiError::invalid_request(400, problem));
        }
        let total_limit = if bytes <= MAX_SMALL_BYTES {
            usize::MAX
        } else if bytes <= MAX_MEDIUM_BYTES {
            TOTAL_LIMIT_FOR_MEDIUM
        } else {
            TOTAL_LIMIT_FOR_LARGE
        };
        let new_total = self.total.fetch_add(additional, Ordering::Relaxed) + additional;
        if new_total > total_limit {
            self.total.fetch_sub(additional, Ordering::Relaxed);
            return Err(ApiError::unavailable(
                "other requests hold the memory that this one needs; try again later",
            ));
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
#[test]
fn large_requests_leave_room_for_smaller_ones_and_give_back_what_they_held() {
    let budget = MemoryBudget::default();
    let status = |bytes| match budget.reserve(bytes) {
        Ok(_) => 200,
        Err(error) => error.status,
    };
    assert_eq!(status(TOTAL_LIMIT_FOR_LARGE + 1), 400);

    let large = budget.reserve(TOTAL_LIMIT_FOR_LARGE).ok();
    assert_eq!(status(MAX_MEDIUM_BYTES + 1), 503);
    assert_eq!(status(MAX_MEDIUM_BYTES), 200);

    let mut medium = Vec::new();
    while let Ok(reservation) = budget.reserve(MAX_MEDIUM_BYTES) {
        medium.push(reservation);
    }
    assert_eq!(
        medium.len(),
        (TOTAL_LIMIT_FOR_MEDIUM - TOTAL_LIMIT_FOR_LARGE) / MAX_MEDIUM_BYTES
    );
    assert_eq!(status(MAX_SMALL_BYTES + 1), 503);
    assert_eq!(status(MAX_SMALL_BYTES), 200);

    drop((large, medium));
    assert_eq!(status(TOTAL_LIMIT_FOR_LARGE), 200);
}
