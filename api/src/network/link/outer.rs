//! The end of the link that is on the real machine.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Serialize;
use spacelet_emulator::{Channel, Multiplexer, Side, encode_frame};
use spacelet_server::confined::{ConfinedFolder, ConfinedPath};
use spacelet_store::sparse::ranges_with_data;
use spacelet_vmm::proxy::{GuardedNetwork, Network, Policy, Stream};
use spacelet_vmm::{Mount, TemplateBuilder};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::select;
use tokio::task::spawn_blocking;

use super::request::{Request, WINDOW_BYTES};
use crate::console::say;
use crate::jail;
use crate::network::audit::AuditQueue;
use crate::network::relay::{DeliveryGuard, Endpoint, Relays, splice};

/// With its line break. It has room for a 64 KiB request path that is all percent-encoded.
const MAX_AUDIT_LINE_BYTES: u64 = 1 << 20;

/// What the outer process offers to the inner one.
pub struct Services {
    pub network: Arc<dyn Network>,
    /// A message made by `encode_frame`. It is handed over only once, so that the untrusted inner
    /// process can't fill memory with copies of it.
    pub settings: Mutex<Option<Vec<u8>>>,
    pub audit: Option<AuditQueue>,
    /// These are served here, where changes can be watched and QEMU needs no access to them.
    pub mounts: Vec<Mount>,
    /// By name. The emulated host lacks the tools to build them.
    pub templates: BTreeMap<String, Arc<TemplateBuilder>>,
    pub cluster: Option<ClusterServices>,
}

/// What a server of a cluster may connect to, beside what its policies allow.
pub struct ClusterServices {
    /// Each is `HOST:PORT`.
    pub stores: Vec<String>,
    /// The server's own, which the other servers must share. Any other would open the whole network.
    pub peer_ip: IpAddr,
    /// Without symbolic links.
    pub data_folder: PathBuf,
}

#[derive(Clone)]
pub struct OuterLink {
    multiplexer: Multiplexer,
    pub relays: Relays,
}

struct SystemNetwork;

impl Network for SystemNetwork {}

/// This machine's network, as far as one of `policies` allows. A guest may have taken over the
/// emulated host, so the verdicts of the proxy there can't be relied on.
pub fn guarded_network(policies: Vec<Arc<Policy>>) -> Arc<dyn Network> {
    Arc::new(GuardedNetwork::new(Arc::new(SystemNetwork), policies))
}

impl OuterLink {
    /// Starts answering requests. Also returns the socket to launch the inner process with.
    pub fn start(services: Services) -> io::Result<(Self, UnixStream)> {
        let (socket, inner_end) = UnixStream::pair()?;
        let relays = Relays::start()?;
        let services = Arc::new(services);
        let tasks = relays.clone();
        let accept = move |request, channel| {
            tasks.spawn(
                services
                    .clone()
                    .answer(request, channel, tasks.begin_delivery()),
            );
        };
        let multiplexer = Multiplexer::start(
            socket.try_clone()?,
            socket,
            Side::Outer,
            WINDOW_BYTES,
            accept,
        );
        Ok((
            Self {
                multiplexer,
                relays,
            },
            inner_end,
        ))
    }

    /// Relays `client` to the inner process, which is told `target`.
    pub fn forward<Target: Serialize, Client: Endpoint>(
        &self,
        target: Target,
        client: Client,
    ) -> impl Future<Output = ()> + use<Target, Client> {
        let channel = self.multiplexer.open(&target);
        let delivery = self.relays.begin_delivery();
        async {
            if let Ok(channel) = channel {
                splice(channel, client, delivery).await;
            }
        }
    }

    /// Waits until all that the inner process sent is passed on. Call it once the machine has stopped.
    pub fn finish(&self) {
        self.multiplexer.wait_for_disconnect();
        self.relays.wait_for_deliveries();
    }
}

async fn dial(address: impl ToSocketAddrs) -> io::Result<Box<dyn Stream>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

