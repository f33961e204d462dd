use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

/// The exit code, standard output and standard error. Leading `NAME=value` words set variables.
fn smoke(line: &str) -> (i32, String, String) {
    let built = PathBuf::from(env!("CARGO_BIN_EXE_pp-transport-smoke"));
    let bundled = std::env::var_os("MEMRA_BIN_DIR").map(PathBuf::from);
    let mut command = Command::new(bundled.map_or(built, |dir| dir.join("pp-transport-smoke")));
    for name in ["MEMRA_PP_DEVICES", "MEMRA_PP_HOST_BOUNCE", "MEMRA_PP_OVERLAP"] {
        command.env_remove(name);
    }
    for word in line.split(' ') {
        match word.split_once('=') {
            Some((name, value)) => command.env(name, value),
            None => command.arg(word),
        };
    }
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn passes(line: &str, saying: &[&str]) -> String {
    let (code, said, errors) = smoke(line);
    assert_eq!((code, said.lines().last()), (0, Some("pp-transport-smoke PASS")), "{said}{errors}");
    saying.iter().for_each(|words| assert!(said.contains(words), "no `{words}` in {said}"));
    said
}

const CYCLE: &str = "32768 copies, 4 probes, no failure";

#[test]
fn two_host_devices_pass_with_a_whole_probe_cycle() {
    let saying = ["peer access", "peer copy", "peer route, in slots [0, 1, 0, 1]", "GB/s", CYCLE];
    passes("--devices cpu,cpu --runtime-probe-cycle", &saying);
}

#[test]
fn the_environment_gives_defaults_that_flags_override() {
    let bounced = "MEMRA_PP_DEVICES=cpu,cpu MEMRA_PP_HOST_BOUNCE=1 MEMRA_PP_OVERLAP=0";
    assert!(!passes(bounced, &["host route, in slots [0, 0, 0, 0]"]).contains("peer copy"));
    let flags = "MEMRA_PP_DEVICES=x MEMRA_PP_HOST_BOUNCE=0 MEMRA_PP_OVERLAP=0 --slots 3 --json";
    let said = passes(&format!("{flags} --devices cpu,cpu"), &[]);
    let report: Value = serde_json::from_str(said.lines().next().unwrap()).unwrap();
    assert_eq!((&report["failures"], &report["checks"][1]["route"]), (&0.into(), &"peer".into()));
    assert_eq!(report["checks"][1]["slots"], serde_json::json!([0, 1, 2, 0]));
}

#[test]
fn a_bad_argument_or_device_is_a_clear_error() {
    for (line, why) in [
        ("--fast", "unexpected argument '--fast'"),
        ("--devices cpu,tpu", "`tpu` is not a device"),
        ("--devices 0,9999", "--devices 0,9999"),
        ("--devices cpu", "at least two stages"),
        ("--devices cpu,cpu --slots 0", "--slots"),
        ("MEMRA_PP_OVERLAP=2 --devices cpu,cpu", "MEMRA_PP_OVERLAP must be"),
    ] {
        let (code, said, errors) = smoke(line);
        assert!(code == 2 && said.is_empty() && errors.contains(why), "{line}: {errors}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_one_context_passes_and_has_no_probe_cycle() {
    passes("--devices 0,0", &["peer copy", "same-device route"]);
    assert!(smoke("--devices 0,0 --runtime-probe-cycle").2.contains("crosses devices or contexts"));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_two_contexts_pass() {
    passes("--devices 0,0 --separate-contexts --runtime-probe-cycle", &["peer route", CYCLE]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_forced_bounce_passes() {
    passes("--devices cpu,0,0,cpu --separate-contexts --host-bounce", &["host route"]);
}

#[test]
#[ignore = "needs two GPUs"]
fn gpu_two_cards_pass() {
    passes("--devices 0,1,1,0 --runtime-probe-cycle", &[CYCLE]);
}
