//! The few calls of `nccl.h` that a two-rank communicator needs, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::rc::Rc;

use memra_core::{Device, Stream};
use memra_tensor::Root;

use super::turn::Protocol;
use super::wire::Wire;
use crate::Error;
use crate::deadline::Deadline;
use crate::ring::Lent;
use crate::slot::address;

const SUCCESS: c_int = 0;
const REMOTE_ERROR: c_int = 6;
const IN_PROGRESS: c_int = 7;
const UINT8: c_int = 1;
const UNDEFINED: c_int = c_int::MIN;
/// The first version with the settings below, as `ncclGetVersion` gives it.
const OLDEST: c_int = 21_700;
/// Versions from 2.19 on mishandle a thread's second non-blocking communicator, until this one.
const MENDED: c_int = 22_602;
/// A thread for each communicator avoids that fault in 2.19 to 2.21. It has not been run with the
/// faulty versions from this one on, so they are refused.
const UNTESTED: c_int = 22_200;

/// An end of a boundary, numbered as its rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Sender = 0,
    Receiver = 1,
}

type Comm = *mut c_void;
type Transfer = unsafe extern "C" fn(u64, usize, c_int, c_int, Comm, *mut c_void) -> c_int;

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` of version 2.17. A later library gives the fields added since their defaults.
#[repr(C)]
struct CommConfig {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

pub(super) struct Library {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int, *mut CommConfig) -> c_int,
    send: Transfer,
    recv: Transfer,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    pub(super) fn load() -> Result<Self, Error> {
        let missing = |error: libloading::Error| {
            Error::Nccl(format!("libnccl.so.2 must be on the library path: {error}"))
        };
        // SAFETY: the types are those of `nccl.h`. The library starts threads, so it stays loaded.
        let (library, version) = unsafe {
            let library = libloading::Library::new("libnccl.so.2").map_err(missing)?;
            let library = &*Box::leak(Box::new(library));
            let ask: unsafe extern "C" fn(*mut c_int) -> c_int =
                *library.get("ncclGetVersion").map_err(missing)?;
            let mut version = 0;
            ask(&mut version);
            (library, version)
        };
        check_version(version)?;
        // SAFETY: as above.
        let load = || unsafe {
            Ok(Self {
                unique_id: *library.get("ncclGetUniqueId")?,
                init: *library.get("ncclCommInitRankConfig")?,
                send: *library.get("ncclSend")?,
                recv: *library.get("ncclRecv")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                error_string: *library.get("ncclGetErrorString")?,
            })
        };
        load().map_err(missing)
    }

    /// Whether a call has finished, or else is still in progress.
    fn check(&self, call: &str, status: c_int) -> Result<bool, Error> {
        match status {
            SUCCESS | IN_PROGRESS => Ok(status == SUCCESS),
            REMOTE_ERROR => Err(Error::Disconnected),
            _ => {
                // SAFETY: every status has a static string.
                let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
                Err(Error::Nccl(format!("{call} failed with {status}: {text}")))
            }
        }
    }
}

fn check_version(code: c_int) -> Result<(), Error> {
    // Up to 2.8 the major version counted thousands, and since then ten thousands.
    let unit = if code < 10_000 { 1000 } else { 10_000 };
    let name = format!("{}.{}.{}", code / unit, code % unit / 100, code % 100);
    let fault = match code {
        ..OLDEST => "is older than 2.17",
        UNTESTED..MENDED => "mishandles non-blocking calls, and has not been tested with Memra",
        _ => return Ok(()),
    };
    Err(Error::Nccl(format!(
        "version {name} {fault}: use 2.26.2 or later, or send through the host with `host_bounce`"
    )))
}

/// A non-blocking communicator, so that no call can hang on a peer that has died. It stays on the
/// thread that made it.
pub(super) struct Communicator {
    library: Library,
    /// Null once it has been aborted.
    comm: Comm,
    role: Role,
    protocol: Rc<Protocol>,
    stream: Stream,
}

impl Communicator {
    pub(super) fn connect(
        library: Library,
        role: Role,
        protocol: Protocol,
        stream: &Stream,
        wire: &Wire,
    ) -> Result<Self, Error> {
        let device = stream.device();
        if device.cuda_ordinal().map(Device::cuda).transpose()?.as_ref() != Some(device) {
            return Err(Error::Nccl("the stage must be in its GPU's primary context".into()));
        }
        let _bound = device.bind()?;
        let mut id = UniqueId([0; 128]);
        if role == Role::Sender {
            // SAFETY: the call writes one id.
            library.check("ncclGetUniqueId", unsafe { (library.unique_id)(&mut id) })?;
            wire.write(&id.0)?;
        } else {
            wire.read(&mut id.0)?;
        }
        let mut config = CommConfig {
            size: size_of::<CommConfig>(),
            magic: 0xcafe_beef,
            version: OLDEST as c_uint,
            blocking: 0,
            cga_cluster_size: UNDEFINED,
            min_ctas: UNDEFINED,
            max_ctas: UNDEFINED,
            net_name: ptr::null(),
        };
        let (protocol, stream) = (Rc::new(protocol), stream.clone());
        let mut this = Self { library, comm: ptr::null_mut(), role, protocol, stream };
        // SAFETY: the handle is written before the call returns, and the settings are copied.
        let status =
            unsafe { (this.library.init)(&mut this.comm, 2, id, role as c_int, &mut config) };
        this.library.check("ncclCommInitRankConfig", status)?;
        let deadline = Deadline::after(wire.timeout);
        while !this.is_idle()? {
            wire.nap(deadline, "NCCL communicator")?;
        }
        // NCCL connects, allocates and loads its kernels on first use. Better now than in a step.
        let first = Root::alloc(device, 256)?;
        this.transfer(&first, 256, wire)?;
        Ok(this)
    }

    /// Sends or receives a slot's header and payload. Returns when the device has finished with it.
    pub(super) fn carry(&mut self, slot: &mut Lent, wire: &Wire) -> Result<(), Error> {
        slot.drain()?;
        self.transfer(&slot.inbox, slot.wire_bytes(), wire)
    }

    fn transfer(&mut self, buffer: &Root, bytes: usize, wire: &Wire) -> Result<(), Error> {
        let protocol = self.protocol.clone();
        let _turn = protocol.take_turn(wire)?;
        self.try_transfer(address(buffer), bytes, wire).inspect_err(|_| {
            // Aborting makes the kernel that is waiting for the other side return.
            self.abort();
            if self.stream.synchronize().is_err() {
                std::mem::forget(buffer.keep_alive());
            }
        })
    }

    fn try_transfer(&self, address: u64, bytes: usize, wire: &Wire) -> Result<(), Error> {
        let _bound = self.stream.device().bind()?;
        let (name, call, peer) = match self.role {
            Role::Sender => ("ncclSend", self.library.send, Role::Receiver),
            Role::Receiver => ("ncclRecv", self.library.recv, Role::Sender),
        };
        let stream = self.stream.raw().unwrap_or_default();
        // SAFETY: the buffer holds `bytes`, and is not let go of until the stream is idle.
        self.library.check(name, unsafe {
            call(address, bytes, UINT8, peer as c_int, self.comm, stream)
        })?;
        let deadline = Deadline::after(wire.timeout);
        while !self.is_idle()? {
            wire.nap(deadline, "NCCL transfer")?;
        }
        let done = self.stream.record()?;
        while !done.is_complete()? {
            self.is_idle()?;
            wire.nap(deadline, "NCCL transfer")?;
        }
        Ok(())
    }

    /// Whether the last call has been queued, or the error that the communicator has met.
    fn is_idle(&self) -> Result<bool, Error> {
        let mut status = SUCCESS;
        // SAFETY: the call writes one status.
        let asked = unsafe { (self.library.async_error)(self.comm, &mut status) };
        self.library.check("ncclCommGetAsyncError", asked)?;
        self.library.check("the communicator", status)
    }

    fn abort(&mut self) {
        if !self.comm.is_null() {
            let _bound = self.stream.device().bind();
            // SAFETY: the communicator is ours, and is not used again.
            unsafe { (self.library.abort)(std::mem::take(&mut self.comm)) };
        }
    }
}

impl Drop for Communicator {
    /// Unlike destroying it, aborting does not need the other side.
    fn drop(&mut self) {
        self.abort();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_that_cannot_work_is_refused_by_name() {
        for (code, name) in
            [(2708, "version 2.7.8 "), (21_605, "version 2.16.5 "), (22_304, "version 2.23.4 ")]
        {
            let refusal = check_version(code).unwrap_err().to_string();
            assert!(refusal.contains(name), "{refusal}");
        }
        for code in [21_701, 22_105, 22_602, 22_809] {
            check_version(code).unwrap();
        }
    }
}
