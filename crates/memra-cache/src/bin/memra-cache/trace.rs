//! Requests to play: read from a file, or generated.

mod block_size;
mod chats;
mod compression;
mod json;
mod lines;
mod parse;
mod prompt;
mod sessions;
mod time_unit;
mod timeline;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub(crate) use lines::plain_text;
use prompt::Prompt;
use time_unit::TimeUnit;

/// The longest prompt.
const MAX_TOKENS: usize = 1 << 24;

#[derive(Debug, clap::Args)]
pub(crate) struct Source {
    /// JSON lines as Mooncake or AIPerf write them, or with token ids; plain, gzip, xz or zstd. `-`
    /// is standard input. With none, multi-turn chats are generated.
    trace: Option<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Debug, Default, clap::Args)]
struct Reading {
    /// Stop after this many requests.
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Give request i to tenant i mod N, whatever the trace says.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tenants: Option<u32>,
    /// Tokens for each of the `hash_ids`, in rows with no `block_size` [default: the size that fits
    /// the lengths].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_TOKENS as i64))]
    block_tokens: Option<u32>,
    /// The unit of the trace's timestamps [default: judged from their size and spacing].
    #[arg(long, value_enum, value_name = "UNIT")]
    time_unit: Option<TimeUnit>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Request {
    /// From the trace's start.
    pub(crate) arrival: Duration,
    /// Requests share state only if this is equal. It covers the row's model and salt too.
    pub(crate) tenant: String,
    pub(crate) reply_tokens: usize,
    pub(crate) len: usize,
    /// The request is the first `len` tokens of this, which a session's turns have in common.
    prompt: Arc<Prompt>,
    /// A later request can share only a multiple of this many of its tokens. A trace gives a partial
    /// block an id of its own, so this is the block size, unless a session's next turn carries on.
    pub(crate) grain: usize,
}

impl Request {
    /// How many tokens each of its ids stands for.
    pub(crate) fn block_tokens(&self) -> usize {
        self.prompt.block_tokens
    }

    /// Every `step`th token of the prompt, where `step` divides the block size. A block's tokens all
    /// equal its id.
    pub(crate) fn tokens(&self, step: usize) -> Vec<u32> {
        self.prompt.tokens(self.len, step)
    }
}

impl Source {
    pub(crate) fn name(&self) -> String {
        match &self.trace {
            None => "generated chats".to_owned(),
            Some(path) if path.as_os_str() == "-" => "standard input".to_owned(),
            Some(path) => path.display().to_string(),
        }
    }

