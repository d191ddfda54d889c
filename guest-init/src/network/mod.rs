//! The guest's network: loopback, and a relay that takes outbound TCP to the host's proxy.

mod capture;
mod counter;
mod dns;
mod inbound;
mod loopback;
mod names;
mod netlink;
mod nftables;
mod outbound;
mod relay;
mod threads;

use std::fs;
use std::sync::Arc;

use self::loopback::NAME_SERVER;
pub use self::relay::Relay;
use crate::error::{Context, Result};

const HOSTNAME: &str = "spacelet";

const SYSCTLS: [(&str, &str); 3] = [
    ("ipv4/ip_unprivileged_port_start", "0"),
    // The redirect has every connection tracked, and a full table would drop packets.
    ("netfilter/nf_conntrack_max", "262144"),
    ("netfilter/nf_conntrack_tcp_timeout_time_wait", "5"),
];

/// As on a system that hasn't loaded `br_netfilter`. Otherwise the redirect would see traffic that
/// only crosses a bridge. A custom kernel may lack them.
const BRIDGE_SYSCTLS: [&str; 2] = ["bridge-nf-call-iptables", "bridge-nf-call-ip6tables"];

/// Writes the host name and the resolver's settings to `/etc`.
pub fn write_files() -> Result<()> {
    replace_file("/etc/hostname", &format!("{HOSTNAME}\n"))?;
    replace_file(
        "/etc/hosts",
        &format!(
            "127.0.0.1\tlocalhost\n127.0.1.1\t{HOSTNAME}\n::1\tlocalhost ip6-localhost ip6-loopback\n"
        ),
    )?;
    replace_file("/etc/resolv.conf", &format!("nameserver {NAME_SERVER}\n"))
}

pub fn set_up() -> Result<Arc<Relay>> {
    rustix::system::sethostname(HOSTNAME.as_bytes()).context("set the host name")?;
    loopback::bring_up().context("bring up the loopback interface")?;
    capture::redirect(relay::PORT).context("redirect outbound connections")?;
    capture::route_tcp_to_loopback().context("route outbound connections")?;
    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/net/{name}"), value).context(format_args!("set {name}"))?;
    }
    for name in BRIDGE_SYSCTLS {
        let _ = fs::write(format!("/proc/sys/net/bridge/{name}"), "0");
    }
    Relay::bind().context("start the network relay")
}

/// In many images these files are dangling links, so each is removed first.
fn replace_file(path: &str, text: &str) -> Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, text).context(format_args!("write {path}"))
}
