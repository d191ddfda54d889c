//! Runs the server library for `serve`, `mcp` and batches: in this process, or on the emulated host.
//!
//! For the emulated host, the outer process keeps the data folder's lock, the port, TLS, the
//! mounted folders and the network, and the inner process uses them through the link.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spacelet_emulator::{Channel, encode_frame};
use spacelet_server::config::Size;
use spacelet_server::{
    ClusterOptions, Config, ConfiguredTemplate, Listener, Options, Server, Settings, Tunnel,
};
use spacelet_vmm::Home;
use spacelet_vmm::proxy::{PolicyInputs, Stream};
use tokio::runtime;
use tokio::sync::mpsc;

use crate::console::say;
use crate::failure::{Context, Result};
use crate::host::{self, EmulatedHost};
use crate::mounts::MountArgument;
use crate::network::link::{ClusterServices, InnerLink, OuterLink, Services, guarded_network};
use crate::{jail, network, progress, traces, watchdog};

const SET_UP: &str = "set up the server";
/// Where the inner process keeps the real machine's root certificates.
const ROOTS_FILE: &str = "/dev/shm/roots.pem";
/// Where it has the sockets that lead to a cluster's stores.
const SOCKET_FOLDER: &str = "/dev/shm";
/// The most that the emulated host gets for its guests, and the default limit there.
const EMULATED_MEMORY: u64 = 4 << 30;
/// Each single run takes a blocking thread for as long as it lasts.
const MAX_BLOCKING_THREADS: usize = 1 << 14;

/// What the outer process sends to the inner one.
#[derive(Serialize, Deserialize)]
struct InnerSettings<Inputs, Task> {
    config_json: String,
    policy_inputs: Inputs,
    roots_pem: String,
    cluster: Option<InnerCluster>,
    /// What else the subcommand needs.
    task: Task,
}

#[derive(Serialize, Deserialize)]
struct InnerCluster {
    variables: Vec<(String, String)>,
    /// Their names, in the order of the link's stores.
    sockets: Vec<String>,
    link_address: String,
}

/// Who has connected to the outer process.
#[derive(Serialize, Deserialize)]
enum Origin {
    Client,
    Peer,
}

/// The server's options for this process and this host. It also raises the limit on open files.
pub fn options() -> Result<Options> {
    network::raise_open_files_limit();
    Ok(Options {
        link_trace: traces::link_trace(),
        jail: jail::from_env()?,
        clock: host::clock(),
        run_timeout: host::default_timeout(),
        ..Options::default()
    })
}

/// Gives a server of a cluster its watchdog.
pub fn add_watchdog(config: &Config, options: &mut Options) -> Result<()> {
    if config.database.is_some() {
        options.cluster.watchdog = Some(watchdog::create().context(SET_UP)?);
    }
    Ok(())
}

/// Opens a server in this process, and runs `work` with it on a new runtime.
pub fn run<T>(
    settings: Settings,
    work: impl AsyncFnOnce(Arc<Server>) -> spacelet_server::Result<T>,
) -> Result<T> {
    jail::leave_cgroup(&jail::from_env()?)?;
    let runtime = runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
        .context(SET_UP)?;
    let outcome = runtime.block_on(async { work(Server::open(settings)?).await });
    // Don't wait for work that blocks, such as a build.
    runtime.shutdown_background();
    traces::finish();
    Ok(outcome?)
}

