//! Calls that concern the whole of a shared cache.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::link::Link;
use crate::service::protocol::{AdminRequest, Hello, LayoutDescription, Request};
use crate::{CacheEvents, Layout, Result, Stats};

/// A client that reads a shared cache's figures and events, and empties or flushes it.
///
/// Each call blocks until the owner has done it.
#[derive(Clone, Debug)]
pub struct Admin {
    pub(super) link: Arc<Link<()>>,
}

impl Admin {
    /// Connects to the owner at `socket`, and waits at most `wait` for one to start there.
    pub fn connect(socket: impl AsRef<Path>, wait: Duration) -> Result<Self> {
        Self::with_layout(socket.as_ref(), None, wait)
    }

    pub(super) fn with_layout(
        socket: &Path,
        layout: Option<&Layout>,
        wait: Duration,
    ) -> Result<Self> {
        let layout = layout.map(LayoutDescription::of).transpose()?;
        let hello = Hello { layout, maps_memory: false, previous: None };
        Ok(Self { link: Arc::new(Link::connect(socket, hello, wait, Box::new(|_, _| Ok(())))?) })
    }

    fn call<T: DeserializeOwned>(&self, request: AdminRequest) -> Result<T> {
        self.link.connection()?.start(&Request::Admin(request))?.wait()
    }

    /// The counters and contents now. All are zero until a client has given the owner a layout.
    pub fn stats(&self) -> Result<Stats> {
        self.call(AdminRequest::Stats)
    }

    /// The layout that the owner holds, with every plane on the CPU, or `None` if it has none yet.
    pub fn layout(&self) -> Result<Option<Layout>> {
        let layout: Option<LayoutDescription> = self.call(AdminRequest::Layout)?;
        layout.map(LayoutDescription::build).transpose()
    }

    /// The events since this client last took them.
    ///
    /// They are a [snapshot](CacheEvents::is_snapshot) the first time, after a reconnection, and
    /// after a gap. So a caller that applies them in order always knows what is cached.
    pub fn take_events(&self) -> Result<CacheEvents> {
        self.call(AdminRequest::Events)
    }

    /// See [`Cache::purge`](crate::Cache::purge). It fails while the owner has no layout, since the
    /// lower tiers are not open yet.
    pub fn purge(&self, tenant: &str) -> Result<()> {
        self.call(AdminRequest::Purge(tenant.into()))
    }

    /// See [`Cache::clear`](crate::Cache::clear).
    pub fn clear(&self) -> Result<()> {
        self.call(AdminRequest::Clear)
    }

    /// See [`Cache::clear_all`](crate::Cache::clear_all). It too fails while the owner has no layout.
    pub fn clear_all(&self) -> Result<()> {
        self.call(AdminRequest::ClearAll)
    }

    /// See [`Cache::flush`](crate::Cache::flush). It does not wait for jobs that ranks have yet to finish.
    pub fn flush(&self) -> Result<()> {
        self.call(AdminRequest::Flush)
    }
}
