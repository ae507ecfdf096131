//! Bounds the memory that all requests hold together, from when they are parsed until their responses are sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::refusal::Refusal;
use crate::common::text;

/// A request this small is never refused. The limit on connections bounds the sum of these.
const SMALL_BYTES: usize = 256 << 10;
const MEDIUM_BYTES: usize = 2 << 20;
/// Requests above the medium size stop here, which leaves room for ordinary ones.
const TOTAL_FOR_LARGE: usize = 160 << 20;
const TOTAL: usize = 224 << 20;

#[derive(Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

/// One request's part of the budget, which it gives back when it is dropped.
pub(super) struct Lease {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl Budget {
    pub fn lease(&self, bytes: usize) -> Result<Lease, Refusal> {
        let mut lease = Lease {
            total: Arc::clone(&self.0),
            bytes: 0,
        };
        lease.grow(bytes)?;
        Ok(lease)
    }
}

impl Lease {
    pub fn grow(&mut self, more: usize) -> Result<(), Refusal> {
        let bytes = self.bytes.saturating_add(more);
        if bytes > TOTAL_FOR_LARGE {
            let limit = text::size(TOTAL_FOR_LARGE as u64);
            let problem = format!("the request needs over {limit} of memory; ask for fewer choices or logprobs");
            return Err(Refusal::invalid(400, problem));
        }
        let ceiling = if bytes <= SMALL_BYTES {
            usize::MAX
        } else if bytes <= MEDIUM_BYTES {
            TOTAL
        } else {
            TOTAL_FOR_LARGE
        };
        if self.total.fetch_add(more, Ordering::Relaxed) + more > ceiling {
            self.total.fetch_sub(more, Ordering::Relaxed);
            return Err(Refusal::unavailable(
                "other requests hold the memory that this one needs; try again later",
            ));
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
#[test]
fn large_requests_leave_room_for_smaller_ones_and_give_back_what_they_held() {
    let budget = Budget::default();
    let status = |bytes| budget.lease(bytes).map_or_else(|refusal| refusal.status, |_| 200);
    assert_eq!(status(TOTAL_FOR_LARGE + 1), 400);
    let large = budget.lease(TOTAL_FOR_LARGE).ok();
    assert_eq!([MEDIUM_BYTES + 1, MEDIUM_BYTES].map(status), [503, 200]);
    let medium: Vec<_> = std::iter::from_fn(|| budget.lease(MEDIUM_BYTES).ok()).collect();
    assert_eq!(medium.len(), (TOTAL - TOTAL_FOR_LARGE) / MEDIUM_BYTES);
    assert_eq!([SMALL_BYTES + 1, SMALL_BYTES].map(status), [503, 200]);
    drop((large, medium));
    assert_eq!(status(TOTAL_FOR_LARGE), 200);
}
