//! A thread pool for CPU-bound work that must delay neither the HTTP thread nor the model's forward passes. The server
//! has one pool each for preprocessing requests, compiling grammars, computing token masks and serializing responses.
//!
//! Each task comes with an estimate of its cost, in a unit that the pool's user chooses. Light and heavy tasks have
//! separate queues and threads, so a light one never waits for a heavy one. The number of threads also bounds the
//! memory that running tasks use.

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::api_error::ApiError;
use crate::sys::threads;

/// The stack size of a worker. JSON and schemas are processed recursively, and this is ample for the depths that the
/// limits on requests allow.
const STACK_BYTES: usize = 8 << 20;
/// A task is ranked in its queue as if it had arrived later, by this many milliseconds times the square root of its
/// cost.
const PENALTY_MILLISECONDS: u64 = 50;

type Task = Box<dyn FnOnce() + Send>;

/// A task's rank in its queue. The task with the smallest key runs first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TaskKey {
    /// The time of the task's arrival plus the penalty for its cost. It only orders tasks: none waits for this time.
    rank: Instant,
    /// This number makes the key unique.
    serial: u64,
}

/// The part of a [`TaskQueue`] that its mutex protects.
#[derive(Default)]
struct QueueState {
    /// The tasks that have not started yet.
    tasks: BTreeMap<TaskKey, Task>,
    last_serial: u64,
    /// Whether the pool has been dropped, in which case the workers exit once no task is left.
    is_closed: bool,
}

/// A priority queue of tasks, from which one or more workers take them.
#[derive(Default)]
struct TaskQueue {
    state: Mutex<QueueState>,
    /// This is signalled when a task is added or the queue is closed.
    changed: Condvar,
}

impl TaskQueue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a task, wakes a worker, and returns the key under which the task is queued.
    fn push(&self, rank: Instant, task: Task) -> TaskKey {
        let mut state = self.lock();
        state.last_serial += 1;
        let key = TaskKey {
            rank,
            serial: state.last_serial,
        };
        state.tasks.insert(key, task);
        drop(state);
        self.changed.notify_one();
        key
    }

    /// Blocks until there is a task, and takes it. Returns `None` once the queue is closed and empty.
    fn pop(&self) -> Option<Task> {
        let mut state = self
            .changed
            .wait_while(self.lock(), |state| state.tasks.is_empty() && !state.is_closed)
            .unwrap_or_else(PoisonError::into_inner);
        let (_, task) = state.tasks.pop_first()?;
        Some(task)
    }
}

/// Dropping this handle cancels its task if that has not started, and frees what the task holds.
pub(super) struct TaskHandle {
    queue: Arc<TaskQueue>,
    key: TaskKey,
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        let task = self.queue.lock().tasks.remove(&self.key);
        // The task may own a lot, so it is dropped only after the lock has been released.
        drop(task);
    }
}

/// The scheduling priority of a worker thread in the operating system.
#[derive(PartialEq)]
enum Priority {
    Normal,
    Low,
}

/// Starts a thread that runs the tasks of `queue` until that is closed.
fn start_worker(pool_name: &str, queue: &Arc<TaskQueue>, priority: Priority) -> io::Result<()> {
    let queue = Arc::clone(queue);
    let thread = std::thread::Builder::new().name(format!("ggmill-{pool_name}"));
    thread.stack_size(STACK_BYTES).spawn(move || {
        if priority == Priority::Low {
            threads::lower_priority();
        }
        while let Some(task) = queue.pop() {
            // The worker survives a panic. Whoever waits for the task's result sees a closed channel.
            let _ = catch_unwind(AssertUnwindSafe(task));
        }
    })?;
    Ok(())
}

/// A set of worker threads, with one queue for light tasks and one for heavy tasks.
pub(super) struct WorkerPool {
    light: Arc<TaskQueue>,
    heavy: Arc<TaskQueue>,
    max_light_cost: usize,
}

impl WorkerPool {
    /// Starts `light_threads` threads for tasks that cost up to `max_light_cost`, and one thread of low priority for
    /// all other tasks. The threads are named after `name`.
    pub fn start(name: &str, light_threads: usize, max_light_cost: usize) -> io::Result<Self> {
        let pool = Self {
            light: Arc::default(),
            heavy: Arc::default(),
            max_light_cost,
        };
        for _ in 0..light_threads {
            start_worker(name, &pool.light, Priority::Normal)?;
        }
        start_worker(name, &pool.heavy, Priority::Low)?;
        Ok(pool)
    }

    /// Queues a task. Cheaper tasks run first, but a costly one is overtaken only for a limited time, so that it cannot
    /// starve. The caller must keep the handle for as long as it wants the task to run.
    pub fn spawn(&self, cost: usize, task: impl FnOnce() + Send + 'static) -> TaskHandle {
        let queue = Arc::clone(if cost > self.max_light_cost {
            &self.heavy
        } else {
            &self.light
        });
        let penalty = Duration::from_millis(PENALTY_MILLISECONDS * cost.isqrt() as u64);
        let key = queue.push(Instant::now() + penalty, Box::new(task));
        TaskHandle { queue, key }
    }

    /// Runs a task and returns its result, or a 500 if it panics. When a client disconnects, this future is dropped,
    /// which cancels the task if it has not started.
    pub async fn run<T: Send + 'static>(
        &self,
        cost: usize,
        task: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (sender, receiver) = oneshot::channel();
        let _handle = self.spawn(cost, move || {
            // Nobody receives the result if the client has disconnected meanwhile.
            let _ = sender.send(task());
        });
        receiver.await.unwrap_or_else(|_| Err(ApiError::internal()))
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        for queue in [&self.light, &self.heavy] {
            queue.lock().is_closed = true;
            queue.changed.notify_all();
        }
    }
}

#[cfg(test)]
#[test]
fn a_heavy_task_delays_no_light_one_and_a_cancelled_one_never_runs() {
    let pool = WorkerPool::start("test", 1, 10).unwrap();
    let (report, finished_costs) = std::sync::mpsc::channel();
    let spawn_with_cost = |cost: usize| {
        let report = report.clone();
        pool.spawn(cost, move || report.send(cost).unwrap())
    };
    // This task occupies the one heavy thread until it is unblocked.
    let (unblock, unblocked) = std::sync::mpsc::channel();
    let _blocker = pool.spawn(11, move || unblocked.recv().unwrap());

    let _costliest = spawn_with_cost(1 << 30);
    let cancelled = spawn_with_cost(50);
    let _cheaper = spawn_with_cost(100);
    let _light = spawn_with_cost(10);
    assert_eq!(finished_costs.recv(), Ok(10));

    drop(cancelled);
    unblock.send(()).unwrap();
    assert_eq!(finished_costs.recv(), Ok(100));
    assert_eq!(finished_costs.recv(), Ok(1 << 30));
}
