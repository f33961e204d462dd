//! The driver, the cards and their links to the host.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use memra_core::{DType, Device, Numa, Stream};
use memra_pinned::PinnedBuf;
use memra_tensor::Root;
use serde_json::{Value, json};

use super::{Report, setting};
use crate::size::bytes;

const PROBE_BYTES: usize = 64 << 20;
const PROBES: usize = 5;
const OLDEST_ARCHITECTURE: u32 = 80;

/// Returns the first GPU that works.
pub(super) fn examine(numa: &Numa, report: &mut Report) -> Option<Device> {
    let (mut first, mut all) = (None, Vec::new());
    for ordinal in 0..driver(report) {
        let open = |device: Device| Ok((card(&device, ordinal, numa, report)?, device));
        match Device::cuda(ordinal).map_err(anyhow::Error::from).and_then(open) {
            Ok((facts, device)) => {
                all.push(facts);
                first.get_or_insert(device);
            }
            Err(error) => {
                all.push(json!({ "ordinal": ordinal, "error": error.to_string() }));
                report.problem(
                    "gpu_unusable",
                    format!("cuda:{ordinal} cannot be used: {error}"),
                    "free it if `nvidia-smi` shows it full or exclusive, \
                     or leave it out of CUDA_VISIBLE_DEVICES",
                );
            }
        }
    }
    report.facts("gpus", all.into());
    first
}

/// Returns how many GPUs there are.
fn driver(report: &mut Report) -> usize {
    let version = setting("/sys/module/nvidia/version");
    let cuda = Device::cuda_driver_version().ok().map(|(major, minor)| format!("{major}.{minor}"));
    let count = Device::cuda_count();
    let text = match (&version, &cuda) {
        (Some(version), Some(cuda)) => format!("{version}, for CUDA {cuda}"),
        (None, Some(cuda)) => format!("for CUDA {cuda}"),
        (_, None) => "none, so Memra runs on the CPU".to_owned(),
    };
    report.line("driver", text);
    report.facts("driver", json!({ "version": version, "cuda": cuda, "usable": count.is_ok() }));
    count.unwrap_or_else(|error| {
        let fix = match cuda {
            None => "install NVIDIA's driver, 550 or later; start a container with `--gpus all`",
            Some(_) => "use driver 550 or later, and check CUDA_VISIBLE_DEVICES and `nvidia-smi`",
        };
        report.problem("no_cuda", error.to_string(), fix);
        0
    })
}

fn card(device: &Device, ordinal: usize, numa: &Numa, report: &mut Report) -> Result<Value> {
    let (card, architecture) = (device.card()?, device.architecture()?);
    let (name, node) = (format!("cuda:{ordinal}"), numa.node_of(&card.pci_address));
    let (up, down) = measure_link(device)?;
    let stream_writes = device.abilities().is_some_and(|abilities| abilities.stream_writes);
    let words = if stream_writes { "stream" } else { "kernel" };
    let [free, total] = [card.free_bytes, card.total_bytes].map(|size| bytes(size as u64));
    let place = node.map(|node| format!(", node {node}")).unwrap_or_default();
    report.line(&name, format!("{}, sm_{architecture}, {free} of {total} free{place}", card.name));
    report.line(
        "",
        format!(
            "link {:.1} GB/s to the card and {:.1} back; a {words} writes completion words",
            up / 1e9,
            down / 1e9
        ),
    );

    if architecture < OLDEST_ARCHITECTURE {
        report.problem(
            "gpu_too_old",
            format!("{name} is sm_{architecture}, and Memra's kernels need sm_80 or later"),
            "leave it out of CUDA_VISIBLE_DEVICES",
        );
    }
    check_lanes(&name, &Path::new("/sys/bus/pci/devices").join(&card.pci_address), report);
    node.into_iter().for_each(|node| check_node(&name, node, numa, report));
    Ok(json!({
        "ordinal": ordinal,
        "name": card.name,
        "architecture": architecture,
        "total_bytes": card.total_bytes,
        "free_bytes": card.free_bytes,
        "pci_address": card.pci_address,
        "node": node,
        "upload_bytes_per_second": up.round(),
        "download_bytes_per_second": down.round(),
        "words_written_by": words,
    }))
}

