//! Boundaries between processes. Each has a ring, and two threads that stand in for the other end.
//!
//! A socket carries what the host knows of each payload, the slots that come free, and the payloads
//! themselves on the host route. Its closing is how each side learns that the other has died.

mod incoming;
mod nccl;
mod outgoing;
mod pumps;
mod turn;
mod wire;

use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use memra_core::Stream;

pub(crate) use self::incoming::request_again;
use self::nccl::{Communicator, Library, Role};
pub(crate) use self::pumps::Pumps;
use self::turn::{Protocol, Turn};
use self::wire::{Hello, Wire};
use crate::deadline::Deadline;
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
        let (heard, ready) = mpsc::sync_channel(1);
        let meeting = Meeting::new(self, socket, config, Role::Sender, Some(ready))?;
        let (ring, wire) = (meeting.ring.clone(), meeting.wire.clone());
        let mut sender = Sender::new(ring.clone());
        let listen = move |ring: &_| outgoing::listen(ring, &wire, &heard);
        sender.pumps.spawn("memra-pp-listen", &ring, listen)?;
        meeting.start_carrier(&mut sender.pumps, "memra-pp-send", outgoing::transmit)?;
        Ok(sender)
    }

    /// Builds the receiving end for a process that calls [`connect_sender`](Self::connect_sender),
    /// with the same number of slots. Blocks, up to the timeout.
    pub fn connect_receiver(&self, socket: TcpStream, config: &Config) -> Result<Receiver, Error> {
        let meeting = Meeting::new(self, socket, config, Role::Receiver, None)?;
        let (ring, wire) = (meeting.ring.clone(), meeting.wire.clone());
        let mut receiver = Receiver::new(ring.clone());
        let report = move |ring: &_| incoming::report(ring, &wire);
        receiver.pumps.spawn("memra-pp-report", &ring, report)?;
        meeting.start_carrier(&mut receiver.pumps, "memra-pp-accept", incoming::accept)?;
        Ok(receiver)
    }
}

/// What moves payloads between the processes. One thread owns it.
struct Carrier {
    wire: Arc<Wire>,
    nccl: Option<Communicator>,
    copier: Stream,
}

/// Two ends that have agreed on a route.
struct Meeting {
    ring: Arc<Ring>,
    wire: Arc<Wire>,
    copier: Stream,
    role: Role,
    nccl: Option<(Library, Protocol)>,
}

impl Meeting {
    fn new(
        stage: &Stage,
        socket: TcpStream,
        config: &Config,
        role: Role,
        ready: Option<mpsc::Receiver<()>>,
    ) -> Result<Self, Error> {
        config.check()?;
        let wire = Arc::new(Wire::new(socket, config.timeout)?);
        let turn = stage.device().cuda_ordinal().filter(|_| !config.host_bounce).map(Turn::at);
        let ours =
            Hello::new(role, config.slots, turn.as_ref().map(|turn| turn.rank), fresh_seed());
        let theirs = wire.greet(ours)?;
        let nccl = match turn.zip(theirs.nccl_rank()) {
            Some((turn, their_rank)) => {
                Some((Library::load()?, Protocol::new(turn, their_rank, ready)))
            }
            None => None,
        };

        let stream = Some(stage.stream().clone());
        let ends = if role == Role::Sender { (stream, None) } else { (None, stream) };
        let route = if nccl.is_some() { Route::Nccl } else { Route::Host };
        let ring = Arc::new(Ring::new(ends, route, None, ours.salt ^ theirs.salt, config)?);
        Ok(Self { ring, wire, copier: stage.device().stream()?, role, nccl })
    }

    /// Starts the thread that carries payloads, and waits for it to connect.
    ///
    /// That thread makes every call on its communicator, and on no other. NCCL before 2.26 keeps a
    /// non-blocking call's state in the calling thread's own storage, which a second communicator
    /// would overwrite. And if `NCCL_COMM_BLOCKING` makes a call hang, only that thread is lost.
    fn start_carrier(
        self,
        pumps: &mut Pumps,
        name: &str,
        carry: fn(&Arc<Ring>, Carrier),
    ) -> Result<(), Error> {
        let Self { ring, wire, copier, role, nccl } = self;
        let (by_nccl, theirs) = (nccl.is_some(), wire.clone());
        let (report, connected) = mpsc::channel();
        let pump = move |ring: &_| {
            let connect = |(library, protocol)| {
                Communicator::connect(library, role, protocol, &copier, &theirs)
            };
            let nccl = nccl.map(connect).transpose();
            let _ = report.send(nccl.as_ref().map(drop).map_err(Error::clone));
            if let Ok(nccl) = nccl {
                carry(ring, Carrier { wire: theirs, nccl, copier });
            }
        };
        let started = pumps.spawn(name, &ring, pump);
        let outcome = started.and_then(|()| if by_nccl { hear(&connected, &wire) } else { Ok(()) });
        outcome.inspect_err(|_| {
            wire.close();
            pumps.hurry();
        })
    }
}

/// Waits for a thread's report, up to the timeout and while the other process lives.
fn hear(report: &mpsc::Receiver<Result<(), Error>>, wire: &Wire) -> Result<(), Error> {
    let deadline = Deadline::after(wire.timeout);
    loop {
        match report.recv_timeout(Duration::from_millis(100)) {
            Ok(outcome) => return outcome,
            Err(_) => wire.nap(deadline, "NCCL communicator")?,
        }
    }
}

/// How long a thread sleeps between looks at work on the device.
const NAP: Duration = Duration::from_micros(50);

fn out_of_turn() -> Error {
    Error::Connection("it sent a message out of turn".into())
}
