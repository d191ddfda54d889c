//! The guest's network: loopback, and a relay that takes outbound TCP to the host's proxy.

mod capture;
mod dns;
mod inbound;
mod names;
mod netlink;
mod outbound;
mod relay;
mod tally;
pub mod trust;

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

pub use self::relay::Relay;
use crate::error::{Context, Result};
use crate::sys;

const HOSTNAME: &str = "spacelet";

// With `AI_ADDRCONFIG`, glibc resolves a family's names, `localhost` included, only if the machine
// has an address of that family besides 127.0.0.1 and ::1.
const SECOND_IPV4: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const SECOND_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x7061, 0x6365, 0, 0, 0, 0, 1);

const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

const SETTINGS: [(&str, &str); 3] = [
    ("ipv4/ip_unprivileged_port_start", "0"),
    // The redirect has every connection tracked, and a full table would drop packets.
    ("netfilter/nf_conntrack_max", "262144"),
    ("netfilter/nf_conntrack_tcp_timeout_time_wait", "5"),
];

pub fn write_files() -> Result<()> {
    replace("/etc/hostname", &format!("{HOSTNAME}\n"))?;
    replace(
        "/etc/hosts",
        &format!(
            "127.0.0.1\tlocalhost\n127.0.1.1\t{HOSTNAME}\n::1\tlocalhost ip6-localhost ip6-loopback\n"
        ),
    )?;
    replace("/etc/resolv.conf", &format!("nameserver {NAME_SERVER}\n"))
}

pub fn set_up() -> Result<Arc<Relay>> {
    rustix::system::sethostname(HOSTNAME.as_bytes()).context("set the host name")?;
    sys::start_loopback(SECOND_IPV4).context("bring up the loopback interface")?;
    sys::add_loopback_ipv6(SECOND_IPV6).context("set up IPv6")?;
    capture::redirect_tcp(relay::PORT).context("redirect outbound connections")?;
    capture::route_tcp_to_loopback().context("route outbound connections")?;
    for (name, value) in SETTINGS {
        fs::write(format!("/proc/sys/net/{name}"), value).context(format_args!("set {name}"))?;
    }
    Relay::start().context("start the network relay")
}

/// In many images these files are links that lead nowhere.
fn replace(path: &str, text: &str) -> Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, text).context(format_args!("write {path}"))
}
