//! Reading the headers of a folder's records.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use rustix::io::Errno;

use super::folder::{BLOCK, Files};
use crate::error::{Error, Result};
use crate::format::{Flaw, Header, Name, Origin};

/// A cold disk answers many small reads at once about as fast as one.
const MOST_THREADS: usize = 32;
const RECORDS_A_THREAD: usize = 512;

/// Every record in a folder.
#[derive(Default)]
pub(super) struct Survey {
    pub(super) records: Vec<Scanned>,
    /// Those that are damaged, or of another layout.
    pub(super) unusable: Vec<Name>,
}

/// Fails on a newer format, and on a record that may be sound and is only out of reach for now.
pub(super) fn survey(files: &Files, layout: &[u8; 32]) -> Result<Survey> {
    let names = files.names()?;
    let share = names.len().div_ceil(MOST_THREADS).max(RECORDS_A_THREAD);
    thread::scope(|threads| {
        let start = |names| {
            thread::Builder::new()
                .spawn_scoped(threads, move || survey_part(files, layout, names))
                .map_err(Error::io("start a thread"))
        };
        let readers = names.chunks(share).map(start).collect::<Result<Vec<_>>>()?;
        let mut all = Survey { records: Vec::with_capacity(names.len()), unusable: Vec::new() };
        for reader in readers {
            let part = reader.join().expect("a disk reader panicked")?;
            all.records.extend(part.records);
            all.unusable.extend(part.unusable);
        }
        Ok(all)
    })
}

fn survey_part(files: &Files, layout: &[u8; 32], names: &[Name]) -> Result<Survey> {
    let (mut survey, mut origins) = (Survey::default(), HashSet::<Arc<Origin>>::new());
    for &name in names {
        match scan(files, name) {
            Ok((mut record, _)) if record.header.origin.layout == *layout => {
                let origin = &mut record.header.origin;
                match origins.get(origin) {
                    Some(known) => *origin = known.clone(),
                    None => _ = origins.insert(origin.clone()),
                }
                survey.records.push(record);
            }
            Err(Flaw::Newer(format)) => return Err(Error::NewerFormat(format)),
            Err(Flaw::Io(error)) if !is_lost(&error) => {
                return Err(Error::io(format!("read {}", files.path(&name).display()))(error));
            }
            _ => survey.unusable.push(name),
        }
    }
    Ok(survey)
}

/// Whether the file has gone, or the disk or its file system has found it damaged.
pub(super) fn is_lost(error: &io::Error) -> bool {
    const LOST: [Errno; 5] = [Errno::NOENT, Errno::IO, Errno::NODATA, Errno::BADMSG, Errno::UCLEAN];
    Errno::from_io_error(error).is_some_and(|errno| LOST.contains(&errno))
}

/// A record whose header is sound, and agrees with its file's name and size.
pub(super) struct Scanned {
    pub(super) name: Name,
    pub(super) header: Header,
    pub(super) header_bytes: usize,
    pub(super) written: SystemTime,
}

/// Reads no payload. Returns the open file too.
pub(super) fn scan(files: &Files, name: Name) -> Result<(Scanned, File), Flaw> {
    let file = files.open(&name)?;
    // Reading ahead would fetch the payload.
    let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
    let (header, header_bytes) = Header::read_whole(&mut BufReader::with_capacity(BLOCK, &file))?;
    let metadata = file.metadata()?;
    if header.name() != name || header.pages_before == 0 && header.parent != header.origin.name() {
        return Err(Flaw::Damaged);
    }
    if metadata.len() != header_bytes as u64 + header.payload_bytes {
        return Err(Flaw::Cut);
    }
    Ok((Scanned { name, header, header_bytes, written: metadata.modified()? }, file))
}
