//! The settings of an import.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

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
    /// How long a server may be silent, if not the default of a minute.
    pub stall_timeout: Option<Duration>,
}
