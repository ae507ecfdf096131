//! Reads a request's body into memory, within limits on its size, on the time that it takes to arrive, and on the
//! memory of all bodies together. The router calls this for every POST request, before the JSON is parsed.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use super::Config;
use super::api_error::ApiError;
use crate::common::text;

/// A larger body is rejected with a 413.
const MAX_BODY_BYTES: usize = 8 << 20;
/// A body of up to this size is read without reserving memory. The limit on connections bounds the sum of these.
const MAX_SMALL_BYTES: usize = 64 << 10;
/// A body of up to this size takes its memory from the medium pool, and a larger one from the large pool.
const MAX_MEDIUM_BYTES: usize = 1 << 20;
/// The capacity of each of the two pools.
const POOL_BYTES: usize = 48 << 20;

/// Reads bodies, and makes them wait while too many others are in memory.
///
/// Each pool is a semaphore with one permit for each byte. Medium bodies have their own pool, so that they do not wait
/// behind the largest ones.
pub(super) struct BodyReader {
    medium_pool: Arc<Semaphore>,
    large_pool: Arc<Semaphore>,
    /// How long a client may take to send a body.
    timeout: Duration,
    /// How long a body may wait for memory.
    max_wait: Duration,
}

/// A body that has been read in full. Dropping it returns its memory to the pool.
pub(super) struct Body {
    pub bytes: Vec<u8>,
    /// The body's share of a pool, or `None` for a small body.
    permit: Option<OwnedSemaphorePermit>,
}

fn too_large() -> ApiError {
    ApiError::invalid_request(413, format!("the body is over {}", text::size(MAX_BODY_BYTES as u64)))
}

impl BodyReader {
    pub fn new(config: &Config) -> Self {
        Self {
            medium_pool: Arc::new(Semaphore::new(POOL_BYTES)),
            large_pool: Arc::new(Semaphore::new(POOL_BYTES)),
            timeout: config.timeout,
            max_wait: config.max_wait,
        }
    }

    /// Waits until the pool for a body of this size has `bytes` free, and takes them.
    async fn reserve_memory(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let pool = if bytes > MAX_MEDIUM_BYTES {
            &self.large_pool
        } else {
            &self.medium_pool
        };
        match timeout(self.max_wait, Arc::clone(pool).acquire_many_owned(bytes as u32)).await {
            Ok(permit) => Ok(permit.expect("the semaphore is never closed")),
            Err(_) => Err(ApiError::wait_timed_out("no memory for the body", self.max_wait)),
        }
    }

    /// Reads all of a body, or fails as soon as it is over a limit.
    pub async fn read(&self, mut incoming: Incoming) -> Result<Body, ApiError> {
        // A chunked body has no Content-Length, so it is assumed to be as large as is allowed.
        let expected_len = incoming.size_hint().exact().unwrap_or(MAX_BODY_BYTES as u64);
        if expected_len > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let expected_len = expected_len as usize;
        let mut body = Body {
            bytes: Vec::new(),
            permit: None,
        };
        let mut deadline = Instant::now() + self.timeout;
        let too_slow = |_| ApiError::invalid_request(408, format!("the body took over {} s", self.timeout.as_secs()));
        while let Some(frame) = timeout_at(deadline, incoming.frame()).await.map_err(too_slow)? {
            let frame =
                frame.map_err(|error| ApiError::invalid_request(400, format!("cannot read the body: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            let new_len = body.bytes.len() + data.len();
            if new_len > MAX_BODY_BYTES {
                return Err(too_large());
            }
            // Memory is reserved only once data arrives, so a client cannot hold any by just announcing a large body.
            if new_len > MAX_SMALL_BYTES && body.permit.is_none() {
                let wait_start = Instant::now();
                body.permit = Some(self.reserve_memory(expected_len).await?);
                body.bytes.reserve_exact(expected_len - body.bytes.len());
                // The wait for memory does not count against the client's time.
                deadline += wait_start.elapsed();
            }
            body.bytes.extend_from_slice(data);
        }
        Ok(body)
    }
}
