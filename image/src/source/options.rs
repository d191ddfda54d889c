//! The settings of an import.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::mirror::Mirror;
use crate::cache::Key;
use crate::tree::Limits;

/// Connects to a host and a port.
pub type Dial = Arc<dyn Fn(&str, u16) -> io::Result<UnixStream> + Send + Sync>;

/// How to [`import`](super::import).
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// How much the image may hold.
    pub limits: Limits,
    /// Docker's credentials file, if not `$DOCKER_CONFIG/config.json` or `~/.docker/config.json`.
    pub docker_config: Option<PathBuf>,
    /// A user and a password, which override that file.
    pub credentials: Option<(String, String)>,
    /// Replaces DNS and TCP.
    pub dial: Option<Dial>,
    /// Replaces `dial` for the requests that are made to a mirror.
    pub mirror_dial: Option<Dial>,
    /// Whether `dial` takes care of any HTTP proxy, so that `HTTPS_PROXY` is not read.
    pub dial_has_proxy: bool,
    /// Whether to leave Docker's credentials file and its helpers alone.
    pub ignores_docker_config: bool,
    /// Tried in order, before the registries that they mirror.
    pub mirrors: Vec<Mirror>,
    /// Imports with different scopes share nothing in the cache.
    pub cache_scope: String,
    /// How long a server may be silent, if not the default of a minute.
    pub stall_timeout: Option<Duration>,
    /// The wait before a first retry, if not the default of a second. Each later wait is twice as long.
    pub retry_delay: Option<Duration>,
    /// Once this is set, downloads fail.
    pub is_cancelled: Arc<AtomicBool>,
}

impl Options {
    /// Starts a cache key in this scope.
    pub fn key(&self, kind: &str) -> Key {
        Key::new(kind).with(&self.cache_scope)
    }
}
