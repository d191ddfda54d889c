//! The guest's own network: loopback and no route, so that all else fails at once.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};

use crate::error::{Context, Result};
use crate::sys;

const HOSTNAME: &str = "spacelet";

// With `AI_ADDRCONFIG`, glibc resolves a family's names, `localhost` included, only if the machine
// has an address of that family besides 127.0.0.1 and ::1.
const SECOND_IPV4: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const SECOND_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x7061, 0x6365, 0, 0, 0, 0, 1);

pub fn set_up() -> Result<()> {
    rustix::system::sethostname(HOSTNAME.as_bytes()).context("set the host name")?;
    replace("/etc/hostname", &format!("{HOSTNAME}\n"))?;
    replace(
        "/etc/hosts",
        &format!(
            "127.0.0.1\tlocalhost\n127.0.1.1\t{HOSTNAME}\n::1\tlocalhost ip6-localhost ip6-loopback\n"
        ),
    )?;
    // Nothing listens there, so a lookup is refused without a wait.
    replace("/etc/resolv.conf", "nameserver 127.0.0.53\n")?;

    sys::start_loopback(SECOND_IPV4).context("bring up the loopback interface")?;
    let extras = [
        sys::add_loopback_ipv6(SECOND_IPV6).context("set up IPv6"),
        fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
            .context("open the low ports to all users"),
    ];
    extras
        .into_iter()
        .filter_map(Result::err)
        .for_each(crate::log);
    Ok(())
}

/// In many images these files are links that lead nowhere.
fn replace(path: &str, text: &str) -> Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, text).context(format_args!("write {path}"))
}