impl Services {
    async fn answer(
        self: Arc<Self>,
        request: Request,
        mut channel: Channel,
        delivery: DeliveryGuard,
    ) {
        let outcome = match request {
            // The lines that came before the channel was closed must still be read.
            Request::Audit => return self.collect_audit_lines(channel).await,
            request => select! {
                outcome = self.carry_out(request) => outcome,
                () = channel.closed() => return,
            },
        };
        match outcome {
            Ok((response, server)) => {
                let sent = channel.write_all(&response).await;
                if let (Ok(()), Some(server)) = (sent, server) {
                    splice(channel, server, delivery).await;
                }
            }
            Err(error) => channel.reset(&error),
        }
    }

    /// Returns the encoded response, and the connection if one was asked for.
    async fn carry_out(&self, request: Request) -> io::Result<(Vec<u8>, Option<Box<dyn Stream>>)> {
        Ok(match request {
            Request::Resolve(name) => (encode_frame(&self.network.resolve(&name).await?)?, None),
            Request::OwnAddresses => (encode_frame(&self.network.own_addresses().await?)?, None),
            Request::Dial(address) => (encode_frame(&())?, Some(self.network.dial(address).await?)),
            Request::DialStore(index) => {
                let store = self
                    .cluster
                    .as_ref()
                    .and_then(|cluster| cluster.stores.get(index));
                (
                    encode_frame(&())?,
                    Some(dial(store.ok_or(io::ErrorKind::NotFound)?).await?),
                )
            }
            Request::DialPeer(address) => {
                if self.cluster.as_ref().map(|cluster| cluster.peer_ip) != Some(address.ip()) {
                    return Err(io::Error::other(
                        "the emulated host reaches only servers on its own machine",
                    ));
                }
                (encode_frame(&())?, Some(dial(address).await?))
            }
            Request::FindData(path) => (encode_frame(&self.find_data(path).await?)?, None),
            Request::Mount(index) => (Vec::new(), Some(self.serve_mount(index).await?)),
            Request::PrepareTemplate(name) => (encode_frame(&self.prepare(&name).await?)?, None),
            Request::Settings => (self.take_settings()?, None),
            Request::Audit => return Err(io::ErrorKind::Unsupported.into()),
        })
    }

    async fn find_data(&self, path: PathBuf) -> io::Result<Vec<Range<u64>>> {
        let cluster = self.cluster.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let folder = cluster.data_folder.clone();
        let find = move || {
            let path = ConfinedPath::new(path.strip_prefix(&folder).map_err(io::Error::other)?)?;
            ranges_with_data(&ConfinedFolder::open(&folder)?.open_file(&path)?)
        };
        spawn_blocking(find).await?
    }

    async fn serve_mount(&self, index: usize) -> io::Result<Box<dyn Stream>> {
        let mount = self
            .mounts
            .get(index)
            .ok_or(io::ErrorKind::NotFound)?
            .clone();
        let jail = jail::from_env().map_err(|failure| io::Error::other(failure.message))?;
        let (ours, theirs) = tokio::net::UnixStream::pair()?;
        let theirs = theirs.into_std()?;
        let served = spawn_blocking(move || mount.serve(theirs, &jail)).await?;
        // The guest learns only that its mount doesn't work.
        served
            .inspect_err(|error| say(error))
            .map_err(io::Error::other)?;
        Ok(Box::new(ours))
    }

    /// A template that isn't listed is one that a user has built.
    async fn prepare(&self, name: &str) -> io::Result<()> {
        let Some(builder) = self.templates.get(name).cloned() else {
            return Ok(());
        };
        spawn_blocking(move || builder.prepare())
            .await?
            .map_err(io::Error::other)
    }

    fn take_settings(&self) -> io::Result<Vec<u8>> {
        self.settings
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
            .ok_or_else(|| io::Error::other("the settings were sent already"))
    }

    async fn collect_audit_lines(&self, channel: Channel) {
        let Some(audit) = &self.audit else { return };
        let mut channel = BufReader::new(channel).take(MAX_AUDIT_LINE_BYTES);
        let mut line = String::new();
        // A machine that is stopped can leave half a line, which is dropped. So is a line that is too
        // long, and that also closes the channel.
        while channel.read_line(&mut line).await.is_ok() && line.pop() == Some('\n') {
            audit.push(std::mem::take(&mut line));
            channel.set_limit(MAX_AUDIT_LINE_BYTES);
        }
    }
}
