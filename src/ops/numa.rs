//! Tensor parallelism across NUMA nodes: each node's pinned threads own a share of every matrix's rows, and that share
//! lies in the node's memory.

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
    /// The system's number for it.
    pub id: usize,
    /// Its CPUs, as far as this process may use them.
    pub cpus: Vec<usize>,
}

/// The NUMA nodes that a model is spread over. The default is none, which leaves threads and memory to the system.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nodes(Vec<Node>);

thread_local! {
    /// What [`Nodes::install`] has set for the job that runs on this thread.
    static INSTALLED: RefCell<Nodes> = RefCell::default();
}

/// Parses a list such as "0-3,8".
fn parse_cpus(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for run in list.trim().split_terminator(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let (first, last): (u16, u16) = (first.parse().ok()?, last.parse().ok()?);
        cpus.extend(usize::from(first)..=usize::from(last));
    }
    Some(cpus)
}

/// The nodes that have CPUs which this process may use. `GGMILL_NODES_DIR` can stand in for the system's folder.
fn topology() -> Result<Vec<Node>> {
    let folder = std::env::var_os("GGMILL_NODES_DIR").map_or_else(|| "/sys/devices/system/node".into(), PathBuf::from);
    let entries = std::fs::read_dir(&folder).io_context("read the NUMA nodes", &folder)?;
    let mut nodes = Vec::new();
    for entry in entries.flatten() {
        let name = entry.file_name();
        let Some(id) = name.to_str().and_then(|name| name.strip_prefix("node")?.parse().ok()) else {
            continue;
        };
        let list = entry.path().join("cpulist");
        let mut cpus = parse_cpus(&text::read(&list)?).ok_or_else(|| Error::file(&list, "not a list of CPUs"))?;
        cpus.retain(|&cpu| affinity::may_use(cpu));
        if !cpus.is_empty() {
            nodes.push(Node { id, cpus });
        }
    }
    nodes.sort_by_key(|node| node.id);
    Ok(nodes)
}

impl Nodes {
    /// The first `count` nodes of this machine, or all of them.
    pub fn first(count: Option<usize>) -> Result<Self> {
        let mut nodes = topology()?;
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

    /// Runs `job` on the calling thread, and spreads any model that it loads over these nodes. Jobs on other threads are
    /// not affected. The calling thread is one of those that get pinned, and it stays pinned afterwards.
    pub fn install<T>(&self, job: impl FnOnce() -> T) -> T {
        struct Restore(Nodes);
        impl Drop for Restore {
            fn drop(&mut self) {
                INSTALLED.set(std::mem::take(&mut self.0));
            }
        }
        let _even_after_a_panic = Restore(INSTALLED.replace(self.clone()));
        job()
    }

    /// For about `threads` threads, each node with the CPUs that its threads are pinned to. All get the same number.
    pub fn binding(&self, threads: usize) -> Vec<Node> {
        let even_share = threads / self.0.len().max(1);
        let sizes = self.0.iter().map(|node| node.cpus.len());
        let each = sizes.fold(even_share, usize::min).max(1);
        let mut nodes = self.0.clone();
        for node in &mut nodes {
            node.cpus.truncate(each);
        }
        nodes
    }

    pub(crate) fn installed() -> Self {
        INSTALLED.with_borrow(Self::clone)
    }

    /// Moves each node's share of `matrix` into its memory. The system may decline, which costs only speed.
    pub(crate) fn place(&self, matrix: &Linear) {
        for (index, node) in self.0.iter().enumerate() {
            let rows = share(index, self.0.len(), matrix.rows());
            let row_bytes = matrix.row_bytes();
            affinity::move_to(node.id, &matrix.bytes[rows.start * row_bytes..rows.end * row_bytes]);
        }
    }
}

/// The rows of a matrix that node `index` of `nodes` owns: whole strips, so that results are the same as with no nodes.
pub(super) fn share(index: usize, nodes: usize, rows: usize) -> Range<usize> {
    let edge = |index: usize| (index * rows.div_ceil(STRIP) / nodes * STRIP).min(rows);
    edge(index)..edge(index + 1)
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
