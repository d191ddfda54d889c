//! Opens the server where VMs can run: here, or on the emulated host.
//!
//! There the outer process keeps the lock, the port, TLS and the way out, and lends them to the inner.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use spacelet_vmm::Jail;
use spacelet_vmm::internal::{self, Home};
use spacelet_vmm::proxy::{Network, Policy, PolicyInputs};
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::config::Size;
use super::front::Front;
use super::profile::{Egress, Profile};
use super::templates::Templates;
use super::{Code, Config, Key, Problem, Server, disk, keys, secret};
use crate::emulated::{self, Extras};
use crate::failure::{Failure, Result, say};
use crate::host::{self, Emulation, Host};
use crate::network::outside::{self, Outside};
use crate::network::relay::{Relays, splice};
use crate::network::tunnel::{Channel, Request, Side, Tunnel};
use crate::{jail, network, progress};

const SETTINGS_SOCKET: &str = "settings";
const TUNNEL_SOCKET: &str = "tunnel";
const ROOTS: &str = "/dev/shm/roots.pem";
/// The most that the emulated host gets for its guests, and the default limit there.
const EMULATED_MEMORY: u64 = 4 << 30;
/// Each single run takes one for as long as it lasts.
const MOST_BLOCKING_THREADS: usize = 1 << 14;

/// A checked config, with its data folder locked.
pub struct Settings {
    config: Config,
    pub data: PathBuf,
    jail: Jail,
    inputs: PolicyInputs,
    profiles: BTreeMap<String, Arc<Profile>>,
    _lock: Option<File>,
}

/// What the inner process is told.
#[derive(Serialize, Deserialize)]
struct Parcel {
    config_json: String,
    inputs: PolicyInputs,
    roots_pem: String,
}

/// A server in this process.
pub struct Hosted {
    pub server: Arc<Server>,
    pub runtime: Runtime,
    /// The clients that the outer process has accepted, if there is one.
    pub clients: Option<UnboundedReceiver<Channel>>,
    _tunnel: Option<Tunnel>,
    _lock: Option<File>,
}

impl Settings {
    /// Refuses a wrong setting now, ahead of anything slow.
    pub fn check(config: Config) -> Result<Self> {
        let mut settings = Self::new(config, PolicyInputs::default())?;
        for offer in Templates::new(&settings.config, &settings.jail)?.configured() {
            let name = &offer.name;
            internal::check_settings(&offer.builder())
                .map_err(|error| Failure::usage(format!("the template {name:?}: {error}")))?;
        }
        settings._lock = Some(lock_folder(&settings.data)?);
        Ok(settings)
    }

    fn new(config: Config, mut inputs: PolicyInputs) -> Result<Self> {
        network::raise_open_files();
        let mut profiles = BTreeMap::new();
        for (name, settings) in &config.profiles {
            let profile = Profile::load(name, settings, &mut inputs)?;
            profiles.insert(name.clone(), Arc::new(profile));
        }
        Ok(Self {
            data: config.data_folder()?,
            jail: config.jail()?,
            config,
            inputs,
            profiles,
            _lock: None,
        })
    }

    /// Has every VM fail to start unless it gets the whole jail.
    pub fn require_whole_jail(&mut self) {
        self.jail.strict = true;
    }

    pub fn open(self) -> Result<Hosted> {
        self.open_with(None)
    }

    fn open_with(self, network: Option<Arc<dyn Network>>) -> Result<Hosted> {
        jail::vacate(&self.jail)?;
        let runtime = runtime::Builder::new_multi_thread()
            .max_blocking_threads(MOST_BLOCKING_THREADS)
            .enable_all()
            .build()
            .map_err(failure)?;
        let server = Server::open(self.config, self.jail, &self.data, self.profiles, network)?;
        runtime.spawn(server.clone().keep_time());
        Ok(Hosted {
            server,
            runtime,
            clients: None,
            _tunnel: None,
            _lock: self._lock,
        })
    }

