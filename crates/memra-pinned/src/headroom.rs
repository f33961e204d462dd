//! How much more memory this process can take without being killed for it.

mod cgroup;

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use memra_core::Numa;

use crate::Error;

const LEAST_MARGIN: u64 = 64 << 20;
const MOST_MARGIN: u64 = 16 << 30;

/// The tightest limit on this process's memory: the machine's, that of the NUMA nodes which the
/// calling thread may use, or that of a cgroup above it.
///
/// Page cache that the kernel can reclaim counts as available. A margin of 1/32 of the limit, but
/// between 64 MiB and 16 GiB, is left for everything else.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Headroom {
    /// The file that states the limit, or for NUMA nodes their folder.
    pub source: PathBuf,
    /// The limit in bytes.
    pub limit: u64,
    /// How many bytes of it are unused or reclaimable.
    pub available: u64,
    /// How many of those are left alone.
    pub margin: u64,
}

impl Headroom {
    /// Reads the limits now. `None` where the system states none.
    pub fn measure() -> Option<Self> {
        Self::measure_under(Path::new("/"))
    }

    /// How many bytes can be pinned.
    pub fn usable(&self) -> u64 {
        self.available.saturating_sub(self.margin)
    }

    /// Refuses `wanted` bytes if the system has less to spare now.
    pub fn check(wanted: usize) -> Result<(), Error> {
        match Self::measure() {
            Some(headroom) if wanted as u64 > headroom.usable() => {
                Err(Error::NoHeadroom { wanted, headroom })
            }
            _ => Ok(()),
        }
    }

    fn measure_under(root: &Path) -> Option<Self> {
        let physical = [machine(root), allowed_nodes(root)].into_iter().flatten();
        physical.chain(cgroup::limits(root)).min_by_key(Self::usable)
    }

    fn new(source: PathBuf, limit: u64, available: u64) -> Self {
        Self { source, limit, available, margin: (limit / 32).clamp(LEAST_MARGIN, MOST_MARGIN) }
    }
}

impl fmt::Display for Headroom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, limit, available, margin } = self;
        let (source, usable) = (source.display(), self.usable());
        write!(
            f,
            "{source} leaves {usable} ({available} of {limit} available, less a margin of {margin})"
        )
    }
}

fn machine(root: &Path) -> Option<Headroom> {
    let source = root.join("proc/meminfo");
    let text = fs::read_to_string(&source).ok()?;
    let bytes = |name| field(&text, name)?.checked_mul(1024);
    Some(Headroom::new(source, bytes("MemTotal:")?, bytes("MemAvailable:")?))
}

/// The limit that `cpuset.mems` or `numactl --membind` sets. A process that fills its nodes is
/// killed, however much is free on the others.
fn allowed_nodes(root: &Path) -> Option<Headroom> {
    let numa = Numa::under(root);
    let (allowed, forbidden): (Vec<_>, Vec<_>) =
        numa.nodes().into_iter().partition(|node| node.allowed);
    if allowed.is_empty() || forbidden.is_empty() {
        return None;
    }
    let limit = allowed.iter().map(|node| node.total).fold(0, u64::saturating_add);
    let available = allowed.iter().map(|node| node.available).fold(0, u64::saturating_add);
    Some(Headroom::new(numa.folder(), limit, available))
}

