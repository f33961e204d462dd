//! Boundaries between processes. Each has a ring, and two threads that stand in for the other end.
//!
//! A socket carries what the host knows of each payload, the slots that come free, and the payloads
//! themselves on the host route. Its closing is how each side learns that the other has died.

mod incoming;
mod nccl;
mod outgoing;
mod wire;

use std::net::TcpStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use memra_core::Stream;

pub(crate) use self::incoming::request_again;
use self::nccl::{Communicator, Library, Role};
use self::wire::{Hello, Wire};
use crate::label::fresh_seed;
use crate::ring::Ring;
use crate::{Config, Error, Receiver, Route, Sender, Stage};

impl Stage {
    /// Builds the sending end of a boundary whose receiver is the process at the other end of
    /// `socket`, which calls [`connect_receiver`](Self::connect_receiver). Blocks, up to the
    /// timeout.
    ///
    /// Payloads cross by NCCL if both stages are on GPUs and neither side forces a host bounce, and
    /// otherwise through the socket. The stage must then be in its GPU's primary context.
    ///
    /// Dropping this sender waits, up to the timeout, for what it sent to reach the other process.
    /// Its copies go with it, so a payload that fails after that can only be discarded.
    pub fn connect_sender(&self, socket: TcpStream, config: &Config) -> Result<Sender, Error> {
        let (ring, carrier) = meet(self, socket, config, Role::Sender)?;
        let mut sender = Sender::new(ring.clone());
        let wire = carrier.wire.clone();
        sender.pumps.spawn("memra-pp-send", &ring, |ring| outgoing::transmit(ring, carrier))?;
        sender.pumps.spawn("memra-pp-listen", &ring, move |ring| outgoing::listen(ring, &wire))?;
        Ok(sender)
    }

    /// Builds the receiving end for a process that calls [`connect_sender`](Self::connect_sender),
    /// with the same number of slots. Blocks, up to the timeout.
    pub fn connect_receiver(&self, socket: TcpStream, config: &Config) -> Result<Receiver, Error> {
        let (ring, carrier) = meet(self, socket, config, Role::Receiver)?;
        let mut receiver = Receiver::new(ring.clone());
        let wire = carrier.wire.clone();
        receiver
            .pumps
            .spawn("memra-pp-report", &ring, move |ring| incoming::report(ring, &wire))?;
        receiver.pumps.spawn("memra-pp-accept", &ring, |ring| incoming::accept(ring, carrier))?;
        Ok(receiver)
    }
}

/// What moves payloads between the processes. One thread owns it.
struct Carrier {
    wire: Arc<Wire>,
    nccl: Option<Communicator>,
    copier: Stream,
}

fn meet(
    stage: &Stage,
    socket: TcpStream,
    config: &Config,
    role: Role,
) -> Result<(Arc<Ring>, Carrier), Error> {
    config.check()?;
    let wire = Arc::new(Wire::new(socket, config.timeout)?);
    let offers_nccl = stage.device().is_cuda() && !config.host_bounce;
    let ours = Hello::new(role, config.slots, offers_nccl, fresh_seed());
    let theirs = wire.greet(ours)?;
    let by_nccl = offers_nccl && theirs.offers_nccl();

    let stream = Some(stage.stream().clone());
    let ends = if role == Role::Sender { (stream, None) } else { (None, stream) };
    let route = if by_nccl { Route::Nccl } else { Route::Host };
    let ring = Ring::new(ends, route, None, ours.salt ^ theirs.salt, config)?;
    let copier = stage.device().stream()?;
    let connect = || Communicator::connect(Library::load()?, role, &copier, &wire);
    let nccl = by_nccl.then(connect).transpose()?;
    Ok((Arc::new(ring), Carrier { wire, nccl, copier }))
}

/// The threads of a boundary's end, which stop once its ring has ended.
#[derive(Default)]
pub(crate) struct Pumps(Vec<JoinHandle<()>>);

impl Pumps {
    pub(crate) fn are_running(&self) -> bool {
        !self.0.is_empty()
    }

    fn spawn(
        &mut self,
        name: &str,
        ring: &Arc<Ring>,
        pump: impl FnOnce(&Arc<Ring>) + Send + 'static,
    ) -> Result<(), Error> {
        let ring = ring.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || pump(&ring));
        self.0.push(thread.map_err(|error| Error::Connection(format!("no thread: {error}")))?);
        Ok(())
    }
}

impl Drop for Pumps {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// How long a thread sleeps between looks at work on the device.
const NAP: Duration = Duration::from_micros(50);

fn out_of_turn() -> Error {
    Error::Connection("it sent a message out of turn".into())
}
