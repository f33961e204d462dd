//! The stand-in model: each row is a function of the whole prefix. CUDA twin: `kernels/replay.cu`.
//!
//! A bf16 value takes its sign and exponent from a sample, so that it packs as a model's does, and
//! its mantissa from the prefix.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use memra_core::{DType, Device, Kernel, Launch, Module, Ptx, Stream};
use memra_tensor::Root;

use super::engine::Buffer;
use super::sample::Sample;

/// The mantissas of four bf16 values.
const MANTISSAS: u64 = 0x007f_007f_007f_007f;
/// The fewest bytes of a sample that are kept. A shorter one is repeated.
const LEAST_SOURCE: usize = 4096;

const PTX: Ptx<'static> = Ptx::new(include_str!("../../../../ptx/replay.sm_80.ptx"))
    .with_sm_90(include_str!("../../../../ptx/replay.sm_90.ptx"));

/// A sample on the device, cut to a power of two.
pub(super) struct Source {
    words: Root,
    hash: u64,
}

pub(super) struct StandIn {
    stream: Stream,
    source: Rc<Source>,
    kernel: Option<Kernel>,
    /// A hash of the prompt up to each token.
    prefixes: Root,
    table: Root,
    wrong: Root,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Write,
    Compare,
}

/// Mirrors `Sweep` in the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sweep {
    memory: u64,
    table: u64,
    prefixes: u64,
    wrong: u64,
    source: u64,
    source_mask: u64,
    prefix_bits: u64,
    salt: u64,
    planes: u64,
    plane_bytes: u64,
    block_rows: u64,
    row_bytes: u64,
    tokens_per_row: u64,
    first_row: u64,
    rows: u64,
}

impl Source {
    pub(super) fn new(device: &Device, sample: &Sample) -> Result<Self> {
        let bytes = sample.repeated(1 << sample.bytes().len().max(LEAST_SOURCE).ilog2());
        let (mut words, stream) = (Root::alloc(device, bytes.len())?, device.stream()?);
        words.view_mut(DType::U8, &[bytes.len()])?.upload(&bytes, &stream)?;
        stream.synchronize()?;
        let hashed = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        Ok(Self { words, hash: hashed.fold(1, word_at) })
    }

    /// Changes whenever the bytes that the model makes do.
    pub(super) fn fingerprint(&self) -> String {
        format!("stand-in 2, {:016x}", self.hash)
    }
}

impl StandIn {
    pub(super) fn new(
        stream: &Stream,
        source: &Rc<Source>,
        most_tokens: usize,
        most_blocks: usize,
    ) -> Result<Self> {
        let device: &Device = stream.device();
        let kernel = device
            .is_cuda()
            .then(|| Module::load(device, PTX)?.kernel(c"sweep_rows"))
            .transpose()?;
        let [prefixes, table, wrong] =
            [most_tokens * 8, most_blocks * 4, 8].map(|bytes| Root::alloc(device, bytes));
        let mut model = Self {
            stream: stream.clone(),
            source: source.clone(),
            kernel,
            prefixes: prefixes?,
            table: table?,
            wrong: wrong?,
        };
        model.wrong.view_mut(DType::I64, &[1])?.upload(&[0i64], stream)?;
        Ok(model)
    }

    pub(super) fn set_prompt(&mut self, tenant: &str, tokens: &[u32]) -> Result<()> {
        let mut prefix = tenant.bytes().fold(1, |hash, byte| word_at(hash, byte.into()));
        let step = |&token: &u32| {
            prefix = word_at(prefix, u64::from(token) + 1);
            prefix as i64
        };
        let prefixes: Vec<i64> = tokens.iter().map(step).collect();
        Ok(self
            .prefixes
            .view_mut(DType::I64, &[prefixes.len()])?
            .upload(&prefixes, &self.stream)?)
    }

    pub(super) fn set_table(&mut self, table: &[u32]) -> Result<()> {
        Ok(self.table.view_mut(DType::U32, &[table.len()])?.upload(table, &self.stream)?)
    }

    /// Writes or compares the rows of `tokens`, and the state at their end.
    ///
    /// # Safety
    ///
    /// The prompt and the table that were set must cover `tokens`, and the table's blocks must be
    /// inside the buffers and this request's to use.
    pub(super) unsafe fn sweep<'a>(
        &self,
        pass: Pass,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        tokens: Range<usize>,
    ) -> Result<()> {
        let address = |root: &Root| root.view(DType::U8, &[0]).map(|view| view.address());
        for (number, buffer) in buffers.into_iter().enumerate().filter(|_| !tokens.is_empty()) {
            let (tokens_per_row, rows, table) = match buffer.group.tokens_per_row {
                Some(pooled) => {
                    (pooled, tokens.start / pooled..tokens.end / pooled, address(&self.table)?)
                }
                None => (tokens.end, 0..1, 0),
            };
            let sweep = Sweep {
                memory: address(&buffer.root)?,
                table,
                prefixes: address(&self.prefixes)?,
                wrong: if pass == Pass::Compare { address(&self.wrong)? } else { 0 },
                source: address(&self.source.words)?,
                source_mask: self.source.words.extent().len() as u64 / 8 - 1,
                prefix_bits: if buffer.group.dtype == DType::BF16 { MANTISSAS } else { !0 },
                salt: (number as u64) << 32,
                planes: buffer.group.planes as u64,
                plane_bytes: (buffer.root.extent().len() / buffer.group.planes) as u64,
                block_rows: buffer.block_rows as u64,
                row_bytes: buffer.group.row_bytes as u64,
                tokens_per_row: tokens_per_row as u64,
                first_row: rows.start as u64,
                rows: rows.len() as u64,
            };
            let blocks =
                (sweep.planes * sweep.rows * sweep.row_bytes).div_ceil(4096).clamp(1, 1024);
            // SAFETY: the caller vouches for the rows. Freeing device memory waits for the kernel.
            unsafe {
                match &self.kernel {
                    Some(kernel) => {
                        self.stream.launch(kernel, Launch::new(blocks as u32, 256), &sweep)?
                    }
                    None => self.stream.run_on_host(move |_| sweep.run())?,
                }
            }
        }
        Ok(())
    }

    /// How many compared bytes have differed so far.
    pub(super) fn wrong_bytes(&self) -> Result<u64> {
        Ok(self.wrong.view(DType::I64, &[1])?.download::<i64>(&self.stream)?[0] as u64)
    }
}

