use memra_core::{DType, Device, Event, HostMemory};
use memra_tensor::{Root, View, ViewMut};

use crate::check::HEADER_BYTES;
use crate::label::Label;
use crate::link::Link;
use crate::{Error, Route};

/// The memory that one payload at a time passes through.
pub(crate) struct Slot {
    /// Where the receiver reads. In a process that only sends, it is the sender's copy.
    pub(crate) inbox: Root,
    /// The sender's copy, where a link within the process is crossed.
    pub(crate) outbox: Option<Root>,
    pub(crate) bounce: Option<HostMemory>,
    /// The end of all the work queued on this memory: each use is ordered after the one before.
    pub(crate) busy: Option<Event>,
    pub(crate) label: Label,
    device: Device,
    /// Memory that is not freed yet, because freeing waits for the whole device.
    outgrown: Vec<Root>,
}

impl Slot {
    pub(crate) fn new(device: &Device) -> Result<Self, Error> {
        Ok(Self {
            inbox: Root::alloc(device, 0)?,
            outbox: None,
            bounce: None,
            busy: None,
            label: Label::NONE,
            device: device.clone(),
            outgrown: Vec::new(),
        })
    }

    /// The size of each of the slot's buffers, the header included.
    pub(crate) fn size(&self) -> usize {
        self.inbox.extent().len()
    }

    /// Makes room for `bytes` by `route`. A failure changes nothing that matters.
    pub(crate) fn prepare(
        &mut self,
        bytes: usize,
        route: Route,
        link: Option<&Link>,
    ) -> Result<(), Error> {
        let needed = HEADER_BYTES + bytes.next_multiple_of(HEADER_BYTES);
        if needed > self.size() {
            let size = needed.max((self.size() * 3 / 2).next_multiple_of(HEADER_BYTES));
            let inbox = Root::alloc(&self.device, size)?;
            let outbox = link.map(|link| Root::alloc(link.from.device(), size)).transpose()?;
            self.drain()?;
            let outgrown = std::mem::replace(&mut self.inbox, inbox);
            (self.outbox, self.bounce) = (outbox, None);
            // Between processes, the device may be waiting in NCCL for a peer that waits for us.
            if link.is_none() && route != Route::SameDevice {
                self.outgrown.push(outgrown);
            }
        }
        if let (Route::Host, Some(link), None) = (route, link, &self.bounce) {
            self.bounce = Some(HostMemory::new(link.pinning_device(), self.size())?);
        }
        Ok(())
    }

    /// Blocks until no device uses the slot.
    pub(crate) fn drain(&self) -> Result<(), Error> {
        Ok(self.busy.iter().try_for_each(Event::synchronize)?)
    }

    /// The bytes that cross a link: the header and the payload.
    pub(crate) fn wire_bytes(&self) -> usize {
        HEADER_BYTES + self.label.bytes
    }

    pub(crate) fn payload(&self) -> View<'_> {
        let Label { dtype, .. } = self.label;
        let elements = self.inbox.view(dtype, &[self.size() / dtype.size()]);
        let (start, len) = (HEADER_BYTES / dtype.size(), self.label.bytes / dtype.size());
        let payload =
            elements.and_then(|all| all.narrow(0, start, len)?.reshape(self.label.shape()));
        payload.expect("the slot was prepared for its label")
    }
}

pub(crate) fn address(buffer: &Root) -> u64 {
    buffer.view(DType::U8, &[0]).expect("device memory has an address").address()
}

/// `len` bytes of a slot's buffer, from `start`.
pub(crate) fn bytes(buffer: &mut Root, start: usize, len: usize) -> Result<ViewMut<'_>, Error> {
    Ok(buffer.view_mut(DType::U8, &[start + len])?.narrow(0, start, len)?)
}
