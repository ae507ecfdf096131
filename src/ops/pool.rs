//! The thread pool that runs the parallel loops of a forward pass.
//!
//! A layer has several such loops, and in decode some last only microseconds. Rayon's waking and sleeping would cost
//! more than that work, so these workers spin for a while before they sleep. Each thread starts on its own range of a
//! loop's items, and then steals from the ranges of the others.
//!
//! A loop ends when its items are done, not when every thread has reached a barrier. So a thread that the operating
//! system has descheduled holds up the others only if it is in the middle of an item.

#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::numa;
use crate::sys::affinity;
use crate::sys::cpu::usable_cpus;

/// How long a waiting thread spins before it sleeps. This is longer than the gaps between the loops of a forward pass,
/// and short enough to cost nothing between passes.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// How many times a spinning thread tests its condition between two readings of the clock.
const SPINS_PER_CLOCK_READ: usize = 64;
/// The index of the thread that calls the pool. The workers are numbered from 1.
const CALLER: usize = 0;

/// Locks `mutex` even if it is poisoned. A task's panic reaches the caller through [`ParallelLoop::panic`].
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The range of items that one thread starts on. Consecutive items read consecutive memory, so hardware prefetching
/// carries over from one to the next. The alignment keeps two threads' counters out of the same cache line.
#[repr(align(128))]
struct WorkRange {
    /// The first item that no thread has claimed yet.
    next: AtomicUsize,
    end: usize,
    /// The group of threads, one for each NUMA node, that may take items from this range.
    group: usize,
}

/// One parallel loop in progress, shared by the threads that work on it.
struct ParallelLoop {
    /// The body of the loop, which takes an item's index. It is borrowed from the caller of [`Pool::run`], which does
    /// not return while `unfinished` is above zero.
    task: *const (dyn Fn(usize) + Sync),
    /// The range of each thread, by the thread's index.
    ranges: Vec<WorkRange>,
    /// The number of items that have not been reported as done.
    unfinished: AtomicUsize,
    /// The payload of a panic in the task, which the caller raises again.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    /// The thread to wake when the last item is done.
    caller: Thread,
}

// SAFETY: the only field that is not `Send` by itself is `task`. It stands for a shared reference to something `Sync`,
// which may be sent to another thread.
unsafe impl Send for ParallelLoop {}
// SAFETY: the only field that is not `Sync` by itself is `task`, which is never changed and points to something `Sync`.
unsafe impl Sync for ParallelLoop {}

impl ParallelLoop {
    /// Runs the items in the range of `thread`, and then any that are left in the other ranges of its group.
    fn work(&self, thread: usize) {
        let group = self.ranges[thread].group;
        let mut done = 0;
        for range in self.ranges[thread..].iter().chain(&self.ranges[..thread]) {
            if range.group != group {
                continue;
            }
            loop {
                let item = range.next.fetch_add(1, Ordering::Relaxed);
                if item >= range.end {
                    break;
                }
                // SAFETY: this item is still counted in `unfinished`, so `Pool::run` has not returned, and the task
                // that it borrows is alive.
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(item) })) {
                    *lock(&self.panic) = Some(panic);
                }
                done += 1;
            }
        }
        if done > 0 {
            let finished_the_loop = self.unfinished.fetch_sub(done, Ordering::Release) == done;
            if finished_the_loop && thread != CALLER {
                self.caller.unpark();
            }
        }
    }
}

/// The state through which a pool signals its workers.
#[derive(Default)]
struct SharedState {
    /// The most recent loop, which may have finished already.
    current_loop: Mutex<Option<Arc<ParallelLoop>>>,
    /// A counter that goes up with each new loop, and at shutdown. Idle workers wait for it to change.
    generation: AtomicUsize,
    shutting_down: AtomicBool,
}

/// Returns once `is_ready` holds. After [`SPIN_TIME`] the thread parks, so whoever makes it hold must unpark the
/// thread.
fn wait_until(is_ready: impl Fn() -> bool) {
    let start = Instant::now();
    loop {
        for _ in 0..SPINS_PER_CLOCK_READ {
            std::hint::spin_loop();
            if is_ready() {
                return;
            }
        }
        if start.elapsed() > SPIN_TIME {
            thread::park();
        }
    }
}

/// A set of worker threads that, together with the calling thread, run parallel loops.
pub(crate) struct Pool {
    shared: Arc<SharedState>,
    workers: Vec<JoinHandle<()>>,
    /// The number of NUMA nodes that the threads are divided among, or 1 if they are not pinned.
    pub(super) nodes: usize,
    /// Whether a token's result must not depend on the other tokens in its batch. That slows products with float
    /// weights.
    pub is_batch_invariant: bool,
}

impl Pool {
    /// Starts a pool of `threads` threads, counting the caller. It starts no more than there are CPUs, since more could
    /// only take turns. Inside [`numa::Nodes::install`], the threads are divided among those nodes and pinned.
    pub fn new(threads: usize) -> Self {
        let nodes = numa::Nodes::installed().binding(threads);
        if nodes.is_empty() {
            return Self::start(threads.min(usable_cpus()), &[]);
        }
        let cpus: Vec<usize> = nodes.iter().flat_map(|node| node.cpus.clone()).collect();
        let mut pool = Self::start(cpus.len(), &cpus);
        pool.nodes = nodes.len();
        pool
    }

