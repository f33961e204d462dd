//! A thread that makes calls for a caller who cannot spare their time. It never takes the GIL.

use std::sync::mpsc::{self, Sender};
use std::thread;

use pyo3::prelude::*;

use crate::error::Result;
use crate::ticket::Ticket;

/// Calls run in order. The thread ends once every clone has been dropped.
#[derive(Clone)]
pub struct Background(Sender<Box<dyn FnOnce() + Send>>);

impl Background {
    pub fn start() -> Result<Self> {
        let (sender, calls) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let run = move || calls.into_iter().for_each(|call| call());
        thread::Builder::new().name("memra-later".into()).spawn(run).map_err(PyErr::from)?;
        Ok(Self(sender))
    }

    /// Queues `call`, and gives a ticket for what it returns.
    pub fn run<R>(&self, call: impl FnOnce() -> Result<R> + Send + 'static) -> Ticket
    where
        R: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let (sender, result) = mpsc::channel();
        // A ticket that was dropped, or whose call was, needs no more than that.
        let _ = self.0.send(Box::new(move || _ = sender.send(call())));
        Ticket::later(result)
    }

    /// Blocks until the calls that are queued have run.
    pub fn drain(&self) {
        let (sender, dropped) = mpsc::channel::<()>();
        let _ = self.0.send(Box::new(move || drop(sender)));
        let _ = dropped.recv();
    }
}
