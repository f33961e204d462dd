//! What `serve` is told, by flags or by a TOML file.

use std::fs::File;
use std::io::{Read, read_to_string};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use crate::{Policy, size};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Settings {
    /// The Unix socket to listen at. Only this user may connect [default: $MEMRA_SOCKET].
    #[arg(long)]
    pub(super) socket: Option<PathBuf>,
    /// The size of the host tier, such as 64GiB.
    #[arg(long, value_name = "SIZE", visible_alias = "host-cache")]
    #[serde(alias = "host-cache")]
    pub(super) host: Option<Size>,
    /// The disk tier's folder.
    #[arg(long, value_name = "FOLDER")]
    pub(super) disk: Option<PathBuf>,
    /// The size of the disk tier.
    #[arg(long, value_name = "SIZE", visible_alias = "disk-cache")]
    #[serde(alias = "disk-cache")]
    pub(super) disk_size: Option<Size>,
    /// The most to write to the disk in a day, to spare the drive. It is spread evenly over the day.
    #[arg(long, value_name = "SIZE")]
    pub(super) disk_writes_per_day: Option<Size>,
    /// The remote tier, such as redis://cache:6379. Give a password in the file, not here.
    #[arg(long, value_name = "URL")]
    pub(super) remote: Option<String>,
    /// How each tier chooses what to evict [default: adaptive].
    #[arg(long, value_name = "POLICY", visible_alias = "policy")]
    #[serde(alias = "policy")]
    pub(super) eviction: Option<Policy>,
    /// The share of each tier, from 0 to 1, that one tenant may have.
    #[arg(long, value_name = "SHARE")]
    pub(super) tenant_share: Option<f64>,
    /// Whether to pack bf16 state, which loses nothing [default: true, unless the host tier is tiny].
    #[arg(long, value_name = "BOOL")]
    pub(super) packing: Option<bool>,
    /// How long a load from the disk, or a round trip of a remote write, may take [default: 10].
    #[arg(long, value_name = "SECONDS")]
    pub(super) io_timeout: Option<f64>,
    /// How long a job may wait for its ranks, and a stopped client keep its leases [default: 30].
    #[arg(long, value_name = "SECONDS")]
    pub(super) job_timeout: Option<f64>,
    /// Offer /metrics at this port of the loopback interface, or at ADDRESS:PORT.
    #[arg(long, value_name = "PORT")]
    pub(super) metrics: Option<Address>,
    /// A label for every metric. It can be given several times.
    #[arg(long, value_name = "NAME=VALUE")]
    pub(super) label: Vec<String>,
    /// Publish KV events at this ZeroMQ endpoint, such as tcp://127.0.0.1:5557. They carry prompts' tokens.
    #[arg(long, value_name = "ENDPOINT")]
    pub(super) events: Option<String>,
    /// The events' topic, such as kv@POD@MODEL for llm-d.
    #[arg(long, value_name = "TOPIC")]
    pub(super) events_topic: Option<String>,
    /// Send missed events again to routers that ask at this endpoint.
    #[arg(long, value_name = "ENDPOINT")]
    pub(super) events_replay: Option<String>,
}

impl Settings {
    /// Paths in the file are relative to its folder.
    pub(super) fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let text = read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
            ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is over the limit of 1 MiB");
            // The parser's own message quotes the line, which may have a password.
            let file: Self = toml::from_str(&text).map_err(|error| {
                let line = text
                    .bytes()
                    .take(error.span().unwrap_or_default().start)
                    .filter(|&byte| byte == b'\n')
                    .count()
                    + 1;
                anyhow!("line {line}: {}", error.message())
            })?;
            let mut paths = file.socket.iter().chain(&file.disk);
            ensure!(
                !paths.any(|path| path.starts_with("~")),
                "`~` is not expanded here: give the whole path"
            );
            Ok(file)
        };
        let file = read().with_context(|| format!("cannot read {}", path.display()))?;
        let beside = |other: PathBuf| path.parent().unwrap_or(path).join(other);
        Ok(Self { socket: file.socket.map(beside), disk: file.disk.map(beside), ..file })
    }

    /// Takes from `other` whatever is not set here.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            socket: self.socket.or(other.socket),
            host: self.host.or(other.host),
            disk: self.disk.or(other.disk),
            disk_size: self.disk_size.or(other.disk_size),
            disk_writes_per_day: self.disk_writes_per_day.or(other.disk_writes_per_day),
            remote: self.remote.or(other.remote),
            eviction: self.eviction.or(other.eviction),
            tenant_share: self.tenant_share.or(other.tenant_share),
            packing: self.packing.or(other.packing),
            io_timeout: self.io_timeout.or(other.io_timeout),
            job_timeout: self.job_timeout.or(other.job_timeout),
            metrics: self.metrics.or(other.metrics),
            label: if self.label.is_empty() { other.label } else { self.label },
            events: self.events.or(other.events),
            events_topic: self.events_topic.or(other.events_topic),
            events_replay: self.events_replay.or(other.events_replay),
        }
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "NumberOrText")]
pub(super) struct Size(pub(super) u64);

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "NumberOrText")]
pub(super) struct Address(pub(super) SocketAddr);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number, or text in quotes")]
enum NumberOrText {
    Number(u64),
    Text(String),
}

impl NumberOrText {
    fn parse<T: FromStr>(self) -> Result<T, T::Err> {
        match self {
            Self::Number(number) => number.to_string().parse(),
            Self::Text(text) => text.parse(),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        size::parse(text).map(Self)
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let on_loopback = text.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
        let address = on_loopback.or_else(|_| text.parse());
        address
            .map(Self)
            .map_err(|_| format!("`{text}` is not a port, or an address such as 0.0.0.0:9400"))
    }
}

impl TryFrom<NumberOrText> for Size {
    type Error = String;

    fn try_from(value: NumberOrText) -> Result<Self, String> {
        value.parse()
    }
}

impl TryFrom<NumberOrText> for Address {
    type Error = String;

    fn try_from(value: NumberOrText) -> Result<Self, String> {
        value.parse()
    }
}
