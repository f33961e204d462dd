//! Pipelines to one server or to a cluster, under one deadline.
//!
//! The client's own cluster pipeline waits out its timeout once for each reply, so a node that
//! stalls in the middle of a batch would hold a thread for up to an hour.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::time::{Duration, Instant};

use redis::{Client, Cmd, Connection, ConnectionAddr, RedisResult, Value, cmd};

const SLOTS: u16 = 16384;
/// A key can have moved, and be on its way again.
const MOST_REDIRECTIONS: usize = 3;

/// A host and a port. `None` is the server in the URL.
type Node = Option<(String, u16)>;

/// A connection to each node that has been needed. After an error, replies may be unread: drop it.
pub(super) struct Link {
    seed: Client,
    connections: HashMap<Node, Connection>,
    /// Who has the slots from each number on. It is empty until a cluster shows by redirecting.
    owners: BTreeMap<u16, Node>,
}

/// A command, by its place in the batch, and whether it follows an `ASK` redirection.
type Errand = (usize, bool);

impl Link {
    /// Waits for a sign of life, since the system accepts connections for a server that has hung.
    pub(super) fn connect(seed: Client, deadline: Instant) -> RedisResult<Self> {
        let mut link = Self { seed, connections: HashMap::new(), owners: BTreeMap::new() };
        link.ask_seed(&cmd("PING"), deadline)?;
        Ok(link)
    }

    /// Sends each command to the owner of its key, and returns the replies in order.
    pub(super) fn run(
        &mut self,
        commands: &[(&str, Cmd)],
        deadline: Instant,
    ) -> RedisResult<Vec<Value>> {
        let mut replies = vec![Value::Nil; commands.len()];
        let mut round = BTreeMap::<Node, Vec<Errand>>::new();
        for (place, (key, _)) in commands.iter().enumerate() {
            round.entry(self.owner(key)).or_default().push((place, false));
        }
        let mut moved = false;
        for redirections in 0..=MOST_REDIRECTIONS {
            for (node, errands) in &round {
                let mut packed = Vec::new();
                for &(place, asking) in errands {
                    if asking {
                        cmd("ASKING").write_packed_command(&mut packed);
                    }
                    commands[place].1.write_packed_command(&mut packed);
                }
                self.send(node, &packed, deadline)?;
            }
            for (node, errands) in std::mem::take(&mut round) {
                for (place, asking) in errands {
                    if asking {
                        self.receive(&node, deadline)?.extract_error()?;
                    }
                    match self.receive(&node, deadline)?.extract_error() {
                        Ok(reply) => replies[place] = reply,
                        Err(error) => {
                            let target =
                                error.redirect_node().filter(|_| redirections < MOST_REDIRECTIONS);
                            let target = target.and_then(|(address, _)| address.rsplit_once(':'));
                            let target = target.and_then(|(host, port)| {
                                Some(self.node(host, port.parse().ok()?, &node))
                            });
                            let asked = error.code() == Some("ASK");
                            round.entry(target.ok_or(error)?).or_default().push((place, asked));
                            moved |= !asked;
                        }
                    }
                }
            }
        }
        if moved {
            self.learn_owners(deadline)?;
        }
        Ok(replies)
    }

    /// Hash tags are not looked for. The cache's keys have none, and a wrong guess is redirected.
    fn owner(&self, key: &str) -> Node {
        let slot = crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS;
        self.owners.range(..=slot).next_back().and_then(|(_, node)| node.clone())
    }

    /// If the server withholds the map, each command goes on finding its way by redirection.
    fn learn_owners(&mut self, deadline: Instant) -> RedisResult<()> {
        let answer = self.ask_seed(cmd("CLUSTER").arg("SLOTS"), deadline)?;
        let owner = |range: &Value| {
            let [Value::Int(first), _, primary, ..] = range.as_sequence()? else { return None };
            let [host, Value::Int(port), ..] = primary.as_sequence()? else { return None };
            let host =
                if let Value::BulkString(host) = host { str::from_utf8(host).ok()? } else { "" };
            Some(((*first).try_into().ok()?, self.node(host, (*port).try_into().ok()?, &None)))
        };
        self.owners = answer.as_sequence().unwrap_or_default().iter().filter_map(owner).collect();
        Ok(())
    }

    /// A server leaves out a host that is the same as its own.
    fn node(&self, host: &str, port: u16, told_by: &Node) -> Node {
        let host = match (host, told_by, self.seed.get_connection_info().addr()) {
            ("", Some((host, _)), _)
            | ("", None, ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. }) => {
                host
            }
            _ => host.trim_matches(['[', ']']),
        };
        Some((host.to_owned(), port))
    }

    /// A refusal is an answer like any other.
    fn ask_seed(&mut self, question: &Cmd, deadline: Instant) -> RedisResult<Value> {
        self.send(&None, &question.get_packed_command(), deadline)?;
        self.receive(&None, deadline)
    }

    fn send(&mut self, node: &Node, packed: &[u8], deadline: Instant) -> RedisResult<()> {
        let connection = self.connection(node, deadline)?;
        connection.set_write_timeout(Some(time_left(deadline)?))?;
        connection.send_packed_command(packed)
    }

    fn receive(&mut self, node: &Node, deadline: Instant) -> RedisResult<Value> {
        let connection = self.connection(node, deadline)?;
        connection.set_read_timeout(Some(time_left(deadline)?))?;
        connection.recv_response()
    }

    /// Every node gets the password and the certificates of the URL.
    fn connection(&mut self, node: &Node, deadline: Instant) -> RedisResult<&mut Connection> {
        let vacant = match self.connections.entry(node.clone()) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let settings = self.seed.get_connection_info().clone();
        let mut address = settings.addr().clone();
        if let (
            Some(node),
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. },
        ) = (node, &mut address)
        {
            (*host, *port) = node.clone();
        }
        // The client would name itself in two commands, and wait out the timeout for each.
        let greeting = settings.redis_settings().clone().set_skip_set_lib_name();
        let client = Client::open(settings.set_addr(address).set_redis_settings(greeting))?;
        Ok(vacant.insert(client.get_connection_with_timeout(time_left(deadline)?)?))
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
}
