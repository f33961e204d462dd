use std::fmt;

/// How payloads cross a boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Both stages are in one context, and the payload is copied once.
    SameDevice,
    /// A peer copy between two devices or contexts.
    Peer,
    /// A pipelined bounce through pinned memory or, between processes, through their socket.
    Host,
    /// NCCL's send and receive.
    Nccl,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SameDevice => "same-device",
            Self::Peer => "peer",
            Self::Host => "host",
            Self::Nccl => "nccl",
        })
    }
}

/// What has happened at a boundary. Between processes, each end counts what it has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The route that the next payload takes.
    pub route: Route,
    /// Payloads sent, not counting resends.
    pub copies: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Probes run by [`Sender::probe`](crate::Sender::probe).
    pub probes: u64,
    /// Times that a due probe was put off.
    pub deferrals: u64,
    /// Payloads that failed their check, and routes that failed a probe.
    pub failures: u64,
    /// Payloads sent again.
    pub resends: u64,
}

impl Stats {
    pub(crate) fn new(route: Route) -> Self {
        Self { route, copies: 0, bytes: 0, probes: 0, deferrals: 0, failures: 0, resends: 0 }
    }
}