    /// The requests in time order. Says on standard error what it had to assume.
    pub(crate) fn read(&self) -> Result<Vec<Request>> {
        let mut notes = Vec::new();
        let requests = match &self.trace {
            None => Ok(generate(&self.reading)),
            Some(path) if path.as_os_str() == "-" => {
                read(io::stdin().lock(), &self.reading, &mut notes)
            }
            Some(path) => File::open(path)
                .map_err(Into::into)
                .and_then(|file| read(file, &self.reading, &mut notes)),
        }
        .with_context(|| self.name())?;
        for note in notes {
            eprintln!("memra-cache: {}: {note}", self.name());
        }
        Ok(requests)
    }
}

impl Reading {
    /// The tenant that `--tenants` gives to a request.
    fn tenant(&self, request: usize) -> Option<String> {
        self.tenants.map(|tenants| (request % tenants as usize).to_string())
    }
}

/// The largest number that divides both.
pub(crate) fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

fn generate(reading: &Reading) -> Vec<Request> {
    let mut requests = chats::generate();
    requests.truncate(reading.limit.unwrap_or(usize::MAX));
    for (number, request) in requests.iter_mut().enumerate() {
        request.tenant = reading.tenant(number).unwrap_or_default();
    }
    requests
}

fn read(input: impl Read, reading: &Reading, notes: &mut Vec<String>) -> Result<Vec<Request>> {
    let limit = reading.limit.unwrap_or(usize::MAX);
    let mut lines = lines::Lines::new(compression::unpack(input)?);
    let mut parser = parse::Parser::new(reading.block_tokens.map(|tokens| tokens as usize));
    let mut rows = Vec::new();
    while rows.len() < limit {
        let row = lines.next().and_then(|line| line.map(|line| parser.parse(line)).transpose());
        match row.with_context(|| format!("line {}", lines.number))? {
            Some(row) => rows.push(parse::Row { line: lines.number, ..row }),
            None => break,
        }
    }
    ensure!(limit == 0 || !rows.is_empty(), "it has no requests");
    drop((lines, parser));

    block_size::fill_in(&mut rows, notes)?;
    let order = timeline::order(&rows, reading.time_unit, notes);
    sessions::requests(rows, &order, reading, notes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str =
        r#"{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [7, 8]}"#;
    const SECOND: &str = r#"{"timestamp": 3000, "input_length": 512, "hash_ids": [7]}"#;

    fn parsed(text: impl AsRef<[u8]>) -> Result<Vec<Request>, String> {
        read(text.as_ref(), &Reading::default(), &mut Vec::new())
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = parsed(format!("{FIRST}\n{SECOND}\n")).unwrap();
        assert_eq!(clean[0].tokens(1), [vec![0; 512], vec![1; 88]].concat());
        assert_eq!((clean[1].arrival, clean[1].tokens(256)), (Duration::from_secs(2), vec![0, 0]));
        for text in [
            format!("\u{feff}{FIRST}\r\n\r\n \t\r\n{SECOND}"),
            format!("{FIRST}\r{SECOND}\r\u{1a}"),
            format!(
                "{FIRST}\n\u{feff}{}",
                SECOND.replace("3000,", r#""3000", "note": {"a": [null]},"#)
            ),
            format!(
                "{}\n{SECOND}",
                FIRST.replace("1000", "1e3").replace("600", "600.0").replace("[7", "[\"7\"")
            ),
        ] {
            assert_eq!(parsed(&text).unwrap(), clean, "{text}");
        }
    }

    #[test]
    fn a_request_with_no_timestamp_follows_the_one_before() {
        let requests =
            parsed("{\"tokens\": [1, 2], \"tenant\": 7}\n{\"tokens\": [], \"timestamp\": null}")
                .unwrap();
        assert!(requests[1].arrival > requests[0].arrival);
        assert_eq!((requests[0].tokens(1), &*requests[0].tenant), (vec![1, 2], "7"));
    }

    #[test]
    fn a_bad_line_is_named_by_its_number_and_cause() {
        for (line, cause) in [
            ("{\"input_length\": 5", "it is not JSON"),
            ("[1]", "not a JSON object"),
            ("{}", "it has no `input_length`"),
            (r#"{"hash_ids": [1]}"#, "`input_length`"),
            (r#"{"input_length": 513, "hash_ids": [1]}"#, "513 tokens need 2"),
            (r#"{"input_length": 99999999999, "hash_ids": []}"#, "over the limit"),
            (r#"{"input_length": 1, "hash_ids": [1], "timestamp": "noon"}"#, "`timestamp`"),
            (r#"{"tokens": [4294967296]}"#, "4294967296"),
            (r#"{"tokens": [1]}"#, "mixes"),
            (r#"{"input_length": 1, "hash_ids": "1"}"#, "`hash_ids` is \"1\", not a list"),
            (r#"{"input_length": 1, "hash_ids": [null]}"#, "null, which is not an id"),
            (r#"{"input_length": 1, "hash_ids": [1, 2]}"#, "more `hash_ids`"),
            (r#"{"input_length": 1, "delay": -1}"#, "`delay` is -1"),
            (r#"{"input_length": 1, "block_size": 0}"#, "`block_size` is 0"),
            (r#"{"input_length": 200, "block_size": 64, "hash_ids": [1]}"#, "200 tokens need 4"),
        ] {
            let error = parsed(format!("{FIRST}\r\n\r\n{line}\n")).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
        assert!(parsed(b"BZh91AY").unwrap_err().contains("compressed"));
        assert!(parsed(b"\xff\xfe{\0").unwrap_err().contains("UTF-16"));
        assert!(parsed("\n").unwrap_err().contains("no requests"));
    }

    #[test]
    fn timestamps_in_any_unit_give_the_same_arrivals() {
        let arrivals = |start_ms: u64, exponent: i32| {
            let rows = (0..2000u64).map(|row| {
                let ms = start_ms + row * 300 + row % 7;
                let stamp = match u32::try_from(exponent) {
                    Ok(exponent) => (ms * 10u64.pow(exponent)).to_string(),
                    Err(_) => format!("{}.{:03}", ms / 1000, ms % 1000),
                };
                format!("{{\"timestamp\": {stamp}, \"tokens\": [1]}}\n")
            });
            let requests = parsed(rows.collect::<String>()).unwrap();
            requests.iter().map(|request| request.arrival).collect::<Vec<_>>()
        };
        let expected = arrivals(0, 0);
        assert_eq!(expected[10], Duration::from_millis(3003));
        // A start of 1,500 s looks like a date in seconds when it is written in microseconds.
        for start_ms in [0, 1_500_000, 1_760_000_000_123] {
            for exponent in [-3, 0, 3, 6] {
                assert!(arrivals(start_ms, exponent) == expected, "{start_ms}e{exponent}");
            }
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let error = read(io::repeat(b'x'), &Reading::default(), &mut Vec::new()).unwrap_err();
        assert!(format!("{error:#}").contains("line 1: it is over the limit"));
    }
}
