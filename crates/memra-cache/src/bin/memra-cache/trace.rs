//! Requests to play: read from a file, or generated.

mod chats;
mod lines;
mod parse;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub(crate) use lines::plain_text;

/// How many tokens one of a Mooncake trace's `hash_ids` stands for.
const BLOCK_TOKENS: usize = 512;

#[derive(Debug, clap::Args)]
pub(crate) struct Source {
    /// JSON lines in the Mooncake format, or with `tokens`. `-` is standard input. With none,
    /// multi-turn chats are generated.
    trace: Option<PathBuf>,
    /// Stop after this many requests.
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Give request i to tenant i mod N, whatever the trace says.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tenants: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Request {
    /// From the trace's start.
    pub(crate) arrival: Duration,
    pub(crate) tenant: String,
    pub(crate) reply_tokens: usize,
    pub(crate) len: usize,
    /// One for each `grain` tokens, the last perhaps for fewer.
    ids: Vec<u32>,
    pub(crate) grain: usize,
}

impl Request {
    /// Every `step`th token of the prompt, where `step` divides the grain. A block's tokens all
    /// equal its id.
    pub(crate) fn tokens(&self, step: usize) -> Vec<u32> {
        let mut tokens = Vec::with_capacity(self.ids.len() * (self.grain / step));
        self.ids.iter().for_each(|&id| tokens.resize(tokens.len() + self.grain / step, id));
        tokens.truncate(self.len / step);
        tokens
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

    pub(crate) fn read(&self) -> Result<Vec<Request>> {
        let limit = self.limit.unwrap_or(usize::MAX);
        let mut requests = match &self.trace {
            None => Ok(chats::generate().into_iter().take(limit).collect()),
            Some(path) if path.as_os_str() == "-" => read(io::stdin().lock(), limit),
            Some(path) => File::open(path)
                .map_err(Into::into)
                .and_then(|file| read(BufReader::new(file), limit)),
        }
        .with_context(|| self.name())?;
        if let Some(tenants) = self.tenants {
            (0..tenants)
                .cycle()
                .zip(&mut requests)
                .for_each(|(tenant, request)| request.tenant = tenant.to_string());
        }
        Ok(requests)
    }
}

fn read(input: impl BufRead, limit: usize) -> Result<Vec<Request>> {
    let (mut lines, mut parser, mut requests) =
        (lines::Lines::new(input), parse::Parser::default(), Vec::new());
    while requests.len() < limit {
        let request = lines.next().and_then(|line| line.map(|line| parser.parse(line)).transpose());
        match request.with_context(|| format!("line {}", lines.number))? {
            Some(request) => requests.push(request),
            None => break,
        }
    }
    ensure!(limit == 0 || !requests.is_empty(), "it has no requests");
    Ok(requests)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str =
        r#"{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [7, 8]}"#;
    const SECOND: &str = r#"{"timestamp": 3000, "input_length": 512, "hash_ids": [7]}"#;

    fn parsed(text: impl AsRef<[u8]>) -> Result<Vec<Request>, String> {
        read(text.as_ref(), usize::MAX).map_err(|error| format!("{error:#}"))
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
            ("{}", "neither `hash_ids` nor `tokens`"),
            (r#"{"hash_ids": [1]}"#, "`input_length`"),
            (r#"{"input_length": 513, "hash_ids": [1]}"#, "513 tokens need 2"),
            (r#"{"input_length": 99999999999, "hash_ids": []}"#, "over the limit"),
            (r#"{"input_length": 1, "hash_ids": [1], "timestamp": "noon"}"#, "`timestamp`"),
            (r#"{"tokens": [4294967296]}"#, "4294967296"),
            (r#"{"tokens": [1]}"#, "mixes"),
        ] {
            let error = parsed(format!("{FIRST}\r\n\r\n{line}\n")).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
        assert!(parsed(b"\xfd7zXZ\0").unwrap_err().contains("compressed"));
        assert!(parsed(b"\xff\xfe{\0").unwrap_err().contains("UTF-16"));
        assert!(parsed("\n").unwrap_err().contains("no requests"));
    }

    #[test]
    fn an_endless_line_is_refused() {
        let error = read(BufReader::new(io::repeat(b'x')), usize::MAX).unwrap_err();
        assert!(format!("{error:#}").contains("line 1: it is over the limit"));
    }
}
