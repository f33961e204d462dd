//! The memory limits of this process's control group and of every group above it.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Headroom, field};

/// What one version of cgroups calls things.
struct Version {
    file_system: &'static str,
    /// As listed in `/proc/self/cgroup`, where version 2 lists none.
    controller: &'static str,
    limits: &'static [&'static str],
    /// The line of `memory.stat` with the tightest limit of any group above, even one that a
    /// container cannot see. What that group's other members use is not known.
    inherited: Option<&'static str>,
    usage: &'static str,
    /// Lines of `memory.stat`. The file lists leave out shared memory, which cannot be dropped.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        file_system: "cgroup",
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        inherited: Some("hierarchical_memory_limit"),
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
    Version {
        file_system: "cgroup2",
        controller: "",
        // Above `memory.high` a group is throttled, and pinned pages can never relieve it.
        limits: &["memory.max", "memory.high"],
        inherited: None,
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

pub(super) fn limits(root: &Path) -> Vec<Headroom> {
    let mut limits = Vec::new();
    for version in &VERSIONS {
        let Some((mount, group)) = version.locate(root) else { continue };
        limits.extend(group.ancestors().flat_map(|group| version.limits(&mount.join(group))));
    }
    limits
}

impl Version {
    /// Where the hierarchy is mounted, and the path from there to our group.
    fn locate(&self, root: &Path) -> Option<(PathBuf, PathBuf)> {
        let names_us = |list: &str| list.split(',').any(|name| name == self.controller);
        let groups = read(&root.join("proc/self/cgroup"));
        let group = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            names_us(controllers).then_some(Path::new(path))
        })?;
        let mounts = read(&root.join("proc/self/mountinfo"));
        let mounts = mounts.lines().filter_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let mut file_system = file_system.split(' ');
            let ours = file_system.next()? == self.file_system
                && (self.controller.is_empty() || names_us(file_system.nth(1)?));
            let mut paths = mount.split(' ').skip(3).map(unescape);
            let (top_group, mount_point) = (paths.next()?, paths.next()?);
            let below = group.strip_prefix(top_group).ok();
            ours.then(|| (root.join(mount_point.trim_start_matches('/')), below))
        });
        // Each mount may show another part of the hierarchy: take the one with the most above us.
        // If our group is named from outside them all, a mount's top group stands in for it.
        let depth = |below: &Option<&Path>| below.map(|below| below.components().count());
        let (mount, below) = mounts.max_by_key(|(_, below)| depth(below))?;
        Some((mount, below.unwrap_or(Path::new("")).to_owned()))
    }

    /// The limits that one group states.
    fn limits(&self, folder: &Path) -> Vec<Headroom> {
        let number = |name| read(&folder.join(name)).trim().parse::<u64>().ok();
        let stat = read(&folder.join("memory.stat"));
        let reclaimable = self.reclaimable.iter().filter_map(|name| field(&stat, name));
        let held = reclaimable.fold(number(self.usage).unwrap_or(0), u64::saturating_sub);
        let own = self.limits.iter().filter_map(|&name| Some((name, number(name)?)));
        let inherited = self.inherited.and_then(|name| Some(("memory.stat", field(&stat, name)?)));
        own.chain(inherited)
            .map(|(name, limit)| {
                Headroom::new(folder.join(name), limit, limit.saturating_sub(held))
            })
            .collect()
    }
}

/// A path of `mountinfo`, which writes four characters in octal.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