    /// Runs this same command on the emulated host, and passes it the clients of `front`.
    pub fn lend(mut self, emulation: Emulation, front: Option<Front>) -> Result<u8> {
        // The tools that build them are only here.
        for offer in Templates::new(&self.config, &self.jail)?.configured() {
            match offer.builder().on_progress(progress::reporter()).prepare() {
                // On any host, such a template fails only those who ask for it.
                Err(error) if !offer.opens_at_start() => say(format_args!(
                    "going on without the template {:?}: {error}",
                    offer.name
                )),
                prepared => prepared?,
            }
        }
        let home = Home::from_env()?;
        if !self.data.starts_with(home.folder()) {
            say(format_args!(
                "on the emulated host a pause can take minutes, to copy its template; \
                 it is quick with SPACELET_DATA={:?}",
                home.folder().join("server")
            ));
        }
        self.config.data = Some(self.data.clone());
        let Size(memory) = *(self.config.limits.memory).get_or_insert(Size(EMULATED_MEMORY));
        let sizes = self.config.templates.values().map(|it| it.memory.0);
        let memory = sizes.fold(memory.min(EMULATED_MEMORY), u64::max);

        let network = self.network_to_lend(front.is_some())?;
        let mut extras = Extras::default();
        extras.is_server = front.is_some();
        extras.env.push(("SSL_CERT_FILE".into(), ROOTS.into()));
        let parcel = Parcel {
            config_json: serde_json::to_string(&self.config).map_err(|it| failure(it.into()))?,
            inputs: self.inputs,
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
            let relay =
                move |client| splice(opener.open(Request::Client), client, spawner.delivery());
            relays.spawner().spawn(|_| front.accept(relay));
        }
        let status = (emulation.with(extras)).rerun(Vec::new(), vec![self.data], memory);
        tunnel.wait_for_the_end();
        relays.wait_for_deliveries();
        status
    }

    /// As much of this machine's network as the server can have a use for.
    fn network_to_lend(&self, has_clients: bool) -> Result<Arc<dyn Network>> {
        let mut policies = Vec::new();
        if has_clients && self.config.allow_builds {
            // A request for a build may name any registry and any rule.
            let mut public = Policy::default();
            public
                .allow("*:*")
                .map_err(|error| failure(io::Error::other(error)))?;
            policies.push(public.into());
        }
        for profile in self.profiles.values() {
            policies.push(if has_clients {
                profile.ceiling().clone().into()
            } else {
                profile.policy(&Egress::default())?
            });
        }
        Ok(outside::guarded(policies))
    }
}

impl Hosted {
    /// The inner half of [`Settings::lend`].
    pub fn inside() -> Result<Self> {
        let connect = |name| emulated::connect(name).map_err(failure);
        let parcel: Parcel =
            emulated::read_frame(&mut connect(SETTINGS_SOCKET)?).map_err(failure)?;
        fs::write(ROOTS, parcel.roots_pem).map_err(failure)?;
        let config = serde_json::from_str(&parcel.config_json).map_err(|it| failure(it.into()))?;
        let (sender, clients) = unbounded_channel();
        let pass = move |_, channel| _ = sender.send(channel);
        let tunnel = Tunnel::start(connect(TUNNEL_SOCKET)?, Side::Inner, pass).map_err(failure)?;
        let network = Arc::new(Outside(tunnel.opener()));
        let mut hosted = Settings::new(config, parcel.inputs)?.open_with(Some(network))?;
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
    work: impl AsyncFnOnce(Arc<Server>, Arc<Key>) -> Result<u8>,
) -> Result<u8> {
    let run = |hosted: Hosted| {
        let server = hosted.server.clone();
        let key =
            (server.keys.find(keys::FIRST)).ok_or_else(|| Failure::ours("the key is gone"))?;
        hosted.run(work(server, key))
    };
    if emulated::has_sockets() {
        return run(Hosted::inside()?);
    }
    let (mut config, home) = (config()?, Home::from_env()?);
    // Beside the cache, with which saves share files.
    let parent = home.folder().join("private");
    disk::create_private(&parent).map_err(failure)?;
    sweep(&parent);
    let folder = tempfile::tempdir_in(parent).map_err(failure)?;
    config.data = Some(folder.path().into());
    let settings = Settings::check(config)?;
    keys::settle_first(&settings.data, Some(secret::random::<24>()?))?;
    match host::choose()? {
        Host::Here => run(settings.open()?),
        Host::Emulated(emulation) => settings.lend(emulation, None),
    }
}

/// Deletes the folders of private servers that were killed. One with a key was locked first.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.path().join(keys::FOLDER).exists() && lock_folder(&entry.path()).is_ok() {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn lock_folder(data: &Path) -> Result<File> {
    let unusable = |error| Failure::usage(format!("cannot use the data folder {data:?}: {error}"));
    let file = disk::create_private(data).and_then(|()| File::create(data.join("lock")));
    let file = file.map_err(unusable)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(unusable(error)),
        Err(TryLockError::WouldBlock) => Err(Failure::usage(format!(
            "another server is using the data folder {data:?}; stop it, or set SPACELET_DATA"
        ))),
    }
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
