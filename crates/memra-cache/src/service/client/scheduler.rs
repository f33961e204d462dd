//! The client that looks prompts up.

use std::path::Path;
use std::time::Duration;

use super::{Admin, Lease, Pending};
use crate::model::CacheId;
use crate::service::protocol::{Job, Query, Request};
use crate::{Error, Layout, Model, Probe, Result, Scope};

/// An engine's scheduler, as a client of a shared cache. It needs no GPU.
///
/// Clones share one connection, and any thread may use one. A call blocks for a round trip to the owner.
/// If the owner hangs, one call waits for at most five seconds. From then on lookups miss at once,
/// until the scheduler has reconnected by itself.
///
/// What the owner refuses arrives as [`Error::Owner`], so match on [`Error::kind`].
#[derive(Clone, Debug)]
pub struct Scheduler {
    admin: Admin,
    layout: Layout,
    id: CacheId,
}

impl Scheduler {
    /// Connects to the owner at `socket`, and waits at most `wait` for one to start there and open its
    /// tiers. An owner that is there gets at least five seconds to answer.
    ///
    /// The owner takes its first client's layout, and refuses any other. Devices are not compared.
    pub fn connect(socket: impl AsRef<Path>, layout: &Layout, wait: Duration) -> Result<Self> {
        let admin = Admin::with_layout(socket.as_ref(), Some(layout), wait)?;
        Ok(Self { admin, layout: layout.clone(), id: CacheId::default() })
    }

    /// The layout that it connected with.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether the owner is answering.
    pub fn is_connected(&self) -> bool {
        self.admin.link.attached().is_ok()
    }

    /// The calls that concern the whole cache, over this scheduler's connection.
    pub fn admin(&self) -> &Admin {
        &self.admin
    }

    /// The scope for a model, which must have a [fingerprint](Model::with_fingerprint).
    ///
    /// All clients that give equal models share their state. Unlike
    /// [`Cache::load_model`](crate::Cache::load_model) it drops nothing, since another replica may
    /// still run other weights under the same name.
    pub fn scope(&self, model: Model) -> Result<Scope> {
        if model.fingerprint.is_empty() {
            return Err(Error::NoFingerprint(model.name));
        }
        let scope = Scope::first(model, self.layout.digest(false), self.id.clone());
        scope.check(&self.id).map(|()| scope)
    }

    fn query(&self, scope: &Scope, tokens: &[u32]) -> Result<Query> {
        scope.check(&self.id)?;
        Query::new(&self.layout, scope, tokens)
    }

    /// Like [`Cache::lookup`](crate::Cache::lookup), but it blocks for a round trip. A prompt may have
    /// up to 2<sup>23</sup> tokens.
    pub fn lookup(&self, scope: &Scope, prompt: &[u32]) -> Result<Lease> {
        self.lease(scope, prompt, None)
    }

    /// See [`Cache::lookup_remote`](crate::Cache::lookup_remote).
    pub fn lookup_remote(&self, scope: &Scope, prompt: &[u32], timeout: Duration) -> Result<Lease> {
        self.lease(scope, prompt, Some(timeout))
    }

    fn lease(&self, scope: &Scope, prompt: &[u32], remote: Option<Duration>) -> Result<Lease> {
        let request = Request::Lookup { query: self.query(scope, prompt)?, remote };
        let mut lease = Lease::miss(&self.layout, scope, prompt);
        let found =
            self.admin.link.connection().and_then(|connection| lease.look_up(connection, &request));
        or_miss(found).map(|()| lease)
    }

    /// See [`Cache::probe`](crate::Cache::probe).
    pub fn probe(&self, scope: &Scope, prompt: &[u32]) -> Result<Probe> {
        let request = Request::Probe(self.query(scope, prompt)?);
        or_miss(self.admin.link.connection().and_then(|connection| connection.call(&request)))
    }

    /// See [`Cache::share`](crate::Cache::share).
    pub fn share(&self, scope: &Scope, tokens: &[u32]) -> Result<Pending<usize>> {
        let request = Request::Share(self.query(scope, tokens)?);
        self.admin.link.connection()?.start(&request)
    }

    /// See [`Cache::hint_finished`](crate::Cache::hint_finished). It waits for no reply.
    pub fn hint_finished(&self, scope: &Scope, tokens: &[u32]) -> Result<()> {
        self.query(scope, tokens).map(|query| self.tell(&Request::Hint { query, keep: None }))
    }

    /// See [`Cache::hint_keep`](crate::Cache::hint_keep). It waits for no reply.
    pub fn hint_keep(&self, scope: &Scope, tokens: &[u32], duration: Duration) -> Result<()> {
        self.query(scope, tokens)
            .map(|query| self.tell(&Request::Hint { query, keep: Some(duration) }))
    }

    /// Gives up a job that will not reach the ranks, so that what it holds need not wait for the
    /// [job timeout](crate::service::OwnerBuilder::job_timeout). It does not stop a rank that has
    /// begun.
    pub fn cancel(&self, job: Job) {
        self.tell(&Request::Cancel(job));
    }

    fn tell(&self, request: &Request) {
        self.admin.link.connection().iter().for_each(|connection| connection.tell(request));
    }
}

fn or_miss<T: Default>(result: Result<T>) -> Result<T> {
    match result {
        Err(Error::Disconnected) => Ok(T::default()),
        result => result,
    }
}