/// Bytes a second from pinned memory to the device, and back.
fn measure_link(device: &Device) -> Result<(f64, f64)> {
    let mut host = PinnedBuf::zeroed(device, PROBE_BYTES)?.into_root();
    let (mut card, stream) = (Root::alloc(device, PROBE_BYTES)?, device.stream()?);
    Ok((best_rate(&mut card, &host, &stream)?, best_rate(&mut host, &card, &stream)?))
}

fn best_rate(to: &mut Root, from: &Root, stream: &Stream) -> Result<f64> {
    let (mut to, from) =
        (to.view_mut(DType::U8, &[PROBE_BYTES])?, from.view(DType::U8, &[PROBE_BYTES])?);
    let mut best = Duration::MAX;
    for _ in 0..PROBES {
        let start = Instant::now();
        to.copy_from(&from, stream)?;
        stream.synchronize()?;
        best = best.min(start.elapsed());
    }
    Ok(PROBE_BYTES as f64 / best.as_secs_f64())
}

/// An idle card narrows its link, so this is asked just after the link has been busy.
fn check_lanes(name: &str, folder: &Path, report: &mut Report) {
    let lanes = |file| setting(folder.join(file))?.parse().ok().filter(|n| (1..=32u32).contains(n));
    if let (Some(now), Some(most)) = (lanes("current_link_width"), lanes("max_link_width"))
        && now < most
    {
        report.problem(
            "narrow_link",
            format!("{name} has {now} of its {most} PCIe lanes, which slows the host tier"),
            format!(
                "put it in a slot with {most} lanes, or change the firmware's bifurcation setting"
            ),
        );
    }
}

fn check_node(name: &str, node: usize, numa: &Numa, report: &mut Report) {
    let Some(own) = numa.nodes().into_iter().find(|own| own.id == node) else { return };
    if !own.allowed || numa.allowed_cpus(node).is_empty() {
        let lacking = if own.allowed { "CPUs" } else { "memory" };
        report.problem(
            "far_memory",
            format!(
                "{name} is on node {node}, whose {lacking} this process may not use, \
                 so its host tier is far from it"
            ),
            format!(
                "run under `numactl --cpunodebind={node} --preferred={node}`, \
                 with that node in cpuset.cpus and cpuset.mems"
            ),
        );
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn files(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().map(|(path, text)| (root.path().join(path), text)) {
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, text))
                .unwrap();
        }
        root
    }

    #[test]
    fn a_card_with_fewer_lanes_than_it_could_have_is_a_problem() {
        for (now, most, problems) in [("4", "16", 1), ("16", "16", 0), ("0", "255", 0)] {
            let folder = files(&[("current_link_width", now), ("max_link_width", most)]);
            let mut report = Report::default();
            check_lanes("cuda:0", folder.path(), &mut report);
            assert_eq!(report.problems.len(), problems, "{now} of {most}");
        }
    }

    #[test]
    fn a_card_on_a_node_that_is_out_of_bounds_is_told_how_to_get_there() {
        for (cpus, mems, lacking) in
            [("0-7", "0", Some("memory")), ("0-3", "0-1", Some("CPUs")), ("4", "1", None)]
        {
            let status = format!("Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{mems}\n");
            let root = files(&[
                ("proc/thread-self/status", &status),
                ("sys/devices/system/node/has_memory", "0-1"),
                ("sys/devices/system/node/node1/cpulist", "4-7"),
                (
                    "sys/devices/system/node/node1/meminfo",
                    "Node 1 MemTotal: 9 kB\nNode 1 MemFree: 5 kB",
                ),
            ]);
            let mut report = Report::default();
            check_node("cuda:0", 1, &Numa::under(root.path()), &mut report);
            assert_eq!(report.problems.len(), usize::from(lacking.is_some()));
            for (problem, lacking) in report.problems.iter().zip(lacking) {
                assert!(problem.what.contains(lacking) && problem.fix.contains("--cpunodebind=1"));
            }
        }
    }
}
