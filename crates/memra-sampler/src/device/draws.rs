use std::fmt;
use std::sync::Arc;

use memra_core::{Device, HostMemory};

use super::Builder;
use super::abi::{FAULTS, Outcome, Shape};
use crate::arithmetic::Key;
use crate::{Logprobs, Result, RowError};

/// One batch's results on the host, indexed by request in the batch's order.
///
/// They are in a pinned buffer that goes back to the sampler when this is dropped.
pub struct Draws {
    mailbox: Arc<HostMemory>,
}

impl Draws {
    /// # Safety
    ///
    /// A delivery has filled the mailbox, and none is queued for it.
    pub(super) unsafe fn new(mailbox: Arc<HostMemory>) -> Self {
        Self { mailbox }
    }

    /// The number of requests.
    pub fn len(&self) -> usize {
        self.parts().0.requests as usize
    }

    /// Whether the batch had no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each request's draw.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Draw<'_>> {
        (0..self.len()).map(|request| self.at(request))
    }

    /// One request's draw, if the batch had that many.
    pub fn get(&self, request: usize) -> Option<Draw<'_>> {
        (request < self.len()).then(|| self.at(request))
    }

    /// Each request's next token.
    pub fn tokens(&self) -> impl ExactSizeIterator<Item = Result<u32, RowError>> {
        self.iter().map(|draw| draw.token())
    }

    fn at(&self, request: usize) -> Draw<'_> {
        let (shape, outcomes, leaders) = self.parts();
        let first = request * shape.rows_per_request as usize;
        let rows = &outcomes[first..=first + outcomes[first].choice.accepted as usize];
        let top_n = shape.top_n as usize;
        Draw { rows, leaders: &leaders[first * top_n..], top_n, reported: shape.reported != 0 }
    }

    fn parts(&self) -> (Shape, &[Outcome], &[Key]) {
        // SAFETY: the memory is initialised, and is not delivered to while we hold it.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.mailbox.as_ptr().as_ptr(), self.mailbox.len())
        };
        let (shape, rest) = bytes.split_at(size_of::<Shape>());
        let shape: Shape = *bytemuck::from_bytes(shape);
        let (outcomes, leaders) = rest.split_at(shape.rows() * size_of::<Outcome>());
        (shape, bytemuck::cast_slice(outcomes), bytemuck::cast_slice(leaders))
    }
}

impl fmt::Debug for Draws {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// What one request drew.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    /// Those of the accepted drafts, and the one after.
    rows: &'a [Outcome],
    leaders: &'a [Key],
    top_n: usize,
    reported: bool,
}

impl<'a> Draw<'a> {
    /// The next token. In a verification, it is the one after the accepted drafts.
    pub fn token(&self) -> Result<u32, RowError> {
        let choice = self.rows[self.accepted()].choice;
        match choice.fault.checked_sub(1) {
            None => Ok(choice.token),
            Some(fault) => Err(FAULTS[fault as usize]),
        }
    }

    /// How many drafts were accepted: 0 outside a verification.
    pub fn accepted(&self) -> usize {
        self.rows.len() - 1
    }

    /// The next token's log-probabilities, if the batch asked for them and there is a token.
    pub fn logprobs(&self) -> Option<Logprobs<'a>> {
        self.logprobs_at(self.accepted())
    }

    /// Those of accepted draft `step`, or of the next token at step [`accepted`](Self::accepted).
    pub fn logprobs_at(&self, step: usize) -> Option<Logprobs<'a>> {
        let row = self.rows.get(step).filter(|row| self.reported && row.choice.fault == 0)?;
        let leaders = &self.leaders[step * self.top_n..][..self.top_n];
        Some(Logprobs { normaliser: row.normaliser, chosen: row.choice.logit, leaders })
    }
}

impl fmt::Debug for Draw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draw")
            .field("token", &self.token())
            .field("accepted", &self.accepted())
            .field("logprobs", &self.logprobs())
            .finish()
    }
}

/// Pinned buffers for results. One is free when no ticket or [`Draws`] shares it.
#[derive(Debug)]
pub(super) struct Mailboxes {
    all: Vec<Arc<HostMemory>>,
    bytes: usize,
}

impl Mailboxes {
    /// Enough for a step in flight, one being read, and two more.
    const AT_FIRST: usize = 4;

    pub(super) fn new(sizes: &Builder, device: &Device) -> Result<Self> {
        let row = size_of::<Outcome>() + sizes.max_logprobs * size_of::<Key>();
        let mut mailboxes =
            Self { all: Vec::new(), bytes: size_of::<Shape>() + sizes.max_rows() * row };
        (0..Self::AT_FIRST).try_for_each(|_| mailboxes.grow(device).map(drop))?;
        Ok(mailboxes)
    }

    pub(super) fn take(&mut self, device: &Device) -> Result<Arc<HostMemory>> {
        let free = self.all.iter_mut().position(|mailbox| Arc::get_mut(mailbox).is_some());
        free.map(|at| self.all[at].clone()).map_or_else(|| self.grow(device), Ok)
    }

    fn grow(&mut self, device: &Device) -> Result<Arc<HostMemory>> {
        let mailbox = Arc::new(HostMemory::new(device, self.bytes)?);
        self.all.push(mailbox.clone());
        Ok(mailbox)
    }
}
