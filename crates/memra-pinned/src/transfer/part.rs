//! The checked transfer between views.

use memra_core::Stream;
use memra_tensor::{ProviderKind, View, ViewMut};

use super::{Copier, Direction, InFlight, Piece};
use crate::wait::{Completion, Ticket};
use crate::{Checksum, Error};

/// Bytes to copy, and where in which page they belong.
#[derive(Debug)]
pub struct Part<'a> {
    from: View<'a>,
    to: ViewMut<'a>,
    page: usize,
    position: u64,
}

impl<'a> Part<'a> {
    /// Two contiguous views of one size, as the start of page 0.
    pub fn new(from: View<'a>, to: ViewMut<'a>) -> Result<Self, Error> {
        if !from.is_contiguous() || !to.is_contiguous() {
            return Err(memra_tensor::Error::NotContiguous.into());
        }
        if from.byte_len() != to.byte_len() {
            return Err(Error::LengthMismatch { expected: to.byte_len(), actual: from.byte_len() });
        }
        Ok(Self { from, to, page: 0, position: 0 })
    }

    /// Sums the bytes as those `position` bytes into page number `page`.
    #[must_use]
    pub fn at(self, page: usize, position: u64) -> Self {
        Self { page, position, ..self }
    }
}

impl Copier {
    /// Queues every part on `stream`. The ticket gives each page's checksum.
    ///
    /// Each view is pinned memory or this device's. Its root is fenced, so host access and dropping
    /// wait for the copy, whatever becomes of the ticket.
    pub fn copy(
        &self,
        direction: Direction,
        parts: &mut [Part<'_>],
        stream: &Stream,
    ) -> Result<Ticket<Vec<Checksum>, Error>, Error> {
        let views = || parts.iter().flat_map(|part| [part.from.clone(), part.to.as_view()]);
        for view in views() {
            let mapped = view.provider_kind() == ProviderKind::Pinned
                && view.device_id().cuda_ordinal().is_some()
                && self.device().is_cuda();
            if !mapped {
                self.device().check_owns("a view", view.device_id())?;
            }
        }
        let (in_flight, done) = self.queue(stream, direction, parts).inspect_err(|_| {
            if stream.synchronize().is_err() {
                views().for_each(|view| std::mem::forget(view.keep_alive()));
            }
        })?;
        views().for_each(|view| view.keep_alive().fence(done.event()));
        Ok(Ticket::new([done], move |outcome| {
            outcome?;
            Ok(in_flight.checksums()?.to_vec())
        }))
    }

    fn queue(
        &self,
        stream: &Stream,
        direction: Direction,
        parts: &[Part<'_>],
    ) -> Result<(InFlight, Completion), Error> {
        let pages = parts.iter().map(|part| part.page.saturating_add(1)).max().unwrap_or(0);
        let mut transfer = self.begin(stream, pages)?;
        let host_root = |part: &Part<'_>| match direction {
            Direction::Upload => part.from.root_id(),
            _ => part.to.as_view().root_id(),
        };
        if parts.windows(2).any(|pair| host_root(&pair[0]) != host_root(&pair[1])) {
            transfer.without_staging();
        }
        for Part { from, to, page, position } in parts {
            let piece = Piece::new(*page, *position, from.address(), from.byte_len());
            // SAFETY: the borrows keep the writes apart from everything else until `copy` has
            // fenced the roots, and host memory in several roots is not staged.
            unsafe { transfer.push(direction, piece.to(to.address()))? };
        }
        Ok((transfer.finish()?, self.0.completions.after(stream)?))
    }
}
