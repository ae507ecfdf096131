//! Tensor parallelism across NUMA nodes: each node's pinned threads own a share of every matrix's rows, and that share
//! lies in the node's memory.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::Linear;
use crate::error::{Doing, Error, Result};
use crate::kernels::STRIP;
use crate::text;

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
    Some(list.trim().split_terminator(',').map(run).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The nodes that have CPUs which this process may use. `GGMILL_NODES_DIR` can stand in for the system's folder.
fn topology() -> Result<Vec<Node>> {
    let folder = std::env::var_os("GGMILL_NODES_DIR").map_or_else(|| "/sys/devices/system/node".into(), PathBuf::from);
    let mut nodes = Vec::new();
    for entry in std::fs::read_dir(&folder).doing("read the NUMA nodes", &folder)?.flatten() {
        if let Some(id) = entry.file_name().to_str().and_then(|name| name.strip_prefix("node")?.parse().ok()) {
            let list = Path::new(&entry.path()).join("cpulist");
            let mut cpus = parse_cpus(&text::read(&list)?).ok_or_else(|| Error::file(&list, "not a list of CPUs"))?;
            cpus.retain(|&cpu| system::may_use(cpu));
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
    let each = nodes().iter().map(|node| node.cpus.len()).fold(threads / nodes().len().max(1), usize::min).max(1);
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
        let (rows, row_bytes) = (share(index, matrix.rows()), matrix.ty.bytes_for(matrix.columns));
        system::move_to(node.id, &matrix.bytes[rows.start * row_bytes..rows.end * row_bytes]);
    }
}

pub(super) use system::pin;

#[cfg(target_os = "linux")]
mod system {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    pub fn may_use(cpu: usize) -> bool {
        cpu < CpuSet::MAX_CPU && sched_getaffinity(None).is_ok_and(|allowed| allowed.is_set(cpu))
    }

    /// Keeps the calling thread on `cpu`.
    pub fn pin(cpu: usize) {
        let mut only = CpuSet::new();
        only.set(cpu);
        let _costs_only_speed = sched_setaffinity(None, &only);
    }

    #[allow(unsafe_code)]
    pub fn move_to(node: usize, bytes: &[u8]) {
        const MOVE_OWN_PAGES: libc::c_int = 2;
        // Only a page that is mapped can move, so each is read first.
        let touch = |page: &[u8]| (std::hint::black_box(page[0]), page.as_ptr()).1;
        let pages = Vec::from_iter(bytes.chunks(4096).map(touch));
        let (targets, mut statuses) = (vec![node as libc::c_int; pages.len()], vec![0 as libc::c_int; pages.len()]);
        // SAFETY: the three arrays have the length that is passed, and moving a page changes neither its address nor
        // its contents.
        unsafe {
            libc::syscall(
                libc::SYS_move_pages,
                0,
                pages.len(),
                pages.as_ptr(),
                targets.as_ptr(),
                statuses.as_mut_ptr(),
                MOVE_OWN_PAGES,
            )
        };
    }
}

/// Other systems show no nodes.
#[cfg(not(target_os = "linux"))]
mod system {
    pub fn may_use(_cpu: usize) -> bool {
        false
    }

    pub fn pin(_cpu: usize) {}

    pub fn move_to(_node: usize, _bytes: &[u8]) {}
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
