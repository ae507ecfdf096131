//! Tensor parallelism across NUMA nodes.
//!
//! The rows of every weight matrix are divided among the nodes. When a model is loaded, each node's rows are moved into
//! its memory, and a matrix product gives those rows to threads that are pinned to that node. This file reads the
//! machine's topology, holds the choice of nodes, and decides which rows each node owns.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;

use ggmill_kernels::STRIP;

use super::Linear;
use crate::common::error::{Error, IoContext, Result};
use crate::common::text;
use crate::sys::affinity;

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The operating system's number for the node.
    pub id: usize,
    /// Those of the node's CPUs that this process may use.
    pub cpus: Vec<usize>,
}

/// The NUMA nodes that a model is spread over. The default is none, which leaves threads and memory to the system.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nodes(Vec<Node>);

thread_local! {
    /// The nodes that [`Nodes::install`] has set for the job that runs on this thread.
    static INSTALLED: RefCell<Nodes> = RefCell::default();
}

/// Parses a list of CPUs in Linux's `cpulist` format, such as "0-3,8". Returns `None` if it is malformed.
fn parse_cpus(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in list.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u16, u16) = (first.parse().ok()?, last.parse().ok()?);
        cpus.extend(usize::from(first)..=usize::from(last));
    }
    Some(cpus)
}

/// Reads, from sysfs, the nodes that have CPUs which this process may use, in the order of their ids.
/// `GGMILL_NODES_DIR` can name another folder to read instead.
fn read_topology() -> Result<Vec<Node>> {
    let folder = match std::env::var_os("GGMILL_NODES_DIR") {
        Some(folder) => PathBuf::from(folder),
        None => PathBuf::from("/sys/devices/system/node"),
    };
    let entries = std::fs::read_dir(&folder).io_context("read the NUMA nodes", &folder)?;
    let mut nodes = Vec::new();
    for entry in entries.flatten() {
        let name = entry.file_name();
        let Some(id) = name.to_str().and_then(|name| name.strip_prefix("node")?.parse().ok()) else {
            continue;
        };
        let list_path = entry.path().join("cpulist");
        let Some(mut cpus) = parse_cpus(&text::read(&list_path)?) else {
            return Err(Error::file(&list_path, "not a list of CPUs"));
        };
        cpus.retain(|&cpu| affinity::may_use(cpu));
        if !cpus.is_empty() {
            nodes.push(Node { id, cpus });
        }
    }
    nodes.sort_by_key(|node| node.id);
    Ok(nodes)
}

impl Nodes {
    /// Returns the first `count` nodes of this machine, or all of them if `count` is `None`. It fails if this process
    /// cannot use that many.
    pub fn first(count: Option<usize>) -> Result<Self> {
        let mut nodes = read_topology()?;
        let count = count.unwrap_or(nodes.len()).max(1);
        if count > nodes.len() {
            return Err(Error::Request(format!(
                "{count} NUMA nodes were asked for, but this process can use {}",
                nodes.len()
            )));
        }
        nodes.truncate(count);
        Ok(Self(nodes))
    }

    /// Runs `job` on the calling thread, and spreads any model that it loads over these nodes. Jobs on other threads
    /// are not affected. The calling thread is one of those that get pinned, and it stays pinned afterwards.
    pub fn install<T>(&self, job: impl FnOnce() -> T) -> T {
        /// Puts the previous nodes back when it is dropped, even if `job` panics.
        struct Restore(Nodes);
        impl Drop for Restore {
            fn drop(&mut self) {
                INSTALLED.set(std::mem::take(&mut self.0));
            }
        }
        let _restore = Restore(INSTALLED.replace(self.clone()));
        job()
    }

    /// Divides about `threads` threads among the nodes, and returns each node with only the CPUs that its threads are
    /// pinned to. Every node gets the same number of threads, and at least one.
    pub fn binding(&self, threads: usize) -> Vec<Node> {
        let mut threads_per_node = threads / self.0.len().max(1);
        for node in &self.0 {
            threads_per_node = threads_per_node.min(node.cpus.len());
        }
        let mut nodes = self.0.clone();
        for node in &mut nodes {
            node.cpus.truncate(threads_per_node.max(1));
        }
        nodes
    }

    /// Returns the nodes that [`Self::install`] has set on this thread, which outside of it are none.
    pub(crate) fn installed() -> Self {
        INSTALLED.with_borrow(Self::clone)
    }

    /// Moves each node's rows of `matrix` into that node's memory. The system may decline, which costs only speed.
    pub(crate) fn place(&self, matrix: &Linear) {
        for (index, node) in self.0.iter().enumerate() {
            let rows = rows_of_node(index, self.0.len(), matrix.rows());
            let row_bytes = matrix.row_bytes();
            affinity::move_pages_to_node(node.id, &matrix.bytes[rows.start * row_bytes..rows.end * row_bytes]);
        }
    }
}

/// Returns the rows that node `index` of `node_count` owns in a matrix of `row_count` rows. The boundaries are
/// multiples of [`STRIP`], as those of a product's tiles are, so that results are the same as without NUMA.
fn rows_of_node(index: usize, node_count: usize, row_count: usize) -> Range<usize> {
    let strips = row_count.div_ceil(STRIP);
    let first_row = |index: usize| (index * strips / node_count * STRIP).min(row_count);
    first_row(index)..first_row(index + 1)
}

/// Returns the index of the node, among `node_count`, that owns `row` in a matrix of `row_count` rows.
pub(super) fn node_of_row(row: usize, node_count: usize, row_count: usize) -> usize {
    (1..node_count)
        .find(|&index| rows_of_node(index, node_count, row_count).contains(&row))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_of_cpus_parse() {
        assert_eq!(parse_cpus("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        assert_eq!(parse_cpus("\n"), Some(vec![]));
        assert_eq!(parse_cpus("0-x"), None);
    }

    #[test]
    fn nodes_hold_only_for_the_job_that_installed_them() {
        let nodes = Nodes(vec![Node { id: 3, cpus: vec![0] }]);
        nodes.install(|| {
            assert_eq!(Nodes::installed(), nodes);
            assert_eq!(std::thread::spawn(Nodes::installed).join().unwrap(), Nodes::default());
        });
        assert_eq!(Nodes::installed(), Nodes::default());
    }
}