impl Sweep {
    unsafe fn run(&self) {
        for plane in 0..self.planes {
            for row in self.first_row..self.first_row + self.rows {
                // SAFETY: as for `StandIn::sweep`.
                unsafe {
                    let block = match self.table as *const u32 {
                        table if table.is_null() => 0,
                        table => u64::from(*table.add((row / self.block_rows) as usize)),
                    };
                    let start = self.memory
                        + plane * self.plane_bytes
                        + (block * self.block_rows + row % self.block_rows) * self.row_bytes;
                    let bytes =
                        std::slice::from_raw_parts_mut(start as *mut u8, self.row_bytes as usize);
                    let prefix = *(self.prefixes as *const u64)
                        .add(((row + 1) * self.tokens_per_row - 1) as usize);
                    let seed = word_at(prefix, self.salt + plane);
                    let first =
                        (word_at(self.salt, plane) << 8).wrapping_add(row * self.row_bytes / 8);
                    let expected = |offset: u64| {
                        let index = first.wrapping_add(offset / 8) & self.source_mask;
                        let sampled = *(self.source as *const u64).add(index as usize);
                        sampled & !self.prefix_bits | word_at(seed, offset) & self.prefix_bits
                    };
                    match (self.wrong as *mut u64).as_mut() {
                        None => each_word(bytes, expected, |word, expected| {
                            word.copy_from_slice(expected)
                        }),
                        Some(wrong) => each_word(bytes, expected, |word, expected| {
                            if word != expected {
                                *wrong += word
                                    .iter()
                                    .zip(expected)
                                    .filter(|(found, expected)| found != expected)
                                    .count() as u64;
                            }
                        }),
                    }
                }
            }
        }
    }
}

/// Calls `visit` with each word of a row, the last perhaps short, and what it should hold.
#[inline]
fn each_word(
    row: &mut [u8],
    expected: impl Fn(u64) -> u64,
    mut visit: impl FnMut(&mut [u8], &[u8]),
) {
    let (words, rest) = row.as_chunks_mut::<8>();
    let last = expected(8 * words.len() as u64).to_le_bytes();
    (0..)
        .step_by(8)
        .zip(words)
        .for_each(|(offset, word)| visit(word, &expected(offset).to_le_bytes()));
    let len = rest.len();
    visit(rest, &last[..len]);
}

fn word_at(seed: u64, offset: u64) -> u64 {
    let x = seed.wrapping_add(offset).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x ^ x >> 29
}

#[cfg(test)]
mod tests {
    use memra_core::testing::on_every_backend;

    use super::super::planes::Group;
    use super::*;

    on_every_backend! {
        fn comparing_counts_each_wrong_byte_and_notices_another_prefix(rig) {
            let source = Rc::new(Source::new(rig.device(), &Sample::of(None).unwrap()).unwrap());
            for (row_bytes, dtype) in [(7, DType::U8), (14, DType::BF16), (8200, DType::BF16)] {
                let stream = rig.device().stream().unwrap();
                let group = Group { planes: 2, row_bytes, dtype, tokens_per_row: Some(1) };
                let mut buffers = [Buffer::new(rig.device(), group, 2, 2).unwrap()];
                let mut model = StandIn::new(&stream, &source, 4, 2).unwrap();
                model.set_prompt("a", &[1, 2, 3, 4]).unwrap();
                model.set_table(&[1, 0]).unwrap();
                let compare = |model: &StandIn, buffers: &[Buffer], tokens| {
                    // SAFETY: the prompt has four tokens, in two blocks of two.
                    unsafe { model.sweep(Pass::Compare, buffers, tokens).unwrap() };
                    model.wrong_bytes().unwrap()
                };
                // SAFETY: as above.
                unsafe { model.sweep(Pass::Write, &buffers, 0..4).unwrap() };
                assert_eq!(compare(&model, &buffers, 0..4), 0);

                let mut first = buffers[0].root.view_mut(DType::U8, &[3]).unwrap();
                let bytes = first.as_view().download::<u8>(&stream).unwrap();
                first.upload(&[bytes[0] ^ 1, bytes[1], !bytes[2]], &stream).unwrap();
                assert_eq!(compare(&model, &buffers, 0..4), 2);

                model.set_prompt("a", &[9, 2, 3, 4]).unwrap();
                assert!(compare(&model, &buffers, 3..4) > 2 + (row_bytes / dtype.size()) as u64);
            }
        }
    }
}
