//! Pipelines to one server or to a cluster, under one deadline.
//!
//! The client's own cluster pipeline waits out its timeout once for each reply, so a node that
//! stalls in the middle of a batch would hold a thread for up to an hour.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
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
    /// The hosts of the URLs that use TLS.
    known_hosts: Vec<String>,
    /// The host name that each node announces.
    host_names: HashMap<(String, u16), String>,
}

/// A command, by its place in the batch, and whether it follows an `ASK` redirection.
type Errand = (usize, bool);

impl Link {
    /// Waits for a sign of life, since the system accepts connections for a server that has hung.
    pub(super) fn connect(seed: Client, urls: &[String], deadline: Instant) -> RedisResult<Self> {
        let host = |url: &String| match Client::open(&**url).ok()?.get_connection_info().addr() {
            ConnectionAddr::TcpTls { host, .. } => Some(host.clone()),
            _ => None,
        };
        let (connections, owners, host_names) = Default::default();
        let known_hosts = urls.iter().filter_map(host).collect();
        let mut link = Self { seed, connections, owners, known_hosts, host_names };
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
        for redirections in 0..=MOST_REDIRECTIONS {
            let mut needs_map = false;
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
                            needs_map |= !asked || self.owners.is_empty();
                        }
                    }
                }
            }
            // The map comes first, since it has the names that the nodes' certificates need.
            if needs_map {
                self.learn_owners(deadline)?;
            }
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
            let [host, Value::Int(port), rest @ ..] = primary.as_sequence()? else { return None };
            let node = self.node(text(host).unwrap_or(""), (*port).try_into().ok()?, &None);
            let details = rest.get(1).and_then(Value::as_map_iter).into_iter().flatten();
            let mut names = details.filter(|(key, _)| text(key) == Some("hostname"));
            let name = names.find_map(|(_, name)| text(name)).filter(|name| !name.is_empty());
            Some(((*first).try_into().ok()?, node, name.map(str::to_owned)))
        };
        let ranges: Vec<_> =
            answer.as_sequence().unwrap_or_default().iter().filter_map(owner).collect();
        self.owners = ranges.iter().map(|(first, node, _)| (*first, node.clone())).collect();
        self.host_names.extend(ranges.into_iter().filter_map(|(_, node, name)| node.zip(name)));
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
    pub(super) fn ask_seed(&mut self, question: &Cmd, deadline: Instant) -> RedisResult<Value> {
        self.send(&None, &question.get_packed_command(), deadline)?;
        self.receive(&None, deadline)
    }

    fn send(&mut self, node: &Node, packed: &[u8], deadline: Instant) -> RedisResult<()> {
        let connection = self.connection(node, deadline)?;
        connection.set_write_timeout(Some(time_left(deadline)?))?;
        // With TLS the first write reads too, for the handshake.
        connection.set_read_timeout(Some(time_left(deadline)?))?;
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
        match (node, &mut address) {
            (Some(node), ConnectionAddr::Tcp(host, port)) => (*host, *port) = node.clone(),
            (Some(node), ConnectionAddr::TcpTls { host, port, .. }) => {
                let name =
                    self.host_names.get(node).or_else(|| host_at(&node.0, &self.known_hosts));
                (*host, *port) = (name.unwrap_or(&node.0).clone(), node.1);
            }
            _ => {}
        }
        // The client would name itself in two commands, and wait out the timeout for each.
        let greeting = settings.redis_settings().clone().set_skip_set_lib_name();
        let client = Client::open(settings.set_addr(address).set_redis_settings(greeting))?;
        Ok(vacant.insert(client.get_connection_with_timeout(time_left(deadline)?)?))
    }
}

/// The one of `hosts` that has this address.
fn host_at<'a>(address: &str, hosts: &'a [String]) -> Option<&'a String> {
    let address: IpAddr = address.parse().ok()?;
    let addresses = |host: &str| (host, 0).to_socket_addrs().into_iter().flatten();
    hosts.iter().find(|host| addresses(host).any(|its| its.ip() == address))
}

pub(super) fn text(value: &Value) -> Option<&str> {
    match value {
        Value::BulkString(bytes) => str::from_utf8(bytes).ok(),
        Value::VerbatimString { text, .. } => Some(text),
        _ => None,
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
}
