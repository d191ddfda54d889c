//! Opens the server where VMs can run: here, or on the emulated host.
//!
//! There the outer process keeps the lock, the port, TLS and the way out, and lends them to the inner.

use std::io::{self, Write};
use std::sync::Arc;
use std::{fs, thread};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use spacelet_server::config::Size;
use spacelet_server::{Clients, Code, Config, Listener, Options, Problem, Server, Settings};
use spacelet_vmm::internal::Home;
use spacelet_vmm::proxy::{PolicyInputs, Stream};
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::emulated::{self, Extras};
use crate::failure::{Failure, Result, say};
use crate::host::{self, Emulation, Host};
use crate::network::outside::{self, Outside};
use crate::network::relay::{Relays, splice};
use crate::network::tunnel::{Request, Side, Tunnel};
use crate::{jail, network, progress};

const SETTINGS_SOCKET: &str = "settings";
const TUNNEL_SOCKET: &str = "tunnel";
const ROOTS: &str = "/dev/shm/roots.pem";
/// The most that the emulated host gets for its guests, and the default limit there.
const EMULATED_MEMORY: u64 = 4 << 30;
/// Each single run takes one for as long as it lasts.
const MOST_BLOCKING_THREADS: usize = 1 << 14;

/// What the inner process is told.
#[derive(Serialize, Deserialize)]
struct Parcel<Inputs> {
    config_json: String,
    inputs: Inputs,
    roots_pem: String,
}

/// A server in this process.
pub struct Hosted {
    pub server: Arc<Server>,
    pub runtime: Runtime,
    /// The clients that the outer process has accepted, if there is one.
    pub clients: Option<UnboundedReceiver<Box<dyn Stream>>>,
    _tunnel: Option<Tunnel>,
}

pub fn options() -> Result<Options> {
    network::raise_open_files();
    Ok(Options {
        jail: jail::from_env()?,
        clock: host::report_clock(),
        run_timeout: host::default_timeout(),
        ..Options::default()
    })
}

/// Runs this same command on the emulated host, and passes it the clients of `front`.
pub fn lend(settings: Settings, emulation: Emulation, front: Option<Listener>) -> Result<u8> {
    let mut config = settings.config().clone();
    let data = settings.data_folder();
    // The tools that build them are only here.
    for offer in settings.templates()? {
        match offer.builder.on_progress(progress::reporter()).prepare() {
            // On any host, such a template fails only those who ask for it.
            Err(error) if !offer.opens_at_start => say(format_args!(
                "going on without the template {:?}: {error}",
                offer.name
            )),
            prepared => prepared?,
        }
    }
    let home = Home::from_env()?;
    if !data.starts_with(home.folder()) {
        say(format_args!(
            "on the emulated host a pause can take minutes, to copy its template; \
                 it is quick with SPACELET_DATA={:?}",
            home.folder().join("server")
        ));
    }
    config.data = Some(data.into());
    let Size(memory) = *(config.limits.memory).get_or_insert(Size(EMULATED_MEMORY));
    let sizes = config.templates.values().map(|it| it.memory.0);
    let memory = sizes.fold(memory.min(EMULATED_MEMORY), u64::max);

    let network = outside::guarded(if front.is_some() {
        settings.ceiling_policies()?
    } else {
        settings.default_policies()?
    });
    let mut extras = Extras::default();
    extras.is_server = front.is_some();
    extras.env.push(("SSL_CERT_FILE".into(), ROOTS.into()));
    let parcel = Parcel {
        config_json: serde_json::to_string(&config).map_err(|it| failure(it.into()))?,
        inputs: settings.policy_inputs(),
        roots_pem: system_roots(),
    };
    let frame = emulated::encode_frame(&parcel).map_err(failure)?;
    let mut socket = extras.socket(SETTINGS_SOCKET).map_err(failure)?;
    thread::spawn(move || socket.write_all(&frame));

    let relays = Relays::new().map_err(failure)?;
    let dial = outside::handler(network, relays.spawner());
    let socket = extras.socket(TUNNEL_SOCKET).map_err(failure)?;
    let tunnel = Tunnel::start(socket, Side::Outer, dial).map_err(failure)?;
    if let Some(front) = front {
        let (opener, spawner) = (tunnel.opener(), relays.spawner());
        let relay = move |client| splice(opener.open(Request::Client), client, spawner.delivery());
        relays.spawner().spawn(|_| front.accept(relay));
    }
    let status = (emulation.with(extras)).rerun(Vec::new(), vec![data.into()], memory);
    tunnel.wait_for_the_end();
    relays.wait_for_deliveries();
    status
}

