//! A second writer of the formats, made from `docs/storage-format.md` alone. The cache's bytes must be its.

use std::collections::BTreeMap;
use std::fs;

use memra_cache::{Cache, Layout, Metadata, Model, Plane};
use memra_core::{DType, Device};
use sha2::{Digest, Sha256};

use crate::disk::files;
use crate::engine::{Engine, text};
use crate::remote::Map;

fn sha(parts: &[&[u8]]) -> Vec<u8> {
    Sha256::digest(parts.concat()).to_vec()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn u32s(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

fn u64s(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

fn sized(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&u32s(&[bytes.as_ref().len() as u32]), bytes.as_ref()].concat()
}

fn long(text: &str) -> Vec<u8> {
    [&u64s(&[text.len() as u64]), text.as_bytes()].concat()
}

fn checksum(payload: &[u8]) -> u64 {
    let term = |(i, word): (u64, &[u8])| {
        let word = word.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let a = (i % 1024 + 1) * 0x2c1b3c6d % (1 << 31);
        let b = (a ^ a >> 15) * 0x297a2d39 % (1 << 31);
        let c = (i / 1024 + 1).wrapping_mul(0x9e3779b97f4a7c15);
        let d = (c ^ c >> 32).wrapping_mul(0xd6e8feb86659fd93);
        (word * ((b ^ b >> 14) << 1 | 1)).wrapping_mul((d ^ d >> 32) | 1)
    };
    (0..).zip(payload.chunks(4)).map(term).fold(0, u64::wrapping_add)
}

fn header(fields: &[u8], multiple: usize) -> Vec<u8> {
    header_in(1, fields, multiple)
}

pub(crate) fn header_in(format: u32, fields: &[u8], multiple: usize) -> Vec<u8> {
    let size = (20 + fields.len() + 32).next_multiple_of(multiple);
    let start = [b"MEMRAREC", &u32s(&[format, size as u32])[..]].concat();
    let mut header = [&start, &sha(&[&start])[..4], fields].concat();
    header.resize(size - 32, 0);
    [&header[..], &sha(&[&header])].concat()
}

struct Record {
    name: Vec<u8>,
    fields: Vec<u8>,
    payload: Vec<u8>,
}

const STATE_BYTES: usize = 600_001;

fn layout() -> (Layout, Vec<u8>) {
    let (first, second) = (Device::cpu(), Device::separate_cpu());
    let planes = [
        Plane::rows("index/2", &first, DType::U8, 3).pooled(2),
        Plane::rows("draft/1/0/1", &second, DType::F16, 8).lookahead(1),
        Plane::rows("k", &first, DType::BF16, 8),
        Plane::rows("window/1/5", &first, DType::F32, 4).window(5),
        Plane::state("ssm", &second, DType::U8),
        Plane::logits("logits", &first, DType::F32),
    ];
    let described = [
        ("index/2", "u8", [0, 0, 3, 2, 0, 0, 0]),
        ("draft/1/0/1", "f16", [0, 1, 8, 1, 0, 1, 0]),
        ("k", "bf16", [0, 0, 8, 1, 0, 0, 0]),
        ("window/1/5", "f32", [0, 0, 4, 1, 5, 0, 0]),
        ("ssm", "u8", [1, 1, 0, 1, 0, 0, 0]),
        ("logits", "f32", [2, 0, 0, 1, 0, 0, 1]),
    ]
    .map(|(name, dtype, numbers)| [long(name), long(dtype), u64s(&numbers)].concat());
    let digest = sha(&[b"memra layout 1", &u64s(&[4, 2, 0, 6]), &described.concat()]);
    (Layout::new(4, planes).unwrap().with_alignment(2).unwrap(), digest)
}

/// Two pages and a checkpoint at 10 tokens, with an adapter from token 5 and an image at token 8.
fn records(engine: &Engine, layout: &[u8], tokens: &[u32]) -> Vec<Record> {
    let scope = ["model", "weights", "acme", "chat"];
    let mut parent = sha(&[b"memra scope 1", layout, &u32s(&[7, 3]), &scope.map(long).concat()]);
    let adapter = sha(&[b"a", &u64s(&[5]), b"lora"]);
    let image = sha(&[b"m", &u64s(&[8]), b"image"]);
    let bindings = [vec![], sha(&[&adapter, &image]), sha(&[&image])];
    let rows = |plane: usize, first: usize, end: usize| {
        let row = engine.layout.planes()[plane].row_bytes().unwrap_or(STATE_BYTES);
        engine.expected(plane, tokens, 10).0[first * row..end * row].to_vec()
    };
    let record = |(page, binding): (usize, Vec<u8>)| {
        let (start, checkpoint) = (page * 4, page == 2);
        let (tail, end) = if checkpoint { (2, 10) } else { (0, start + 4) };
        let [index, draft, k] =
            [rows(0, start / 2, end / 2), rows(1, start, end), rows(2, start, end)];
        let payload = match checkpoint {
            false => [k, draft, index].concat(),
            true => [k, rows(3, 5, 10), draft, index, rows(4, 0, 1)].concat(),
        };
        let tokens = u32s(&tokens[start..end + 1]);
        let mut fields = [
            vec![1 + u8::from(checkpoint)],
            u64s(&[payload.len() as u64, checksum(&payload)]),
            [layout, &parent, &u32s(&[page as u32, 7, 3])].concat(),
            [scope.map(sized).concat(), sized(&tokens), sized(&binding)].concat(),
        ]
        .concat();
        if checkpoint {
            let mut sizes = [u64::MAX; 6];
            sizes[4] = STATE_BYTES as u64;
            let values = [("a", 0, &(-7i64).to_le_bytes()[..]), ("b", 2, b"eagle")]
                .map(|(name, tag, value)| [sized(name), vec![tag], sized(value)].concat());
            fields.extend([u32s(&[tail, 6]), u64s(&sizes), u32s(&[2]), values.concat()].concat());
        }
        let flags = [checkpoint, !binding.is_empty()].map(u8::from);
        let binding = if binding.is_empty() { vec![0; 32] } else { binding };
        parent = sha(&[b"memra record 1", &parent, &flags, &binding, &u32s(&[tail]), &tokens]);
        Record { name: parent.clone(), fields, payload }
    };
    bindings.into_iter().enumerate().map(record).collect()
}

#[test]
fn a_folder_a_remote_store_and_a_handoff_hold_the_documented_bytes() {
    let ((layout, digest), tokens) = (layout(), text(1, 11));
    let (folder, map) = (tempfile::tempdir().unwrap(), Map::default());
    let builder = Cache::builder(&layout).host_budget(4 << 20).disk(folder.path(), 4 << 20);
    let cache = builder.remote(map.clone()).build().unwrap();
    let model = Model::new("model").with_fingerprint("weights").with_layout_version(7).with_rank(3);
    let scope = cache.load_model(model).unwrap().tenant("acme").namespace("chat");
    let mut engine = Engine::with_state(&layout, STATE_BYTES);
    engine.sizes[5] = None;
    engine.compute(&tokens);
    let (streams, mut state) = (engine.streams.clone(), engine.state());
    state.set_metadata(Metadata::new().with("b", "eagle").unwrap().with("a", -7).unwrap());
    let scope = scope.media(8, "image").adapter(5, "lora");
    cache.store(&scope, &tokens, &state, streams).unwrap().wait().unwrap();
    drop(state);
    cache.flush().unwrap();
    let records = records(&engine, &digest, &tokens);

    let lines = format!("memra store\nformat 2\nlayout {}\n", hex(&digest));
    assert_eq!(
        fs::read_to_string(folder.path().join("memra-store")).unwrap(),
        format!("{lines}check {}\n", hex(&sha(&[lines.as_bytes()])))
    );
    let mut batch = header_in(2, &[&[3], &u32s(&[3, 4096])[..]].concat(), 1);
    batch.extend(records.iter().flat_map(|record| header(&record.fields, 1)));
    batch.resize(4096, 0);
    for Record { payload, .. } in &records {
        batch.extend(payload);
        batch.resize(batch.len().next_multiple_of(512), 0);
    }
    batch.resize(batch.len().next_multiple_of(4096), 0);
    assert!(files(folder.path()).iter().map(|file| fs::read(file).unwrap()).eq([batch]));

    let mut stream = Vec::new();
    cache.export(&mut stream, u64::MAX).finish().unwrap();
    let whole = |record: &Record| [&header(&record.fields, 1)[..], &record.payload].concat();
    assert!(stream == records.iter().flat_map(whole).chain(header(&[0], 1)).collect::<Vec<_>>());

    let mut values: BTreeMap<_, _> = map.values.lock().unwrap().clone().into_iter().collect();
    let epoch = values.remove(&format!("memra:1:epoch:{}", hex(&sha(&[b"acme"])))).unwrap();
    let key = |record: &Record| format!("memra:1:{}:{}", hex(&epoch), hex(&record.name));
    let mut expected = BTreeMap::from([(format!("{}:tails", key(&records[1])), u32s(&[2]))]);
    for record in &records {
        expected.insert(key(record), header(&record.fields, 1));
        let parts = record.payload.chunks(512 << 10).enumerate();
        expected.extend(parts.map(|(n, part)| (format!("{}:{n}", key(record)), part.to_vec())));
    }
    assert!(epoch.len() == 16 && values == expected);
}
