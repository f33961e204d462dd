//! The other processes of the shared cache's benchmarks. Each is this program again, and answers
//! each line of its input with one of output.

use std::io::{BufRead, BufReader, Write, stdin};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use memra_cache::service::{Job, Owner, Rank};
use memra_core::Device;

use super::engine::{Engine, GIB, llama, room_for};
use super::service::{Client, WAIT, layout_of_two_ranks};
use super::transfers::RUNS;
use crate::harness::{median, seconds};
use crate::state::Sample;

/// The first argument of such a process.
const ROLE: &str = "--role";

/// It ends when this is dropped.
pub(super) struct Role {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Role {
    pub(super) fn start(name: &str, socket: &Path, state: Option<&Path>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([ROLE, name])
            .arg(socket)
            .args(state)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn()?;
        Ok(Self { answers: BufReader::new(child.stdout.take().context("no output")?), child })
    }

    /// Has a rank `store` or `restore`.
    pub(super) fn give(&mut self, verb: &str, job: Job) -> Result<()> {
        let line = format!("{verb} {}\n", u128::from_le_bytes(job.to_bytes()));
        Ok(self.child.stdin.as_mut().context("no input")?.write_all(line.as_bytes())?)
    }

    pub(super) fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "a process failed");
        Ok(line.trim().into())
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.child.wait();
    }
}

/// `None` unless this process was started as a [`Role`].
pub(crate) fn play_role() -> Option<Result<()>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [flag, name, socket, state @ ..] = &arguments[..] else { return None };
    let (socket, state) = (Path::new(socket), state.first().map(Path::new));
    (flag == ROLE).then(|| match name.as_str() {
        "owner" => owner(socket),
        "restarted" => restarted(socket),
        number => rank(socket, number.parse()?, state),
    })
}

/// What `memra-cache serve` runs.
fn owner(socket: &Path) -> Result<()> {
    let _owner = Owner::builder(socket, room_for(GIB)).start()?;
    stdin().read_line(&mut String::new())?;
    Ok(())
}

/// Prints the seconds of its first hit, and then the median of later ones.
fn restarted(socket: &Path) -> Result<()> {
    let mut client = Client::connect(socket, Engine::dense(&llama(&Device::cuda(0)?, 8)?, GIB)?)?;
    let times = (0..=RUNS).map(|_| seconds(|| client.restore())).collect::<Result<Vec<_>>>()?;
    println!("{}\n{}", times[0], median(times[1..].to_vec()));
    Ok(())
}

fn rank(socket: &Path, number: usize, state: Option<&Path>) -> Result<()> {
    let gpu = Device::cuda(0)?;
    let mut engine =
        Engine::dense(&llama(&gpu, 4)?, GIB / 2)?.holding(Some(&Sample::of(state)?))?;
    let rank = Rank::connect(socket, &layout_of_two_ranks(&gpu)?, number, WAIT)?;
    println!("connected");
    for line in stdin().lines() {
        let line = line?;
        let Some((verb, job)) = line.split_once(' ') else { bail!("`{line}` is not a job") };
        let job = Job::from_bytes(job.parse::<u128>()?.to_le_bytes());
        let tokens = engine.as_rank(rank.layout(), number, |place, stream| match verb {
            "store" => Ok(rank.store(job, place, stream)?.wait()?.tokens()),
            _ => Ok(rank.restore(job, place, stream)?.wait()?.tokens()),
        })?;
        println!("{tokens}");
    }
    Ok(())
}
