//! Reads a request's body, within limits on its size, on its time, and on the memory of all bodies together.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use super::Config;
use super::refusal::Refusal;
use crate::common::text;

const MAX_BODY_BYTES: usize = 8 << 20;
/// A body this small is read at once. The limit on connections bounds the sum of these.
const SMALL_BYTES: usize = 64 << 10;
const MEDIUM_BYTES: usize = 1 << 20;

/// Room for bodies, in bytes. Medium ones have their own, so that they do not wait behind the largest.
pub(super) struct BodyReader {
    medium_room: Arc<Semaphore>,
    large_room: Arc<Semaphore>,
    timeout: Duration,
    max_wait: Duration,
}

pub(super) struct Body {
    pub bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

fn too_large() -> Refusal {
    Refusal::invalid(413, format!("the body is over {}", text::size(MAX_BODY_BYTES as u64)))
}

impl BodyReader {
    pub fn new(config: &Config) -> Self {
        Self {
            medium_room: Arc::new(Semaphore::new(48 * MEDIUM_BYTES)),
            large_room: Arc::new(Semaphore::new(6 * MAX_BODY_BYTES)),
            timeout: config.timeout,
            max_wait: config.max_wait,
        }
    }

    async fn wait_for_room(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        let is_large = bytes > MEDIUM_BYTES;
        let room = Arc::clone(if is_large { &self.large_room } else { &self.medium_room });
        match timeout(self.max_wait, room.acquire_many_owned(bytes as u32)).await {
            Ok(permit) => Ok(permit.expect("the semaphore is never closed")),
            Err(_) => Err(Refusal::waited("no memory for the body", self.max_wait)),
        }
    }

    pub async fn read(&self, mut incoming: Incoming) -> Result<Body, Refusal> {
        let declared = incoming.size_hint().exact().unwrap_or(MAX_BODY_BYTES as u64);
        if declared > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let mut body = Body {
            bytes: Vec::new(),
            room: None,
        };
        let mut deadline = Instant::now() + self.timeout;
        let too_slow = |_| Refusal::invalid(408, format!("the body took over {} s", self.timeout.as_secs()));
        while let Some(frame) = timeout_at(deadline, incoming.frame()).await.map_err(too_slow)? {
            let frame = frame.map_err(|error| Refusal::invalid(400, format!("cannot read the body: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            let len = body.bytes.len() + data.len();
            if len > MAX_BODY_BYTES {
                return Err(too_large());
            }
            // Room is taken only now, so a client cannot hold any by just announcing a large body.
            if len > SMALL_BYTES && body.room.is_none() {
                let since = Instant::now();
                body.room = Some(self.wait_for_room(declared as usize).await?);
                body.bytes.reserve_exact(declared as usize - body.bytes.len());
                deadline += since.elapsed();
            }
            body.bytes.extend_from_slice(data);
        }
        Ok(body)
    }
}
