//! Holds the rule that dependencies point only down: core, tensor, pinned, then the other three.

use std::fs;
use std::path::Path;
use std::process::Command;

fn layer(name: &str) -> u32 {
    match name {
        "memra-core" => 0,
        "memra-tensor" => 1,
        "memra-pinned" => 2,
        "memra-cache" | "memra-sampler" | "memra-pp" => 3,
        _ => panic!("{name} is not one of the six library crates"),
    }
}

fn libraries() -> Vec<String> {
    let crates = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates")).unwrap();
    crates.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn dependencies(package: &str, flags: &[&str]) -> Vec<String> {
    let tree = Command::new(env!("CARGO"))
        .args(["tree", "--offline", "--prefix=none", "--package", package])
        .args(flags)
        .output()
        .unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    let tree = String::from_utf8(tree.stdout).unwrap();
    let names = tree.lines().filter_map(|line| line.split(' ').next());
    names.filter(|name| *name != package).map(str::to_owned).collect()
}

#[test]
fn dependencies_point_only_down() {
    for library in libraries() {
        let own = layer(&library);
        for dependency in dependencies(&library, &["--all-features", "--edges=normal,build,dev"]) {
            let points_down = !dependency.starts_with("memra-") || layer(&dependency) < own;
            assert!(points_down, "{library} depends on {dependency}");
        }
    }
}

#[test]
fn a_library_alone_brings_no_cli_network_client_or_async_runtime() {
    for library in libraries() {
        let dependencies = dependencies(&library, &["--edges=normal,build"]);
        for heavy in ["anyhow", "clap", "indicatif", "redis", "tokio", "async-std", "smol"] {
            assert!(!dependencies.iter().any(|name| name == heavy), "{library} needs {heavy}");
        }
    }
}
