//! How a server reaches the rest of its cluster.

use std::env;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spacelet_cluster::{Bucket, DatabaseAddress, FindData};
use spacelet_vmm::proxy::{Network, Stream};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{Code, Config, Result};

/// Has this process killed after the given time, even if it is frozen by then. Each call replaces the
/// last, and `None` cancels it.
pub type Watchdog = Arc<dyn Fn(Option<Duration>) + Send + Sync>;

/// What the embedding program decides for a server in a cluster.
pub struct ClusterOptions {
    /// The `AWS_` variables that describe the object storage. The default is this process's.
    pub variables: Vec<(String, String)>,
    /// Without one, the guests of a frozen server may outlast its lease.
    pub watchdog: Option<Watchdog>,
    /// For a process that has no network of its own.
    pub tunnel: Option<Tunnel>,
}

/// Connections that another process makes and accepts for the server.
pub struct Tunnel {
    /// Has the sockets that [`ClusterStores::sockets`] names.
    pub folder: PathBuf,
    /// Dials other servers.
    pub network: Arc<dyn Network>,
    /// For a data folder that is shared with that process, and whose files' holes only it can see.
    pub find_data: FindData,
    /// Where other servers reach this one.
    pub address: String,
    /// Their connections, before any TLS.
    pub peers: Mutex<Option<UnboundedReceiver<Box<dyn Stream>>>>,
}

/// The config's `database` and `blobs`, checked.
#[derive(Clone)]
pub struct ClusterStores {
    pub(crate) database: DatabaseAddress,
    pub(crate) bucket: Bucket,
}

const BUCKET_SOCKET: &str = "blobs";

impl Default for ClusterOptions {
    fn default() -> Self {
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            variables: Vec::from_iter(variables.filter(|(name, _)| name.starts_with("AWS_"))),
            watchdog: None,
            tunnel: None,
        }
    }
}

impl ClusterStores {
    /// `None` for a single server.
    pub(crate) fn new(config: &Config, options: &ClusterOptions) -> Result<Option<Self>> {
        let (database, blobs) = match (&config.database, &config.blobs) {
            (None, None) => return Ok(None),
            (Some(database), Some(blobs)) => (database, blobs),
            _ => return Err(Code::Invalid.because("a cluster needs both `database` and `blobs`")),
        };
        config.cluster.check()?;
        let mut database = DatabaseAddress::parse(database)?;
        let folder = options.tunnel.as_ref().map(|tunnel| &tunnel.folder);
        if let Some(folder) = folder {
            database = database.through_socket_in(folder);
        }
        let socket = folder.map(|folder| folder.join(BUCKET_SOCKET));
        Ok(Some(Self {
            database,
            bucket: Bucket::new(blobs, &options.variables, socket)?,
        }))
    }

    /// The name of each socket in a [`Tunnel`]'s folder, with the `HOST:PORT` that it must lead to.
    pub fn sockets(&self) -> [(String, String); 2] {
        let (_, database_port) = self.database.endpoint();
        let address = |(host, port)| format!("{host}:{port}");
        [
            (
                format!(".s.PGSQL.{database_port}"),
                address(self.database.endpoint()),
            ),
            (BUCKET_SOCKET.into(), address(self.bucket.endpoint())),
        ]
    }
}