/// Runs this same command on the emulated host, and passes it `task` and the clients of `listener`.
pub fn run_emulated(
    settings: &Settings,
    emulated: &EmulatedHost,
    listener: Option<Listener>,
    task: impl Serialize,
) -> Result<u8> {
    let data_folder = settings.data_folder();
    let home = Home::from_env()?;
    if !data_folder.starts_with(home.folder()) {
        say(format_args!(
            "on the emulated host a pause can take minutes, to copy its template; \
             it is quick with SPACELET_DATA={:?}",
            home.folder().join("server")
        ));
    }
    let mut config = settings.config().clone();
    config.data = Some(data_folder.into());
    let Size(memory_limit) = *config.limits.memory.get_or_insert(Size(EMULATED_MEMORY));
    let largest_template = config
        .templates
        .values()
        .map(|template| template.memory.0)
        .max();
    let guest_memory = memory_limit
        .min(EMULATED_MEMORY)
        .max(largest_template.unwrap_or(0));

    let policies = if listener.is_some() {
        settings.ceiling_policies()?
    } else {
        settings.default_policies()?
    };
    let (mut peer_listener, mut inner_cluster, mut cluster_services) = (None, None, None);
    if let Some(stores) = settings.cluster_stores() {
        let (listener, address) = Listener::bind_link(&config, stores)?;
        let (sockets, stores) = stores.sockets().into_iter().unzip();
        peer_listener = Some(listener);
        inner_cluster = Some(InnerCluster {
            variables: ClusterOptions::default().variables,
            sockets,
            link_address: address.to_string(),
        });
        cluster_services = Some(ClusterServices {
            stores,
            peer_ip: address.ip(),
            data_folder: data_folder.canonicalize().context(SET_UP)?,
        });
    }
    let inner_settings = InnerSettings {
        cluster: inner_cluster,
        config_json: serde_json::to_string(&config).context(SET_UP)?,
        policy_inputs: settings.policy_inputs(),
        roots_pem: system_roots(),
        task,
    };
    let services = Services {
        network: guarded_network(policies),
        settings: Mutex::new(Some(encode_frame(&inner_settings).context(SET_UP)?)),
        audit: None,
        cluster: cluster_services,
        mounts: settings.mounts().into(),
        templates: settings
            .templates()?
            .into_iter()
            .map(|template| {
                (
                    template.name,
                    Arc::new(template.builder.on_progress(progress::reporter())),
                )
            })
            .collect(),
    };
    let (link, inner_end) = OuterLink::start(services).context(SET_UP)?;

    let mut launch = host::relaunch(guest_memory)?;
    launch.link = Some(inner_end);
    launch.writable.push(data_folder.into());
    launch.env.push(("SSL_CERT_FILE".into(), ROOTS_FILE.into()));
    if let Some(listener) = listener {
        launch.is_server = true;
        launch.input = Some(Vec::new());
        let forwarder = link.clone();
        link.relays
            .spawn(listener.accept(move |client| forwarder.forward(Origin::Client, client)));
    }
    if let Some(listener) = peer_listener {
        let forwarder = link.clone();
        link.relays
            .spawn(listener.accept(move |peer| forwarder.forward(Origin::Peer, peer)));
    }
    let status = emulated.run(launch);
    link.finish();
    status
}

/// The inner half of [`run_emulated`]. `on_client` gets each client that the outer process accepts.
///
/// Keep the link until the server has stopped.
pub fn inner_settings<Task: DeserializeOwned>(
    mounts: &[MountArgument],
    on_client: impl Fn(Channel) + Send + 'static,
) -> Result<(Settings, Task, InnerLink)> {
    let (peer_sender, peers) = mpsc::unbounded_channel::<Box<dyn Stream>>();
    let on_connection = move |origin, connection| match origin {
        Origin::Client => on_client(connection),
        Origin::Peer => _ = peer_sender.send(Box::new(connection)),
    };
    let link = InnerLink::connect(on_connection).context(SET_UP)?;
    let received: InnerSettings<PolicyInputs, Task> = link.settings().context(SET_UP)?;
    fs::write(ROOTS_FILE, received.roots_pem).context(SET_UP)?;
    let config = serde_json::from_str(&received.config_json).context(SET_UP)?;
    let mut options = Options {
        network: Some(link.network()),
        mounts: link.mounts(mounts)?,
        prepare_template: Some(link.template_preparer()),
        policy_inputs: received.policy_inputs,
        ..options()?
    };
    add_watchdog(&config, &mut options)?;
    if let Some(cluster) = received.cluster {
        let folder = Path::new(SOCKET_FOLDER);
        for (index, name) in cluster.sockets.iter().enumerate() {
            link.forward_store(index, &folder.join(name))
                .context(SET_UP)?;
        }
        options.cluster.variables = cluster.variables;
        options.cluster.tunnel = Some(Tunnel {
            folder: folder.into(),
            network: link.peer_network(),
            find_data: Arc::new(link.data_finder()),
            address: cluster.link_address,
            peers: Mutex::new(Some(peers)),
        });
    }
    Ok((
        Settings::already_locked(config, options)?,
        received.task,
        link,
    ))
}

/// Builds the kernel and the `wanted` root disks here, since the emulated host lacks the tools.
/// Others are built at their first request.
pub fn build_templates(settings: &Settings, wanted: fn(&ConfiguredTemplate) -> bool) -> Result<()> {
    for template in settings.templates()?.into_iter().filter(wanted) {
        match template.builder.on_progress(progress::reporter()).prepare() {
            // On any host, such a template fails only the requests that ask for it.
            Err(error) if !template.opens_at_start => say(format_args!(
                "going on without the template {:?}: {error}",
                template.name
            )),
            prepared => prepared?,
        }
    }
    Ok(())
}

/// This machine's root certificates, as PEM.
fn system_roots() -> String {
    rustls_native_certs::load_native_certs()
        .certs
        .into_iter()
        .map(|certificate| BASE64_STANDARD.encode(certificate))
        .map(|text| format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n"))
        .collect()
}
