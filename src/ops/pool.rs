//! Threads for work that comes in bursts of microseconds, where rayon's waking and sleeping would cost more than the work.
//!
//! A burst ends when its items are done, not when every thread has shown up. So a thread that the system has put
//! aside holds up the others only if it is in the middle of an item.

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

/// Longer than the gaps within a forward pass, and short enough to cost nothing between passes.
const SPIN: Duration = Duration::from_micros(200);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A thread's own run of items. Consecutive items read consecutive memory, so prefetching carries over between them.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
    /// Only threads of the same team help with it.
    team: usize,
}

struct Burst {
    /// Borrowed from [`Pool::run`], which does not return while `unfinished` is above zero.
    task: *const (dyn Fn(usize) + Sync),
    shares: Vec<Share>,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    caller: Thread,
}

// SAFETY: the only member that is not `Send` and `Sync` by itself is `task`, which points to something `Sync`.
unsafe impl Send for Burst {}
// SAFETY: as above.
unsafe impl Sync for Burst {}

impl Burst {
    /// Does this thread's share, then helps with the others.
    fn work(&self, thread: usize) {
        let mut done = 0;
        for share in self.shares[thread..]
            .iter()
            .chain(&self.shares[..thread])
            .filter(|share| share.team == self.shares[thread].team)
        {
            while let item = share.next.fetch_add(1, Ordering::Relaxed)
                && item < share.end
            {
                // SAFETY: this item is still counted in `unfinished`, so the task is alive.
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(item) })) {
                    *lock(&self.panic) = Some(panic);
                }
                done += 1;
            }
        }
        if done > 0 && self.unfinished.fetch_sub(done, Ordering::Release) == done && thread != 0 {
            self.caller.unpark();
        }
    }
}

#[derive(Default)]
struct Board {
    latest: Mutex<Option<Arc<Burst>>>,
    posted: AtomicUsize,
    closing: AtomicBool,
}

/// Spins briefly, then sleeps until it is woken.
fn wait_until(ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !(0..64).any(|_| {
        std::hint::spin_loop();
        ready()
    }) {
        if start.elapsed() > SPIN {
            thread::park();
        }
    }
}

pub(crate) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// The NUMA nodes that the threads are divided among, or 1 if they are not pinned.
    pub(super) nodes: usize,
    /// Whether a token's result must not depend on the others in its pass. That slows products with float weights.
    pub is_batch_invariant: bool,
}

impl Pool {
    /// More threads than CPUs could only take turns, so no more than that are started.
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

    /// As many threads as the current rayon pool has, so that a library's caller sets the number in one place.
    pub fn like_rayon() -> Self {
        Self::new(rayon::current_num_threads())
    }

    /// One with no threads of its own, in which each caller does its own work.
    pub fn alone() -> Self {
        Self::start(1, &[])
    }

    /// Pins the threads to `cpus`, if there are any. The calling thread is the first.
    pub(super) fn start(threads: usize, cpus: &[usize]) -> Self {
        let board = Arc::<Board>::default();
        let start = |index: usize| {
            let board = Arc::clone(&board);
            let cpu = cpus.get(index).copied();
            thread::Builder::new()
                .name(format!("ggmill-{index}"))
                .spawn(move || serve(&board, index, cpu))
                .ok()
        };
        let workers = (1..threads).map_while(start).collect();
        cpus.first().inspect(|&&cpu| affinity::pin(cpu));
        Self {
            board,
            workers,
            nodes: 1,
            is_batch_invariant: false,
        }
    }

    /// Calls `task` on each of `items`, in any order, with the calling thread taking part.
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) + Sync) {
        self.for_each_in_teams(vec![Vec::from_iter(items)], task);
    }

    /// The same, with the threads divided evenly into teams, each of which does only its own list.
    pub(super) fn for_each_in_teams<T: Send>(&self, lists: Vec<Vec<T>>, task: impl Fn(T) + Sync) {
        let threads = self.workers.len() + 1;
        let count = lists.iter().map(Vec::len).sum::<usize>();
        if threads == 1 || (count <= 1 && lists.len() == 1) || !threads.is_multiple_of(lists.len()) {
            return lists.into_iter().flatten().for_each(task);
        }
        let mut shares = Vec::new();
        let mut first = 0;
        let members = threads / lists.len();
        for (team, list) in lists.iter().enumerate() {
            let edge = |member: usize| first + member * list.len() / members;
            shares.extend((0..members).map(|member| Share {
                next: AtomicUsize::new(edge(member)),
                end: edge(member + 1),
                team,
            }));
            first += list.len();
        }
        let slots: Vec<_> = lists.into_iter().flatten().map(|item| Mutex::new(Some(item))).collect();
        self.run(shares, count, &|index| {
            task(lock(&slots[index]).take().expect("each item is claimed once"))
        });
    }

    /// The results of `task` for each of `items`, in order.
    pub fn map<T: Send, R: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) -> R + Sync) -> Vec<R> {
        let items = Vec::from_iter(items);
        let mut results: Vec<_> = items.iter().map(|_| None).collect();
        self.for_each(items.into_iter().zip(&mut results), |(item, result)| {
            *result = Some(task(item))
        });
        results.into_iter().flatten().collect()
    }

    /// `shares` has one entry for each thread, and covers the items up to `count` once.
    fn run(&self, shares: Vec<Share>, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let burst = Arc::new(Burst {
            // SAFETY: only the lifetime changes. Nothing below can unwind or return before all items are done, and the
            // task is not touched after that.
            task: unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), &'static (dyn Fn(usize) + Sync)>(task) },
            shares,
            unfinished: AtomicUsize::new(count),
            panic: Mutex::new(None),
            caller: thread::current(),
        });
        *lock(&self.board.latest) = Some(Arc::clone(&burst));
        self.post();
        burst.work(0);
        wait_until(|| burst.unfinished.load(Ordering::Acquire) == 0);
        if let Some(panic) = lock(&burst.panic).take() {
            resume_unwind(panic);
        }
    }

    fn post(&self) {
        self.board.posted.fetch_add(1, Ordering::Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

fn serve(board: &Board, thread: usize, cpu: Option<usize>) {
    cpu.inspect(|&cpu| affinity::pin(cpu));
    let mut seen = 0;
    loop {
        wait_until(|| board.posted.load(Ordering::Acquire) != seen);
        seen = board.posted.load(Ordering::Acquire);
        if board.closing.load(Ordering::Relaxed) {
            return;
        }
        let burst = lock(&board.latest).clone();
        burst.inspect(|burst| burst.work(thread));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closing.store(true, Ordering::Relaxed);
        self.post();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}
