//! Traces packed with gzip, xz or zstd, told by their first bytes.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::rc::Rc;

use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const MAX_BYTES: u64 = 8 << 30;
/// Past `ANY_RATIO_BYTES`, the text may be this many times the packed bytes read so far.
const MAX_RATIO: u64 = 500;
const ANY_RATIO_BYTES: u64 = 128 << 20;
/// Twice what `xz -9` needs, and a little for the decoder itself.
const MAX_XZ_MEMORY_KIB: u32 = 130 << 10;

/// The text of `input`, whether or not it is compressed.
pub(super) fn unpack<'a>(mut input: impl Read + 'a) -> io::Result<impl BufRead + 'a> {
    let mut magic = Vec::new();
    input.by_ref().take(6).read_to_end(&mut magic)?;
    let packed_bytes = Rc::new(Cell::new(0));
    let input =
        Counted { input: Cursor::new(magic.clone()).chain(input), bytes: packed_bytes.clone() };
    let limited = |format, decoder: Box<dyn Read + 'a>| -> Box<dyn Read + 'a> {
        Box::new(Limited { decoder, format, packed_bytes, bytes: 0 })
    };
    Ok(BufReader::new(match magic[..] {
        [0x1f, 0x8b, ..] => limited("gzip", Box::new(MultiGzDecoder::new(BufReader::new(input)))),
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            let decoder = XzReader::new_mem_limit(BufReader::new(input), true, MAX_XZ_MEMORY_KIB);
            limited("xz", Box::new(decoder))
        }
        // `pzstd` starts its files with a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let frame = FrameDecoder::new();
            limited("zstd", Box::new(Zstd { input: BufReader::new(input), frame }))
        }
        _ => Box::new(input),
    }))
}

struct Counted<R> {
    input: R,
    bytes: Rc<Cell<u64>>,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        self.bytes.set(self.bytes.get() + read as u64);
        Ok(read)
    }
}

/// Stops a decoder that expands too far, and names the format in its errors.
struct Limited<R> {
    decoder: R,
    format: &'static str,
    packed_bytes: Rc<Cell<u64>>,
    bytes: u64,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let format = self.format;
        let read = self.decoder.read(buffer).map_err(|error| {
            io::Error::other(format!(
                "cannot unpack the {format} data, which may be damaged or cut short: {error}"
            ))
        })?;
        self.bytes += read as u64;
        if self.bytes > (self.packed_bytes.get() * MAX_RATIO).clamp(ANY_RATIO_BYTES, MAX_BYTES) {
            return Err(io::Error::other(format!(
                "the {format} data expands past the limit of {MAX_RATIO} times its size, or {} GiB; \
                 if that is intended, pipe it in from `{format} -dc`",
                MAX_BYTES >> 30
            )));
        }
        Ok(read)
    }
}

/// Every frame of a zstd file. The crate's own reader stops after one, and leaves its checksum to
/// the caller.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.input) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                let skipped =
                    io::copy(&mut self.input.by_ref().take(length.into()), &mut io::sink())?;
                if skipped < length.into() {
                    Err(io::ErrorKind::UnexpectedEof.into())
                } else {
                    Ok(())
                }
            }
            started => started.map_err(io::Error::other),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.input, one_block).map_err(io::Error::other)?;
                continue;
            }
            let stored = self.frame.get_checksum_from_data();
            if stored.is_some() && stored != self.frame.get_calculated_checksum() {
                return Err(io::Error::other("its checksum is wrong"));
            }
            if self.input.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.start_frame()?;
        }
        self.frame.read(buffer)
    }
}