/// The number on the line that starts with the word `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const SERVER: (&str, &str) =
        ("proc/meminfo", "MemTotal: 2147483648 kB\nMemAvailable: 2097152000 kB\n");
    const V2: (&str, &str) =
        ("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");

    fn measure(files: &[(&str, &str)]) -> Option<Headroom> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Headroom::measure_under(root.path())
    }

    #[test]
    fn the_margin_suits_a_laptop_and_a_server() {
        let laptop =
            ("proc/meminfo", "MemTotal: 8388608 kB\nMemFree: 1 kB\nMemAvailable: 2097152 kB\n");
        assert_eq!(measure(&[laptop]).unwrap().usable(), 2 * GIB - GIB / 4);
        assert_eq!(measure(&[SERVER]).unwrap().usable(), 1984 * GIB);
    }

    #[test]
    fn a_v2_limit_on_an_ancestor_binds_and_its_cache_counts_as_free() {
        let headroom = measure(&[
            SERVER,
            V2,
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "34359738368\n"),
            ("sys/fs/cgroup/pod/memory.current", "32212254720\n"),
            (
                "sys/fs/cgroup/pod/memory.stat",
                "shmem 999\nactive_file 1073741824\ninactive_file 4294967296\n",
            ),
        ])
        .unwrap();
        assert_eq!((headroom.available, headroom.usable()), (7 * GIB, 6 * GIB));
        assert!(headroom.source.ends_with("pod/memory.max"));
    }

    #[test]
    fn a_v1_limit_is_found_where_a_container_mounts_only_its_own_group() {
        let headroom = measure(&[
            SERVER,
            ("proc/self/cgroup", "5:cpu:/elsewhere\n4:memory:/docker/abc\n0::/\n"),
            (
                "proc/self/mountinfo",
                "1 0 0:1 /docker/abc /my\\040groups ro - cgroup cgroup rw,memory\n",
            ),
            ("my groups/memory.limit_in_bytes", "4294967296\n"),
            ("my groups/memory.usage_in_bytes", "3221225472\n"),
            ("my groups/memory.stat", "inactive_file 5\ntotal_inactive_file 1073741824\n"),
        ]);
        assert_eq!(headroom.unwrap().available, 2 * GIB);
    }

    #[test]
    fn a_v1_limit_binds_from_a_group_above_the_mount() {
        let headroom = measure(&[
            SERVER,
            ("proc/self/cgroup", "4:memory:/pod/app\n"),
            ("proc/self/mountinfo", "1 0 0:1 /pod/app /groups ro - cgroup cgroup rw,memory\n"),
            ("groups/memory.limit_in_bytes", "9223372036854771712\n"),
            ("groups/memory.usage_in_bytes", "1073741824\n"),
            ("groups/memory.stat", "hierarchical_memory_limit 4294967296\n"),
        ]);
        assert_eq!(headroom.unwrap().available, 3 * GIB);
    }

    #[test]
    fn of_several_mounts_the_one_that_shows_our_ancestors_is_read() {
        let mounts = "1 0 0:1 /other /other rw - cgroup2 none rw\n\
                      2 0 0:1 /a\\134x2db /all rw - cgroup2 none rw\n\
                      3 0 0:1 /a\\134x2db/app /own rw - cgroup2 none rw\n";
        let headroom = measure(&[
            SERVER,
            ("proc/self/cgroup", "0::/a\\x2db/app\n"),
            ("proc/self/mountinfo", mounts),
            ("other/memory.max", "1073741824\n"),
            ("all/memory.max", "2147483648\n"),
            ("own/memory.max", "4294967296\n"),
        ]);
        assert_eq!(headroom.unwrap().limit, 2 * GIB);
    }

    /// Two sockets of 1 TiB. The first has 100 GiB free and 28 GiB of caches, and the second 900.
    fn on_two_sockets(mems_allowed: &str, policy: &str) -> Headroom {
        let first = "Node 0 MemTotal: 1073741824 kB\nNode 0 MemFree: 104857600 kB\n\
                     Node 0 Active(anon): 999 kB\nNode 0 Active(file): 8388608 kB\n\
                     Node 0 Inactive(file): 16777216 kB\nNode 0 SReclaimable: 4194304 kB\n";
        let second = "Node 1 MemTotal: 1073741824 kB\nNode 1 MemFree: 943718400 kB\n";
        let status = format!("Mems_allowed:\t00000003\nMems_allowed_list:\t{mems_allowed}\n");
        let maps = format!("55d0c0a00000 {policy} file=/bin/engine N0=2\n7f00 bind:1 anon=1\n");
        measure(&[
            SERVER,
            ("sys/devices/system/node/has_memory", "0-1\n"),
            ("sys/devices/system/node/node0/meminfo", first),
            ("sys/devices/system/node/node1/meminfo", second),
            ("proc/thread-self/status", &status),
            ("proc/thread-self/numa_maps", &maps),
        ])
        .unwrap()
    }

    #[test]
    fn only_the_nodes_of_a_cpuset_or_a_bind_policy_count() {
        for (mems_allowed, policy, available) in [
            ("0", "default", 128),
            ("1", "default", 900),
            ("0-1", "bind:0", 128),
            ("0-1", "bind=static:1", 900),
            ("0", "bind=static|balancing:0-1", 128),
        ] {
            let headroom = on_two_sockets(mems_allowed, policy);
            assert_eq!((headroom.limit, headroom.available), (1024 * GIB, available * GIB));
            assert!(headroom.source.ends_with("system/node"));
        }
    }

    #[test]
    fn a_policy_that_can_fall_back_on_any_node_sets_no_limit() {
        for policy in
            ["default", "local", "prefer:0", "prefer (many):0", "interleave:0", "bind:0-1"]
        {
            assert_eq!(on_two_sockets("0-1", policy).usable(), 1984 * GIB, "{policy}");
        }
    }

    #[test]
    fn missing_and_garbled_files_are_tolerated() {
        assert_eq!(measure(&[]), None);
        assert_eq!(
            measure(&[("proc/meminfo", "MemTotal: lots"), ("proc/self/cgroup", "\0:")]),
            None
        );
        let only_a_limit =
            [V2, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.high", "1073741824")];
        assert_eq!(measure(&only_a_limit).unwrap().available, GIB);
    }
}
