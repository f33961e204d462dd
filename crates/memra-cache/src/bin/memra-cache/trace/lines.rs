//! Lines of text, however they end.

use std::io::BufRead;

use anyhow::{Result, bail, ensure};

const MAX_LINE_BYTES: usize = 64 << 20;

pub(super) struct Lines<R> {
    input: R,
    line: Vec<u8>,
    /// Of the line last begun, from 1.
    pub(super) number: usize,
    after_return: bool,
}

impl<R: BufRead> Lines<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0, after_return: false }
    }

    /// The next line that is not blank.
    pub(super) fn next(&mut self) -> Result<Option<&[u8]>> {
        // Some Windows tools end a file with Ctrl-Z.
        let is_blank =
            |line: &[u8]| line.iter().all(|byte| byte.is_ascii_whitespace() || *byte == 0x1a);
        while self.read_line()? {
            if !is_blank(plain_text(&self.line)?) {
                return plain_text(&self.line).map(Some);
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> Result<bool> {
        self.line.clear();
        self.number += 1;
        if std::mem::take(&mut self.after_return) && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        loop {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                return Ok(!self.line.is_empty());
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            self.line.extend(&buffer[..end.unwrap_or(buffer.len())]);
            ensure!(self.line.len() <= MAX_LINE_BYTES, "it is over the limit of 64 MiB for a line");
            self.after_return = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.input.consume(used);
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

/// Drops a byte-order mark, and names the usual things that are not UTF-8 text.
pub(crate) fn plain_text(bytes: &[u8]) -> Result<&[u8]> {
    match bytes {
        [0xef, 0xbb, 0xbf, text @ ..] => Ok(text),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
            bail!("it is UTF-16: save it as UTF-8")
        }
        [0xfd, b'7', b'z', ..]
        | [0x1f, 0x8b, ..]
        | [0x28, 0xb5, 0x2f, ..]
        | [b'P', b'K', 3, ..]
        | [b'B', b'Z', b'h', ..] => {
            bail!("it is compressed: unpack it first")
        }
        text => Ok(text),
    }
}
