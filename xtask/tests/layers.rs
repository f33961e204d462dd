//! Holds the rule that each folder of `memra-cache` uses only those below it.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up, each with the layers or names below it that it must not know.
const LAYERS: [(&str, &[&str]); 8] = [
    ("model", &["Tier"]),
    ("index", &["lock", "Mutex", "Stream", "Instant"]),
    ("memory", &["Index", "NodeId"]),
    ("transfer", &["Index", "Scope", "Policy"]),
    ("format", &["index"]),
    ("backend", &["memory", "Frames"]),
    ("tiering", &["Disk", "File"]),
    ("request", &["backend", "Backend"]),
];
/// These modules use no layer's state, and any layer may use them.
const LEAVES: [&str; 2] = ["error", "lock"];

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// What `code` uses that layer number `layer` may not. `depth` is how many modules deep it is.
fn violations(layer: usize, depth: usize, code: &str) -> Vec<String> {
    let lines = code.lines().filter_map(|line| line.split("//").next());
    let code = lines.collect::<Vec<_>>().join("\n");
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    let (allowed, unknown) = (&LAYERS[..=layer], LAYERS[layer].1);
    let modules =
        code.split("crate::").skip(1).filter_map(|path| path.split(|c| !is_word(c)).next());
    let upward = modules.filter(|module| {
        unknown.contains(module)
            || !LEAVES.contains(module) && allowed.iter().all(|(name, _)| name != module)
    });
    let names = code
        .split(|c| !is_word(c))
        .filter(|word| word.starts_with(char::is_uppercase) && unknown.contains(word));
    let escape = Some("super::".repeat(depth)).filter(|path| code.contains(path));
    upward.chain(names).map(str::to_owned).chain(escape).collect()
}

#[test]
fn the_caches_folders_import_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/memra-cache/src");
    for (layer, (name, _)) in LAYERS.iter().enumerate() {
        for file in sources(root.join(name)).into_iter().chain([root.join(format!("{name}.rs"))]) {
            let depth = file.strip_prefix(&root).unwrap().components().count();
            let found = violations(layer, depth, &fs::read_to_string(&file).unwrap());
            assert!(found.is_empty(), "{} uses {found:?}", file.display());
        }
    }
}

#[test]
fn each_way_of_reaching_up_is_noticed() {
    for code in [
        "use crate::request::Lease;",
        "use crate::{Cache};",
        "crate::Cache::new()",
        "use super::super::Cache;",
        "x: Mutex<u8>",
    ] {
        assert_eq!(violations(1, 2, code).len(), 1, "{code}");
    }
    assert!(
        violations(1, 2, "use crate::model::Key; // crate::Cache\nuse super::Tier;").is_empty()
    );
}
