//! The kernels of `kernels/sampler.cu` for the host, on the same arguments and buffers.

mod draw;
mod memory;
mod score;
mod slots;

use memory::{elements, elements_mut};
pub(super) use slots::update;

use super::abi::{Delivery, Results, Shape};
use crate::CpuPath;
use crate::cpu::{Editor, Engine};

/// The scratch space of a sampler or a scorer on the host.
#[derive(Debug)]
pub(super) struct Twin {
    editor: Editor,
    engine: Engine,
    /// Room for rejection sampling.
    residual: Vec<f32>,
}

impl Twin {
    pub(super) fn new(vocabulary: usize) -> Self {
        let path = CpuPath::fastest();
        let (editor, engine) = (Editor::new(path, vocabulary), Engine::new(path, vocabulary));
        Self { editor, engine, residual: vec![0.0; vocabulary] }
    }
}

/// # Safety
///
/// The addresses are a live scratch's and one of its outbox's mailboxes, and this is the work that
/// the word was given for.
pub(super) unsafe fn deliver(results: Results, delivery: &Delivery) {
    // SAFETY: a mailbox has room for the largest shape.
    unsafe {
        let shape = elements::<Shape>(delivery.shape, 0, 1)[0];
        let parts = delivery.parts.into_iter().zip(results.bytes(shape));
        let mut to = delivery.mailbox;
        for (from, bytes) in [(delivery.shape, size_of::<Shape>())].into_iter().chain(parts) {
            elements_mut::<u8>(to, 0, bytes).copy_from_slice(elements(from, 0, bytes));
            to += bytes as u64;
        }
        delivery.word.write();
    }
}
