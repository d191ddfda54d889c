//! `spacelet serve`.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::{env, io, process, thread};

use clap::Args;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use spacelet_server::{Clients, Code, Config, Listener, Settings};
use spacelet_vmm::Hypervisor;
use spacelet_vmm::proxy::Stream;
use tokio::sync::{mpsc, oneshot};

use crate::console::{print, say};
use crate::failure::{Context, Failure, Result};
use crate::host::{self, Host};
use crate::private::{self, PrivateServer};
use crate::server;

#[derive(Args)]
pub struct Arguments {
    /// Where to listen; port 0 picks a free one [default: 127.0.0.1:7820]
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// Read limits, templates and profiles from a TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Listen beyond loopback even on the emulated host, which is no security boundary
    #[arg(long)]
    expose_emulated_host: bool,
    /// Listen beyond loopback even if this host can't give the VMs' processes the whole jail
    #[arg(long)]
    allow_incomplete_jail: bool,
    /// Serve one program on a Unix socket, keep nothing, and exit when standard input ends
    #[arg(long, conflicts_with_all = ["listen", "expose_emulated_host", "allow_incomplete_jail"])]
    pub private: bool,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    if spacelet_emulator::has_link() {
        let (sender, clients) = mpsc::unbounded_channel::<Box<dyn Stream>>();
        let (settings, (), _link) =
            server::inner_settings(&[], move |client| _ = sender.send(Box::new(client)))?;
        return serve(settings, Clients::Supplied(clients));
    }
    if arguments.private {
        return serve_privately(arguments);
    }
    let mut config = Config::load(arguments.config.as_deref())?;
    config.listen = arguments.listen.unwrap_or(config.listen);
    let host = host::choose()?;
    let is_exposed = !config.listen.ip().to_canonical().is_loopback();
    if is_exposed && matches!(host, Host::Emulated(_)) && !arguments.expose_emulated_host {
        return Err(Failure::usage(format!(
            "{} is not on loopback, and the emulated host is no security boundary; \
             to listen there anyway, add --expose-emulated-host",
            config.listen
        )));
    }
    let needs_whole_jail =
        is_exposed && matches!(host, Host::Native) && !arguments.allow_incomplete_jail;
    let mut options = server::options()?;
    server::add_watchdog(&config, &mut options)?;
    options.jail.strict |= needs_whole_jail;
    let settings = Settings::new(config.clone(), options)?;
    if needs_whole_jail {
        check_whole_jail(config.listen)?;
    }
    let listener = Listener::bind(&config)?;
    let given_key = env::var_os("SPACELET_API_KEY")
        .filter(|key| !key.is_empty())
        .map(|key| key.to_string_lossy().into_owned());
    if let Some(key) = settings.ensure_first_key(given_key)? {
        say(format_args!(
            "the first key, which is shown only now: {key}"
        ));
    }
    if is_exposed && config.tls.is_none() {
        say("warning: without [tls], keys cross the network in the clear");
    }
    say(format_args!("listening on {listener}"));
    match host {
        Host::Native => serve(settings, Clients::Listener(listener)),
        Host::Emulated(emulated) => {
            server::build_templates(&settings, |_| true)?;
            server::run_emulated(&settings, &emulated, Some(listener), ())
        }
    }
}

fn serve_privately(arguments: &Arguments) -> Result<u8> {
    let config = match &arguments.config {
        Some(path) => Config::load(Some(path))?,
        None => private::default_config()?,
    };
    let host = host::choose()?;
    let PrivateServer {
        settings,
        key,
        data_folder,
    } = PrivateServer::new(config, Vec::new())?;
    // Not in the data folder, whose path may be too long for a socket.
    let socket_folder = tempfile::Builder::new()
        .prefix("spacelet-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .context("make a folder for the server's socket")?;
    let socket = socket_folder.path().join("socket");
    let listener = Listener::bind_unix(&socket, settings.config())
        .context(format_args!("listen on {socket:?}, which is under TMPDIR"))?;
    exit_when_input_ends([socket_folder.path().into(), data_folder.path().into()]);
    print(format_args!(
        "{}\n",
        json!({"socket": socket.to_string_lossy(), "key": key})
    ))?;
    match host {
        Host::Native => serve(settings, Clients::Listener(listener)),
        Host::Emulated(emulated) => {
            server::build_templates(&settings, |template| template.opens_at_start)?;
            server::run_emulated(&settings, &emulated, Some(listener), ())
        }
    }
}

/// Deletes `folders` first. The kernel closes the input however its writer ends, and the VMs and
/// builds end with this process.
fn exit_when_input_ends(folders: [PathBuf; 2]) {
    thread::spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        for folder in folders {
            _ = fs::remove_dir_all(folder);
        }
        process::exit(0);
    });
}

fn serve(settings: Settings, clients: Clients) -> Result<u8> {
    server::run(settings, async |server| {
        let stop = watch_for_stop().map_err(|error| {
            Code::Internal.because(format!("cannot watch for signals: {error}"))
        })?;
        spacelet_server::serve(&server, clients, async { _ = stop.await }).await?;
        Ok(0)
    })
}

/// Completes at the first signal to stop. A second signal ends the process at once, unless it is
/// `SIGHUP`, which a closing terminal may send several times.
fn watch_for_stop() -> io::Result<oneshot::Receiver<()>> {
    // The inner process gets `SIGINT` for any of the three, so it must not ignore that.
    let is_watched = |&signal: &i32| {
        spacelet_emulator::has_link() || !spacelet_emulator::is_signal_ignored(signal)
    };
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP].into_iter().filter(is_watched))?;
    let (sender, receiver) = oneshot::channel();
    thread::spawn(move || {
        let mut signals = signals.forever();
        signals.next();
        _ = sender.send(());
        if let Some(signal) = signals.find(|signal| *signal != SIGHUP) {
            _ = emulate_default_handler(signal);
        }
    });
    Ok(receiver)
}

fn check_whole_jail(address: SocketAddr) -> Result<()> {
    let gaps = spacelet_vmm::host::jail_gaps(&Hypervisor::open()?)?;
    if gaps.is_empty() {
        return Ok(());
    }
    Err(Failure::usage(format!(
        "{address} is not on loopback, and this host can't give the whole jail: {}; \
         `spacelet doctor` has the cure, or to listen there anyway, add --allow-incomplete-jail",
        gaps.join("; ")
    )))
}
