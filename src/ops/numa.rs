//! Tensor parallelism across NUMA nodes: each node's pinned threads own a share of every matrix's rows, and that share
//! lies in the node's memory.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::Linear;
use crate::common::error::{Doing, Error, Result};
use crate::common::text;
use crate::sys::affinity;
use ggmill_kernels::STRIP;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub id: usize,
    pub cpus: Vec<usize>,
}

/// Pinning is a property of the process, so this is too.
static NODES: OnceLock<Vec<Node>> = OnceLock::new();

/// The nodes in use; none unless [`spread_over`] was called.
pub(crate) fn nodes() -> &'static [Node] {
    NODES.get().map_or(&[], Vec::as_slice)
}

/// Parses a list such as "0-3,8".
fn parse_cpus(list: &str) -> Option<Vec<usize>> {
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse::<u16>().ok()?.into()..usize::from(last.parse::<u16>().ok()?) + 1)
    };
    Some(
        list.trim()
            .split_terminator(',')
            .map(run)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect(),
    )
}

/// The nodes that have CPUs which this process may use. `GGMILL_NODES_DIR` can stand in for the system's folder.
fn topology() -> Result<Vec<Node>> {
    let folder = std::env::var_os("GGMILL_NODES_DIR").map_or_else(|| "/sys/devices/system/node".into(), PathBuf::from);
    let mut nodes = Vec::new();
    for entry in std::fs::read_dir(&folder)
        .doing("read the NUMA nodes", &folder)?
        .flatten()
    {
        if let Some(id) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix("node")?.parse().ok())
        {
            let list = Path::new(&entry.path()).join("cpulist");
            let mut cpus = parse_cpus(&text::read(&list)?).ok_or_else(|| Error::file(&list, "not a list of CPUs"))?;
            cpus.retain(|&cpu| affinity::may_use(cpu));
            nodes.extend((!cpus.is_empty()).then_some(Node { id, cpus }));
        }
    }
    nodes.sort_by_key(|node| node.id);
    Ok(nodes)
}

/// Makes all later pools and models use the first `count` nodes, or all.
pub(crate) fn spread_over(count: Option<usize>) -> Result<()> {
    let mut nodes = topology()?;
    let count = count.unwrap_or(nodes.len()).max(1);
    if count > nodes.len() {
        return Err(Error::Request(format!(
            "{count} NUMA nodes were asked for, but this process can use {}",
            nodes.len()
        )));
    }
    nodes.truncate(count);
    NODES.get_or_init(|| nodes);
    Ok(())
}

/// For about `threads` threads, each one's index in [`nodes`] and its CPU. Every node gets the same number.
pub(crate) fn seats(threads: usize) -> Vec<(usize, usize)> {
    let each = nodes()
        .iter()
        .map(|node| node.cpus.len())
        .fold(threads / nodes().len().max(1), usize::min)
        .max(1);
    nodes()
        .iter()
        .enumerate()
        .flat_map(|(index, node)| node.cpus[..each].iter().map(move |&cpu| (index, cpu)))
        .collect()
}

/// The rows of a matrix that node number `index` owns: whole strips, so that results are the same as with no nodes.
pub(crate) fn share(index: usize, rows: usize) -> Range<usize> {
    let edge = |index: usize| (index * rows.div_ceil(STRIP) / nodes().len() * STRIP).min(rows);
    edge(index)..edge(index + 1)
}

/// Moves each node's share of `matrix` into its memory. The system may decline, which costs only speed.
pub(crate) fn place(matrix: &Linear) {
    for (index, node) in nodes().iter().enumerate() {
        let rows = share(index, matrix.rows());
        let row_bytes = matrix.row_bytes();
        affinity::move_to(node.id, &matrix.bytes[rows.start * row_bytes..rows.end * row_bytes]);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_of_cpus_parse() {
        assert_eq!(super::parse_cpus("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        assert_eq!(super::parse_cpus("\n"), Some(vec![]));
        assert_eq!(super::parse_cpus("0-x"), None);
    }
}
