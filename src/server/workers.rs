//! Threads for work that must hold up neither the connections nor the forward passes.
//!
//! Light and heavy tasks have separate threads, so a light one never waits for a heavy one. The number of threads
//! bounds the memory that tasks use while they run.

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::refusal::Refusal;
use crate::sys::threads;

/// JSON and schemas are handled by recursion, and this is ample for the depths that the limits allow.
const STACK_BYTES: usize = 8 << 20;

type Task = Box<dyn FnOnce() + Send>;
/// When a task is due, and a serial number that makes the key unique.
type Turn = (Instant, u64);

#[derive(Default)]
struct Backlog {
    tasks: BTreeMap<Turn, Task>,
    serial: u64,
    is_closed: bool,
}

#[derive(Default)]
struct Lane {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

impl Lane {
    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next_task(&self) -> Option<Task> {
        let is_idle = |backlog: &mut Backlog| backlog.tasks.is_empty() && !backlog.is_closed;
        let backlog = self.changed.wait_while(self.backlog(), is_idle);
        let (_, task) = backlog.unwrap_or_else(PoisonError::into_inner).tasks.pop_first()?;
        Some(task)
    }
}

/// Dropping this withdraws a task that has not started, and frees what the task holds.
pub(super) struct Ticket {
    lane: Arc<Lane>,
    turn: Turn,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _dropped_outside_the_lock = self.lane.backlog().tasks.remove(&self.turn);
    }
}

pub(super) struct Workers {
    light: Arc<Lane>,
    heavy: Arc<Lane>,
    max_light_cost: usize,
}

impl Workers {
    /// Starts `light_threads` for tasks that cost up to `max_light_cost`, and one thread of low priority for the rest.
    pub fn start(name: &str, light_threads: usize, max_light_cost: usize) -> io::Result<Self> {
        let workers = Self {
            light: Arc::default(),
            heavy: Arc::default(),
            max_light_cost,
        };
        for index in 0..=light_threads {
            let is_heavy = index == light_threads;
            let lane = Arc::clone(if is_heavy { &workers.heavy } else { &workers.light });
            let thread = std::thread::Builder::new().name(format!("ggmill-{name}"));
            thread.stack_size(STACK_BYTES).spawn(move || {
                if is_heavy {
                    threads::lower_priority();
                }
                while let Some(task) = lane.next_task() {
                    let _its_owner_sees_a_closed_channel = catch_unwind(AssertUnwindSafe(task));
                }
            })?;
        }
        Ok(workers)
    }

    /// Cheaper tasks go first. A costly one is passed over only for a while, so that it cannot starve.
    pub fn spawn(&self, cost: usize, task: impl FnOnce() + Send + 'static) -> Ticket {
        let is_heavy = cost > self.max_light_cost;
        let lane = Arc::clone(if is_heavy { &self.heavy } else { &self.light });
        let due = Instant::now() + Duration::from_millis(50 * cost.isqrt() as u64);
        let turn = {
            let mut backlog = lane.backlog();
            backlog.serial += 1;
            let turn = (due, backlog.serial);
            backlog.tasks.insert(turn, Box::new(task));
            turn
        };
        lane.changed.notify_one();
        Ticket { lane, turn }
    }

    /// A client that hangs up drops this future, which withdraws the task.
    pub async fn run<T: Send + 'static>(
        &self,
        cost: usize,
        task: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (sender, receiver) = oneshot::channel();
        let _ticket = self.spawn(cost, move || drop(sender.send(task())));
        receiver.await.unwrap_or_else(|_| Err(Refusal::bug()))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for lane in [&self.light, &self.heavy] {
            lane.backlog().is_closed = true;
            lane.changed.notify_all();
        }
    }
}

#[cfg(test)]
#[test]
fn a_heavy_task_holds_up_no_light_one_and_a_withdrawn_one_never_runs() {
    let workers = Workers::start("test", 1, 10).unwrap();
    let (report, reports) = std::sync::mpsc::channel();
    let (release, released) = std::sync::mpsc::channel();
    let reporting = |cost: usize| {
        let report = report.clone();
        workers.spawn(cost, move || report.send(cost).unwrap())
    };
    let _blocker = workers.spawn(11, move || released.recv().unwrap());
    let [_costliest, withdrawn, _cheaper, _light] = [1 << 30, 50, 100, 10].map(reporting);
    assert_eq!(reports.recv(), Ok(10));
    drop(withdrawn);
    release.send(()).unwrap();
    assert_eq!([reports.recv(), reports.recv()], [Ok(100), Ok(1 << 30)]);
}
