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
    usage: &'static str,
    /// Lines of `memory.stat`. The file lists leave out shared memory, which cannot be dropped.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        file_system: "cgroup",
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
    Version {
        file_system: "cgroup2",
        controller: "",
        // Above `memory.high` a group is throttled, and pinned pages can never relieve it.
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

pub(super) fn limits(root: &Path) -> Vec<Headroom> {
    let mut limits = Vec::new();
    for version in &VERSIONS {
        let Some((mount, group)) = version.locate(root) else { continue };
        for folder in group.ancestors().map(|group| mount.join(group)) {
            limits.extend(version.limits.iter().filter_map(|name| version.limit(&folder, name)));
        }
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
        read(&root.join("proc/self/mountinfo")).lines().find_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let mut file_system = file_system.split(' ');
            let ours = file_system.next()? == self.file_system
                && (self.controller.is_empty() || names_us(file_system.nth(1)?));
            let mut paths = mount.split(' ').skip(3).map(|path| path.replace("\\040", " "));
            let (top_group, mount_point) = (paths.next()?, paths.next()?);
            // Our group may be named from outside the mount. Its top group still limits us.
            let below = group.strip_prefix(top_group).unwrap_or(Path::new(""));
            ours.then(|| (root.join(mount_point.trim_start_matches('/')), below.to_owned()))
        })
    }

    fn limit(&self, folder: &Path, name: &str) -> Option<Headroom> {
        let number = |name| read(&folder.join(name)).trim().parse::<u64>().ok();
        let limit = number(name)?;
        let stat = read(&folder.join("memory.stat"));
        let reclaimable = self.reclaimable.iter().filter_map(|name| field(&stat, name));
        let held = reclaimable.fold(number(self.usage).unwrap_or(0), u64::saturating_sub);
        Some(Headroom::new(folder.join(name), limit, limit.saturating_sub(held)))
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
