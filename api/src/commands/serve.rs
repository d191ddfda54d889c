//! `spacelet serve`.

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use spacelet_vmm::{Hypervisor, internal};

use crate::emulated;
use crate::failure::{Failure, Result, say};
use crate::host::{self, Host};
use crate::hosting::{self, Hosted};
use spacelet_server::{Config, Listener, Settings};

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
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    hosting::start_log();
    if emulated::has_sockets() {
        return hosting::serve(Hosted::inside()?, None);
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
        is_exposed && matches!(host, Host::Here) && !arguments.allow_incomplete_jail;
    let mut options = hosting::options()?;
    options.jail.strict |= needs_whole_jail;
    let settings = Settings::new(config.clone(), options)?;
    if needs_whole_jail {
        check_whole_jail(config.listen)?;
    }
    let front = Listener::bind(&config)?;
    let given = env::var_os("SPACELET_API_KEY").filter(|key| !key.is_empty());
    let given = given.map(|key| key.to_string_lossy().into_owned());
    if let Some(key) = settings.ensure_first_key(given)? {
        say(format_args!(
            "the first key, which is shown only now: {key}"
        ));
    }
    if is_exposed && config.tls.is_none() {
        say("warning: without [tls], keys cross the network in the clear");
    }
    say(format_args!("listening on {front}"));
    match host {
        Host::Here => hosting::serve(Hosted::open(settings)?, Some(front)),
        Host::Emulated(emulation) => hosting::lend(settings, emulation, Some(front)),
    }
}

fn check_whole_jail(address: SocketAddr) -> Result<()> {
    let gaps = internal::jail_gaps(&Hypervisor::open()?)?;
    if gaps.is_empty() {
        return Ok(());
    }
    Err(Failure::usage(format!(
        "{address} is not on loopback, and this host can't give the whole jail: {}; \
         `spacelet doctor` has the cure, or to listen there anyway, add --allow-incomplete-jail",
        gaps.join("; ")
    )))
}
