//! Hands jobs to the scheduler, within the limits on waiting, and brings back what they write.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::mpsc::{self as channel, Receiver};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Config;
use super::refusal::Refusal;
use crate::engine::scheduler::{Event, Job, Listener, Submission};

/// A request's replies pause while this many of their events are unread.
const MAX_UNREAD: usize = 2048;

pub(super) struct Queue {
    jobs: mpsc::Sender<Submission>,
    places: Arc<Semaphore>,
    max_wait: Duration,
}

/// The events of a request's jobs, each with its job's index. Dropping this cancels them.
pub(super) struct Events {
    pub receiver: Receiver<(usize, Event)>,
    _place: OwnedSemaphorePermit,
}

/// The channel is never full, since no event may be lost. Pausing the replies is what bounds it.
struct Sender(usize, channel::Sender<(usize, Event)>);

impl Listener for Sender {
    fn tell(&self, event: Event) {
        let _noticed_before_the_next_pass = self.1.try_send((self.0, event));
    }

    fn is_gone(&self) -> bool {
        self.1.is_closed()
    }

    fn is_behind(&self) -> bool {
        self.1.max_capacity() - self.1.capacity() >= MAX_UNREAD
    }
}

impl Queue {
    pub fn new(jobs: mpsc::Sender<Submission>, config: &Config) -> Self {
        Self {
            jobs,
            places: Arc::new(Semaphore::new(config.slots + config.max_queue)),
            max_wait: config.max_wait,
        }
    }

    /// Returns once the first of `jobs` has a slot.
    pub async fn submit(&self, jobs: Vec<Job>) -> Result<Events, Refusal> {
        let place = Arc::clone(&self.places).try_acquire_owned();
        let place = place.map_err(|_| {
            let problem = "the queue is full; see --max-queue";
            Refusal::new(429, "rate_limit_error", problem)
        })?;
        let (sender, mut receiver) = channel::channel(Semaphore::MAX_PERMITS);
        for (index, job) in jobs.into_iter().enumerate() {
            let listener = Sender(index, sender.clone());
            self.jobs.send((job, Box::new(listener))).map_err(|_| Refusal::bug())?;
        }
        drop(sender);
        let started = tokio::time::timeout(self.max_wait, receiver.recv()).await;
        let first = started.map_err(|_| Refusal::waited("no slot", self.max_wait))?;
        if let Some((_, Event::Failed(error))) = first {
            return Err(error.into());
        }
        Ok(Events {
            receiver,
            _place: place,
        })
    }
}
