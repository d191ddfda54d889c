//! Runs the server library for `serve`, `mcp` and batches: in this process, or on the emulated host.
//!
//! For the emulated host, the outer process keeps the data folder's lock, the port, TLS, the
//! mounted folders and the network, and the inner process uses them through the link.

use std::fs;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spacelet_emulator::{Channel, encode_frame};
use spacelet_server::config::Size;
use spacelet_server::{ConfiguredTemplate, Listener, Options, Server, Settings};
use spacelet_vmm::Home;
use spacelet_vmm::proxy::PolicyInputs;
use tokio::runtime;

use crate::console::say;
use crate::failure::{Context, Result};
use crate::host::{self, EmulatedHost};
use crate::mounts::MountArgument;
use crate::network::link::{InnerLink, OuterLink, Services, guarded_network};
use crate::{jail, network, progress};

const SET_UP: &str = "set up the server";
/// Where the inner process keeps the real machine's root certificates.
const ROOTS_FILE: &str = "/dev/shm/roots.pem";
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
    /// What else the subcommand needs.
    task: Task,
}

/// The server's options for this process and this host. It also raises the limit on open files.
pub fn options() -> Result<Options> {
    network::raise_open_files_limit();
    Ok(Options {
        jail: jail::from_env()?,
        clock: host::clock(),
        run_timeout: host::default_timeout(),
        ..Options::default()
    })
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
    let inner_settings = InnerSettings {
        config_json: serde_json::to_string(&config).context(SET_UP)?,
        policy_inputs: settings.policy_inputs(),
        roots_pem: system_roots(),
        task,
    };
    let services = Services {
        network: guarded_network(policies),
        settings: Mutex::new(Some(encode_frame(&inner_settings).context(SET_UP)?)),
        audit: None,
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
            .spawn(listener.accept(move |client| forwarder.forward((), client)));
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
    let link = InnerLink::connect(move |(), client| on_client(client)).context(SET_UP)?;
    let received: InnerSettings<PolicyInputs, Task> = link.settings().context(SET_UP)?;
    fs::write(ROOTS_FILE, received.roots_pem).context(SET_UP)?;
    let config = serde_json::from_str(&received.config_json).context(SET_UP)?;
    let options = Options {
        network: Some(link.network()),
        mounts: link.mounts(mounts)?,
        prepare_template: Some(link.template_preparer()),
        policy_inputs: received.policy_inputs,
        ..options()?
    };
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
