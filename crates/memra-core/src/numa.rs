//! The machine's memory nodes: which of them this thread may use, and which is next to a GPU.

use std::fs::{self, File};
use std::io::Read;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

/// Lists of more CPUs or nodes than this are garbled.
const MOST_IDS: usize = 1 << 16;

/// What Linux says of NUMA, in `/sys` and `/proc` under some root. A machine without NUMA, or one
/// that hides these files, has no nodes.
#[derive(Clone, Debug)]
pub struct Numa {
    root: PathBuf,
}

/// A NUMA node that has memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// Its number.
    pub id: usize,
    /// Its memory, in bytes.
    pub total: u64,
    /// How many of those bytes are free, or are caches that the kernel can drop.
    pub available: u64,
    /// Whether the thread's cpuset and memory policy both let it take memory from this node.
    pub allowed: bool,
}

impl Numa {
    /// This machine.
    pub fn system() -> Self {
        Self::under(Path::new("/"))
    }

    /// The machine whose `sys` and `proc` folders are in `root`.
    pub fn under(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    /// The folder that describes the nodes.
    pub fn folder(&self) -> PathBuf {
        self.root.join("sys/devices/system/node")
    }

    /// The nodes that have memory, as they are now.
    pub fn nodes(&self) -> Vec<Node> {
        let restrictions = [self.cpuset_nodes(), self.bound_nodes()];
        let node = |id| {
            let meminfo =
                fs::read_to_string(self.folder().join(format!("node{id}/meminfo"))).ok()?;
            // A line reads `Node 0 MemFree: 123 kB`.
            let bytes = |name: &str| {
                let mut words = meminfo.split_whitespace().skip_while(|word| *word != name);
                words.nth(1)?.parse::<u64>().ok()?.checked_mul(1024)
            };
            let caches = ["Active(file):", "Inactive(file):", "SReclaimable:"].map(bytes);
            Some(Node {
                id,
                total: bytes("MemTotal:")?,
                available: caches
                    .into_iter()
                    .flatten()
                    .fold(bytes("MemFree:")?, u64::saturating_add),
                allowed: restrictions.iter().flatten().all(|ids| ids.contains(&id)),
            })
        };
        let ids = read_list(&self.folder().join("has_memory"));
        ids.into_iter().flatten().filter_map(node).collect()
    }

    /// The node that the PCI device at `address` hangs from, if the firmware says.
    pub fn node_of(&self, address: &str) -> Option<usize> {
        let file = self.root.join("sys/bus/pci/devices").join(address).join("numa_node");
        // It holds -1 where the node is unknown.
        fs::read_to_string(file).ok()?.trim().parse().ok()
    }

    /// The CPUs of `node` that this thread may run on.
    pub fn allowed_cpus(&self, node: usize) -> Vec<usize> {
        let mut cpus =
            read_list(&self.folder().join(format!("node{node}/cpulist"))).unwrap_or_default();
        if let Some(allowed) = self.status_list("Cpus_allowed_list:") {
            cpus.retain(|cpu| allowed.contains(cpu));
        }
        cpus
    }

    fn cpuset_nodes(&self) -> Option<Vec<usize>> {
        self.status_list("Mems_allowed_list:")
    }

    fn status_list(&self, name: &str) -> Option<Vec<usize>> {
        let status = fs::read(self.root.join("proc/thread-self/status")).ok()?;
        parse_list(String::from_utf8_lossy(&status).lines().find_map(|l| l.strip_prefix(name))?)
    }

    /// The nodes of a `bind` policy, as `numactl --membind` sets. Other policies fall back on any
    /// node. Containers often forbid `get_mempolicy`, but `numa_maps` shows the thread's policy for
    /// each mapping that has none of its own, such as the first, which is the program's.
    fn bound_nodes(&self) -> Option<Vec<usize>> {
        // Each line costs a walk of a mapping's pages, so only the first is asked for.
        let mut start = Vec::new();
        let maps = File::open(self.root.join("proc/thread-self/numa_maps")).ok()?;
        maps.take(128).read_to_end(&mut start).ok()?;
        let start = String::from_utf8_lossy(&start);
        let (mode, nodes) = start.split_whitespace().nth(1)?.split_once(':')?;
        // Flags follow an equals sign, as in `bind=static:0-1`.
        (mode.split('=').next() == Some("bind")).then(|| parse_list(nodes))?
    }
}

/// Moves this thread onto `cpus`, if there are any, so that Linux takes the pages that it touches
/// first from their node while that has room. Unlike `mbind`, this yields to a policy that the user
/// has set, and needs no privilege in a container.
pub(crate) fn run_on(cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    if !cpus.is_empty() {
        use rustix::thread::{CpuSet, sched_setaffinity};
        let mut set = CpuSet::new();
        cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
        // Memory on a far node is slower, and still works.
        let _ = sched_setaffinity(None, &set);
    }
}

/// Does `work` on a thread that runs on `cpus`, or on this one if there are none or no thread starts.
pub(crate) fn on_cpus<T: Send>(cpus: &[usize], work: impl Fn() -> T + Sync) -> T {
    thread::scope(|scope| {
        let moved = || {
            run_on(cpus);
            work()
        };
        match (!cpus.is_empty()).then(|| thread::Builder::new().spawn_scoped(scope, moved)) {
            Some(Ok(thread)) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            _ => work(),
        }
    })
}

fn read_list(file: &Path) -> Option<Vec<usize>> {
    parse_list(&fs::read_to_string(file).ok()?)
}

/// Reads a list such as `0-3,8`.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut ids = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let last = last.parse().ok().filter(|&last| last < MOST_IDS)?;
        ids.extend(first.parse::<usize>().ok()?..=last);
    }
    Some(ids)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_sockets(status: &str) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("sys/devices/system/node/node0/cpulist", "0-3,8-11\n"),
            ("sys/devices/system/node/node1/cpulist", "4-7,12-15\n"),
            ("sys/bus/pci/devices/0000:db:00.0/numa_node", "1\n"),
            ("sys/bus/pci/devices/0000:01:00.0/numa_node", "-1\n"),
            ("proc/thread-self/status", status),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn a_gpus_memory_is_touched_from_the_allowed_cpus_of_its_own_node() {
        for (allowed, near) in [("0-15", &[4, 5, 6, 7, 12, 13, 14, 15][..]), ("2-5", &[4, 5])] {
            let root = two_sockets(&format!("Name:\tx\nCpus_allowed_list:\t{allowed}\n"));
            let numa = Numa::under(root.path());
            assert_eq!(numa.allowed_cpus(numa.node_of("0000:db:00.0").unwrap()), near);
        }
    }

    #[test]
    fn a_gpu_of_no_node_or_of_a_forbidden_one_has_no_preference() {
        let root = two_sockets("Cpus_allowed_list:\t0-3\n");
        let numa = Numa::under(root.path());
        assert_eq!(numa.allowed_cpus(1), []);
        assert_eq!([numa.node_of("0000:01:00.0"), numa.node_of("0000:02:00.0")], [None, None]);
    }

    #[test]
    fn work_runs_on_the_cpus_asked_for_and_the_caller_stays_where_it_was() {
        let allowed = || Numa::system().status_list("Cpus_allowed_list:").unwrap();
        let before = allowed();
        let last = &before[before.len() - 1..];
        assert_eq!(on_cpus(last, allowed), last);
        assert_eq!(on_cpus(&[], allowed), before);
        assert_eq!(allowed(), before);
    }

    #[test]
    fn garbled_lists_are_no_lists() {
        for text in ["", "x", "0-", "0-99999999999", "1,,2"] {
            assert_eq!(parse_list(text), None, "{text}");
        }
    }
}