    /// Starts as many threads as the current rayon pool has, so that a user of the library sets the number in one
    /// place.
    pub fn like_rayon() -> Self {
        Self::new(rayon::current_num_threads())
    }

    /// Returns a pool with no workers, in which every loop runs on the thread that calls it.
    pub fn single_threaded() -> Self {
        Self::start(1, &[])
    }

    /// Starts `threads − 1` workers, or as many as the system allows. Unless `cpus` is empty, each thread is pinned to
    /// the CPU at its index, and the calling thread to the first.
    pub(super) fn start(threads: usize, cpus: &[usize]) -> Self {
        let shared = Arc::<SharedState>::default();
        let mut workers = Vec::new();
        for index in 1..threads {
            let shared = Arc::clone(&shared);
            let cpu = cpus.get(index).copied();
            let spawned = thread::Builder::new()
                .name(format!("ggmill-{index}"))
                .spawn(move || run_worker(&shared, index, cpu));
            let Ok(worker) = spawned else { break };
            workers.push(worker);
        }
        if let Some(&cpu) = cpus.get(CALLER) {
            affinity::pin(cpu);
        }
        Self {
            shared,
            workers,
            nodes: 1,
            is_batch_invariant: false,
        }
    }

    /// Returns the number of threads, counting the caller.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` on each of `items`, in any order, with the calling thread taking part.
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) + Sync) {
        self.for_each_in_groups(vec![items.into_iter().collect()], task);
    }

    /// Calls `task` on each item of each list. The threads are divided evenly into one group for each list, and a group
    /// runs only the items of its own list. If they cannot be divided evenly, the calling thread runs all the items.
    pub(super) fn for_each_in_groups<T: Send>(&self, lists: Vec<Vec<T>>, task: impl Fn(T) + Sync) {
        let threads = self.threads();
        let count = lists.iter().map(Vec::len).sum::<usize>();
        if threads == 1 || (count <= 1 && lists.len() == 1) || !threads.is_multiple_of(lists.len()) {
            for item in lists.into_iter().flatten() {
                task(item);
            }
            return;
        }

        let threads_per_group = threads / lists.len();
        let mut ranges = Vec::with_capacity(threads);
        let mut first_item = 0;
        for (group, list) in lists.iter().enumerate() {
            let range_start = |member: usize| first_item + member * list.len() / threads_per_group;
            for member in 0..threads_per_group {
                ranges.push(WorkRange {
                    next: AtomicUsize::new(range_start(member)),
                    end: range_start(member + 1),
                    group,
                });
            }
            first_item += list.len();
        }

        // The mutexes are never contended. They let whichever thread claims an index move that item out.
        let slots: Vec<_> = lists.into_iter().flatten().map(|item| Mutex::new(Some(item))).collect();
        self.run(ranges, count, &|index| {
            task(lock(&slots[index]).take().expect("each item is claimed once"))
        });
    }

    /// Calls `task` on each of `items` in parallel, and returns the results in the order of the items.
    pub fn map<T: Send, R: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) -> R + Sync) -> Vec<R> {
        let items: Vec<T> = items.into_iter().collect();
        let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
        self.for_each(items.into_iter().zip(&mut results), |(item, result)| {
            *result = Some(task(item));
        });
        results.into_iter().flatten().collect()
    }

    /// Calls `task` on each index below `count`, and returns when all calls are done. `ranges` must have one entry for
    /// each thread, and cover each index exactly once.
    fn run(&self, ranges: Vec<WorkRange>, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let parallel_loop = Arc::new(ParallelLoop {
            // SAFETY: only the lifetime changes. Nothing below can unwind or return before all items are done, and the
            // task is not touched after that.
            task: unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), &'static (dyn Fn(usize) + Sync)>(task) },
            ranges,
            unfinished: AtomicUsize::new(count),
            panic: Mutex::new(None),
            caller: thread::current(),
        });
        *lock(&self.shared.current_loop) = Some(Arc::clone(&parallel_loop));
        self.wake_workers();
        parallel_loop.work(CALLER);
        wait_until(|| parallel_loop.unfinished.load(Ordering::Acquire) == 0);
        if let Some(panic) = lock(&parallel_loop.panic).take() {
            resume_unwind(panic);
        }
    }

    /// Makes every worker, whether it is spinning or parked, look at the shared state again.
    fn wake_workers(&self) {
        self.shared.generation.fetch_add(1, Ordering::Release);
        for worker in &self.workers {
            worker.thread().unpark();
        }
    }
}

/// The main function of the worker with index `thread`. It joins each new loop, until the pool is dropped.
fn run_worker(shared: &SharedState, thread: usize, cpu: Option<usize>) {
    if let Some(cpu) = cpu {
        affinity::pin(cpu);
    }
    let mut seen_generation = 0;
    loop {
        wait_until(|| shared.generation.load(Ordering::Acquire) != seen_generation);
        seen_generation = shared.generation.load(Ordering::Acquire);
        if shared.shutting_down.load(Ordering::Relaxed) {
            return;
        }
        // Cloning in a statement of its own releases the lock before the work starts.
        let current_loop = lock(&shared.current_loop).clone();
        if let Some(current_loop) = current_loop {
            current_loop.work(thread);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.shutting_down.store(true, Ordering::Relaxed);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            // A task's panic has already been raised in its caller, so there is nothing left to report.
            let _ = worker.join();
        }
    }
}
