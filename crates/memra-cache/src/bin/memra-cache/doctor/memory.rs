//! Host memory: how it is pinned, how much of it can be, and where it is.

use memra_core::{Device, Node, Numa, Pinning};
use memra_pinned::{Arena, Headroom};
use serde_json::{Value, json};

use super::Report;
use crate::size::bytes;

pub(super) const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

pub(super) fn examine(device: &Device, wanted: Option<u64>, wsl: bool, report: &mut Report) {
    let (method, part_bytes, how) = match device.abilities().map(|abilities| abilities.pinning) {
        None => ("none", None, "not needed without a GPU".to_owned()),
        Some(Pinning::Allocated) => (
            "allocated",
            None,
            "allocated by the driver, which may allow less than is free".to_owned(),
        ),
        Some(Pinning::Registered { part_bytes }) => {
            let how = format!("registered, in parts of up to {}", bytes(part_bytes.get() as u64));
            ("registered", Some(part_bytes), how)
        }
    };
    report.line("pinning", how);

    let headroom = Headroom::measure();
    let room = headroom.as_ref().map_or("no limit is stated".to_owned(), |headroom| {
        let (usable, limit) = (bytes(headroom.usable()), bytes(headroom.limit));
        format!("up to {usable} now, of the {limit} in {}", headroom.source.display())
    });
    report.line("host tier", room);
    let more = how_to_get_more(headroom.as_ref(), wsl);
    if wanted.is_none() && headroom.as_ref().is_some_and(|headroom| headroom.usable() == 0) {
        report.problem("no_headroom", "there is no room for a host tier", more);
    }
    let trial = wanted.map(|wanted| try_to_reserve(device, wanted, more, report));
    let facts = json!({
        "pinning": method,
        "part_bytes": part_bytes,
        "usable_bytes": headroom.as_ref().map(Headroom::usable),
        "limit_bytes": headroom.as_ref().map(|headroom| headroom.limit),
        "limit_source": headroom.as_ref().map(|headroom| headroom.source.to_string_lossy()),
        "trial": trial,
    });
    report.facts("host_memory", facts);
}

fn try_to_reserve(device: &Device, wanted: u64, more: &str, report: &mut Report) -> Value {
    let seconds = match Arena::reserve(device, wanted as usize) {
        Ok(arena) => {
            let seconds = arena.stats().reserve_time.as_secs_f64();
            let outcome = match device.is_cuda() {
                true => format!("were reserved in {seconds:.2} s"),
                false => "would fit; without a GPU nothing was pinned".to_owned(),
            };
            report.line("", format!("{} {outcome}", bytes(wanted)));
            Some(seconds)
        }
        Err(error) => {
            let what = format!("a host tier of {} does not fit: {error}", bytes(wanted));
            report.problem("no_headroom", what, format!("make it smaller, or {more}"));
            None
        }
    };
    json!({ "bytes": wanted, "reserved": seconds.is_some(), "seconds": seconds })
}

/// The setting behind the tightest limit.
fn how_to_get_more(headroom: Option<&Headroom>, wsl: bool) -> &'static str {
    match headroom.and_then(|headroom| headroom.source.file_name()?.to_str()) {
        Some("node") => "allow more nodes, in `numactl --membind` or cpuset.mems",
        Some("memory.high") => "raise the cgroup's memory.high (systemd's MemoryHigh)",
        Some(file) if file.starts_with("memory.") => {
            "raise the cgroup's limit (`docker run --memory`, a pod's limits.memory, \
             systemd's MemoryMax)"
        }
        _ if wsl => "raise `memory` under [wsl2] in .wslconfig",
        _ => "free some of the machine's memory",
    }
}

/// `choices` is what [`HUGE_PAGES`] holds, as in `always [madvise] never`.
pub(super) fn huge_pages(choices: Option<&str>, report: &mut Report) {
    let chosen = choices.and_then(|choices| Some(choices.split_once('[')?.1.split_once(']')?.0));
    report.line("huge pages", chosen.unwrap_or("not offered by this kernel"));
    report.facts("huge_pages", json!(chosen));
    if chosen == Some("never") {
        let fix = format!("as root, `echo madvise > {HUGE_PAGES}`");
        report.problem("no_huge_pages", "huge pages are off, so a host tier is slower to pin", fix);
    }
}

pub(super) fn nodes(numa: &Numa, report: &mut Report) {
    let nodes = numa.nodes();
    let describe = |&Node { id, total, available, allowed }: &Node| match allowed {
        true => format!("node {id} has {} of {} available", bytes(available), bytes(total)),
        false => format!("node {id} is not allowed"),
    };
    if nodes.is_empty() {
        report.line("NUMA", "no nodes are listed");
    }
    for (row, pair) in nodes.chunks(2).enumerate() {
        let text = pair.iter().map(describe).collect::<Vec<_>>().join("; ");
        report.line(if row == 0 { "NUMA" } else { "" }, text);
    }
    let facts = |node: Node| {
        json!({
            "id": node.id,
            "total_bytes": node.total,
            "available_bytes": node.available,
            "allowed": node.allowed,
        })
    };
    report.facts("numa_nodes", nodes.into_iter().map(facts).collect());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_traced_to_its_own_setting() {
        let mut headroom = Headroom::measure().unwrap();
        for (source, wsl, setting) in [
            ("/sys/devices/system/node", false, "--membind"),
            ("/sys/fs/cgroup/pod/memory.max", true, "--memory"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", false, "--memory"),
            ("/sys/fs/cgroup/memory.high", false, "MemoryHigh"),
            ("/proc/meminfo", true, ".wslconfig"),
            ("/proc/meminfo", false, "free some"),
        ] {
            headroom.source = source.into();
            assert!(how_to_get_more(Some(&headroom), wsl).contains(setting), "{source}");
        }
    }

    #[test]
    fn huge_pages_are_a_problem_only_when_they_are_off() {
        for (choices, problems) in [("always madvise [never]", 1), ("always [madvise] never", 0)] {
            let mut report = Report::default();
            huge_pages(Some(choices), &mut report);
            assert_eq!(report.problems.len(), problems);
        }
    }
}
