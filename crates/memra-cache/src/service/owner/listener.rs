//! The private socket, which one owner has at a time.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use memra_core::ErrorKind;

use crate::service::protocol::check_user;
use crate::{Error, Result};

const OWNER_ONLY: u32 = 0o600;

#[derive(Debug)]
pub(super) struct Listener {
    pub(super) socket: UnixListener,
    path: PathBuf,
    /// `PATH.lock`. Whoever holds it knows that a socket at the path is a dead owner's.
    _lock: File,
}

impl Listener {
    pub(super) fn bind(path: PathBuf) -> Result<Self> {
        let failed = || Error::io(format!("listen at {}", path.display()));
        let existing = fs::symlink_metadata(&path).ok();
        if existing.is_some_and(|file| !file.file_type().is_socket()) {
            return Err(Error::Configuration(format!(
                "{} exists and is not a socket",
                path.display()
            )));
        }
        let mut lock_path = path.clone().into_os_string();
        lock_path.push(".lock");
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(OWNER_ONLY)
            .open(lock_path)
            .map_err(failed())?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::Owner {
                kind: ErrorKind::TryLater,
                reason: format!("another owner is running at {}", path.display()),
            },
            TryLockError::Error(cause) => failed()(cause),
        })?;
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path).map_err(failed())?;
        fs::set_permissions(&path, Permissions::from_mode(OWNER_ONLY)).map_err(failed())?;
        socket.set_nonblocking(true).map_err(failed())?;
        Ok(Self { socket, path, _lock: lock })
    }

    /// The next client, or `None` if that was another user's.
    pub(super) fn accept(&self) -> io::Result<Option<UnixStream>> {
        let (socket, _) = self.socket.accept()?;
        socket.set_nonblocking(true)?;
        let checked =
            check_user(&socket).inspect_err(|error| tracing::warn!(%error, "a client was refused"));
        Ok(checked.ok().map(|()| socket))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
