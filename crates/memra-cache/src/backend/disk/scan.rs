//! Reading the headers of a folder's files.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use rustix::io::Errno;

use super::files::{BLOCK, FileName, Files, padded};
use crate::error::{Error, Result};
use crate::format::{BatchStart, Flaw, Header, Name, Origin, PREFIX_BYTES};

/// A cold disk answers many small reads at once about as fast as one.
const MOST_THREADS: usize = 32;
const FILES_A_THREAD: usize = 16;

pub(super) struct ScannedFile {
    pub(super) name: FileName,
    pub(super) len: u64,
    pub(super) used: SystemTime,
    /// Those before any flaw, each following the one before.
    pub(super) records: Vec<Scanned>,
    pub(super) flaw: Option<Flaw>,
}

/// A record whose header is sound, and whose payload lies within its file.
pub(super) struct Scanned {
    pub(super) name: Name,
    pub(super) header: Header,
    pub(super) offset: u64,
    /// What it takes of the budget.
    pub(super) room: u64,
}

/// Every file in a folder. It fails on a newer format, and on a refusal that is no fault of the
/// file's, such as for too many open files.
pub(super) fn survey(files: &Files) -> Result<Vec<ScannedFile>> {
    let names = files.names()?;
    let share = names.len().div_ceil(MOST_THREADS).max(FILES_A_THREAD);
    thread::scope(|threads| {
        let start = |names| {
            thread::Builder::new()
                .spawn_scoped(threads, move || survey_part(files, names))
                .map_err(Error::io("start a thread"))
        };
        let readers = names.chunks(share).map(start).collect::<Result<Vec<_>>>()?;
        let mut all = Vec::with_capacity(names.len());
        for reader in readers {
            all.extend(reader.join().expect("a disk reader panicked")?);
        }
        Ok(all)
    })
}

fn survey_part(files: &Files, names: &[FileName]) -> Result<Vec<ScannedFile>> {
    let mut origins = HashSet::new();
    let check = |name| match ScannedFile::read(files, name, &mut origins) {
        ScannedFile { flaw: Some(Flaw::Newer(format)), .. } => Err(Error::NewerFormat(format)),
        ScannedFile { flaw: Some(Flaw::Io(error)), .. } if !is_lost(&error) => {
            Err(Error::io(format!("read {}", files.path(name).display()))(error))
        }
        file => Ok(file),
    };
    names.iter().map(check).collect()
}

/// Whether the file has gone, or the disk or its file system has found it damaged.
pub(super) fn is_lost(error: &io::Error) -> bool {
    const LOST: [Errno; 5] = [Errno::NOENT, Errno::IO, Errno::NODATA, Errno::BADMSG, Errno::UCLEAN];
    Errno::from_io_error(error).is_some_and(|errno| LOST.contains(&errno))
}

/// What a batch's first record takes of the budget besides its payload: the headers, the rounding
/// at the batch's end, and the file's name. It is evicted last, so it pays for them all.
pub(super) fn batch_overhead(head_bytes: u64) -> u64 {
    head_bytes + BLOCK
}

impl ScannedFile {
    /// Reads no payload. Records share the `origins` that they have in common.
    pub(super) fn read(files: &Files, name: &FileName, origins: &mut HashSet<Arc<Origin>>) -> Self {
        let (len, used, records) = (0, SystemTime::UNIX_EPOCH, Vec::new());
        let mut scanned = Self { name: name.clone(), len, used, records, flaw: None };
        let mut scan = || {
            let metadata = files.path(name).metadata()?;
            (scanned.len, scanned.used) = (metadata.len(), metadata.modified()?);
            let file = files.open(name)?;
            // Reading ahead would fetch the payloads.
            let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
            let mut input = BufReader::with_capacity(BLOCK as usize, file);
            match name {
                FileName::Run(_) => scanned.read_run(&mut input),
                FileName::Record(name) => scanned.read_record(&mut input, name),
            }
        };
        scanned.flaw = scan().err();
        for Scanned { header: Header { origin, .. }, .. } in &mut scanned.records {
            match origins.get(origin) {
                Some(known) => *origin = known.clone(),
                None => _ = origins.insert(origin.clone()),
            }
        }
        scanned
    }

    pub(super) fn is_of(&self, layout: &[u8; 32]) -> bool {
        self.records.first().is_none_or(|first| first.header.origin.layout == *layout)
    }

    fn read_record(&mut self, input: &mut impl Read, name: &Name) -> Result<(), Flaw> {
        let (header, header_bytes) = Header::read_whole(input)?;
        if header.name() != *name {
            return Err(Flaw::Damaged);
        }
        if self.len != header_bytes as u64 + header.stored_bytes() {
            return Err(Flaw::Cut);
        }
        self.push(header, header_bytes as u64, self.len.next_multiple_of(BLOCK))
    }

    fn read_run(&mut self, input: &mut BufReader<File>) -> Result<(), Flaw> {
        let mut offset = 0;
        while offset < self.len {
            let mut prefix = [0; PREFIX_BYTES];
            input.seek(SeekFrom::Start(offset))?;
            input.read_exact(&mut prefix)?;
            // A batch's first block is written last, so this one was never finished.
            if prefix == [0; PREFIX_BYTES] {
                break;
            }
            let BatchStart { records, head_bytes } = BatchStart::read(&prefix, input)?;
            let head_bytes = u64::from(head_bytes);
            if head_bytes == 0 || !head_bytes.is_multiple_of(BLOCK) {
                return Err(Flaw::Damaged);
            }
            let (mut head, mut overhead) = (Vec::new(), batch_overhead(head_bytes));
            head.reserve(head_bytes.min(self.len) as usize);
            input.take(head_bytes - BatchStart::BYTES as u64).read_to_end(&mut head)?;
            let mut head = &head[..];
            offset += head_bytes;
            for _ in 0..records {
                let (header, _) = Header::read_whole(&mut head)?;
                let room = padded(header.stored_bytes());
                if offset + room > self.len {
                    return Err(Flaw::Cut);
                }
                self.push(header, offset, room + std::mem::take(&mut overhead))?;
                offset += room;
                // Any records after this one were evicted.
                if offset == self.len {
                    break;
                }
            }
            offset = offset.next_multiple_of(BLOCK);
        }
        Ok(())
    }

    fn push(&mut self, header: Header, offset: u64, room: u64) -> Result<(), Flaw> {
        let follows = match self.records.last() {
            Some(last) => header.parent == last.name && header.origin == last.header.origin,
            None => header.pages_before > 0 || header.parent == header.origin.name(),
        };
        if !follows {
            return Err(Flaw::Damaged);
        }
        self.records.push(Scanned { name: header.name(), header, offset, room });
        Ok(())
    }
}