impl Hosted {
    pub fn open(settings: Settings) -> Result<Self> {
        jail::vacate(&jail::from_env()?)?;
        let runtime = runtime::Builder::new_multi_thread()
            .max_blocking_threads(MOST_BLOCKING_THREADS)
            .enable_all()
            .build()
            .map_err(failure)?;
        let server = runtime.block_on(async { Server::open(settings) })?;
        Ok(Self {
            server,
            runtime,
            clients: None,
            _tunnel: None,
        })
    }

    /// The inner half of [`lend`].
    pub fn inside() -> Result<Self> {
        let connect = |name| emulated::connect(name).map_err(failure);
        let parcel: Parcel<PolicyInputs> =
            emulated::read_frame(&mut connect(SETTINGS_SOCKET)?).map_err(failure)?;
        fs::write(ROOTS, parcel.roots_pem).map_err(failure)?;
        let config = serde_json::from_str(&parcel.config_json).map_err(|it| failure(it.into()))?;
        let (sender, clients) = unbounded_channel();
        let pass = move |_, channel| _ = sender.send(Box::new(channel) as Box<dyn Stream>);
        let tunnel = Tunnel::start(connect(TUNNEL_SOCKET)?, Side::Inner, pass).map_err(failure)?;
        let network = Arc::new(Outside(tunnel.opener()));
        let options = Options {
            network: Some(network),
            policy_inputs: parcel.inputs,
            ..options()?
        };
        let mut hosted = Self::open(Settings::already_locked(config, options)?)?;
        (hosted.clients, hosted._tunnel) = (Some(clients), Some(tunnel));
        Ok(hosted)
    }

    /// Doesn't wait for work that blocks, such as a build.
    pub fn run<T>(self, work: impl Future<Output = T>) -> T {
        let outcome = self.runtime.block_on(work);
        self.runtime.shutdown_background();
        outcome
    }
}

/// Runs `work` with a server of its own, which has no port and keeps nothing, and with its key.
///
/// On the emulated host the whole command is run again, and only the outer run calls `config`.
pub fn run_private(
    config: impl FnOnce() -> Result<Config>,
    work: impl AsyncFnOnce(Arc<Server>) -> Result<u8>,
) -> Result<u8> {
    let run = |hosted: Hosted| {
        let server = hosted.server.clone();
        hosted.run(work(server))
    };
    if emulated::has_sockets() {
        return run(Hosted::inside()?);
    }
    let (mut config, home) = (config()?, Home::from_env()?);
    // Beside the cache, with which saves share files.
    let folder = spacelet_server::temporary_data_folder(&home.folder().join("private"))?;
    config.data = Some(folder.path().into());
    let settings = Settings::new(config, options()?)?;
    settings.ensure_first_key(None)?;
    match host::choose()? {
        Host::Here => run(Hosted::open(settings)?),
        Host::Emulated(emulation) => lend(settings, emulation, None),
    }
}

/// Sends this process's log to standard error, as lines of JSON.
pub fn start_log() {
    let lines = (tracing_subscriber::fmt::layer().json())
        .flatten_event(true)
        .with_span_list(false)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(io::stderr);
    let ours = Targets::new().with_target("spacelet_server", Level::INFO);
    _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(lines).with(ours),
    );
}

/// Serves `front`, or the outer process's clients, until a signal says to stop.
pub fn serve(mut hosted: Hosted, front: Option<Listener>) -> Result<u8> {
    let stop =
        first_signal().map_err(|it| Failure::ours(format!("cannot watch for signals: {it}")))?;
    let server = hosted.server.clone();
    let clients = front
        .map(Clients::Listener)
        .or(hosted.clients.take().map(Clients::Supplied));
    let clients = clients.ok_or_else(|| Failure::ours("the server has no port"))?;
    hosted.run(spacelet_server::serve(&server, clients, async {
        _ = stop.await
    }))?;
    Ok(0)
}

/// A second one ends the process at once, unless it is SIGHUP: a closing terminal may send several.
fn first_signal() -> io::Result<oneshot::Receiver<()>> {
    // The outer process sends SIGINT for any of them.
    let is_heard = |&signal: &i32| emulated::has_sockets() || !emulated::is_ignored(signal);
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP].into_iter().filter(is_heard))?;
    let (sender, receiver) = oneshot::channel();
    thread::spawn(move || {
        let mut signals = signals.forever();
        _ = signals.next().map(|_| sender.send(()));
        _ = signals
            .find(|signal| *signal != SIGHUP)
            .map(emulate_default_handler);
    });
    Ok(receiver)
}

fn system_roots() -> String {
    let pem = |der: &[u8]| {
        let text = BASE64_STANDARD.encode(der);
        format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n")
    };
    let found = rustls_native_certs::load_native_certs();
    found.certs.iter().map(|it| pem(it)).collect()
}

fn failure(error: io::Error) -> Failure {
    Failure::ours(format!("cannot set up the server: {error}"))
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        match problem.code {
            Code::Invalid | Code::NotFound => Self::usage(problem),
            _ => Self::ours(problem),
        }
    }
}
