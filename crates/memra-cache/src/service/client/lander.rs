//! A thread that finishes a rank's copies as soon as they land, so that the other ranks and the
//! scheduler never wait for this rank's engine to poll.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};

use flume::{Receiver, Sender};

use crate::{Error, Result, Ticket};

/// Dropping it blocks until every copy has landed.
#[derive(Debug)]
pub(super) struct Lander(Option<(Sender<Ticket<()>>, JoinHandle<()>)>);

impl Lander {
    pub(super) fn start() -> Result<Self> {
        let (sender, tickets) = flume::unbounded();
        let thread = thread::Builder::new().name("memra-rank".into()).spawn(move || land(&tickets));
        Ok(Self(Some((sender, thread.map_err(Error::io("start a thread"))?))))
    }

    pub(super) fn watch(&self, ticket: Ticket<()>) {
        if let Some((sender, thread)) = &self.0 {
            let _ = sender.send(ticket);
            thread.thread().unpark();
        }
    }
}

impl Drop for Lander {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

fn land(tickets: &Receiver<Ticket<()>>) {
    let (waker, mut running) = (Waker::from(Arc::new(Unpark(thread::current()))), Vec::new());
    loop {
        let is_last_round = tickets.is_disconnected();
        running.extend(tickets.try_iter());
        running.retain_mut(|ticket| {
            Pin::new(ticket).poll(&mut Context::from_waker(&waker)).is_pending()
        });
        if is_last_round && running.is_empty() {
            return;
        }
        thread::park();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
