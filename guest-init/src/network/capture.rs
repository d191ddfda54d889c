//! Makes the kernel hand the relay every TCP connection for which the guest has no route of its
//! own, and the DNS queries of containers. The effect is that of these commands, for IPv4 and IPv6:
//!
//! ```text
//! ip rule add priority 40000 ipproto tcp fwmark 0/OWN_ROUTES_MARK table 100
//! ip route add local default dev lo src OWN_ADDRESS table 100
//!
//! table inet spacelet {
//!     chain output {
//!         type nat hook output priority -100
//!         oif != lo accept
//!         fib daddr . mark type local accept
//!         meta l4proto tcp redirect to :RELAY_PORT
//!     }
//!     chain prerouting {
//!         type nat hook prerouting priority -100
//!         fib daddr . mark oif != 0 accept
//!         fib daddr . mark type local accept
//!         meta l4proto tcp redirect to :RELAY_PORT
//!         udp dport 53 redirect to :RELAY_PORT
//!     }
//! }
//! ```
//!
//! Only TCP has a route, so anything else fails at once. The route alone would give a connection
//! for port 8080 to a program's own server on that port; the redirect keeps the two apart.

use std::io;

use libc::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, NLM_F_CREATE};

use super::loopback::{LOOPBACK_INDEX, SECOND_IPV4, SECOND_IPV6};
use super::netlink::{attribute, request, submit};
use super::nftables::{self, Chain, Lookup};

const ROUTE_TABLE: u8 = 100;
/// After the main table, so that routes which a program adds come first.
const RULE_PRIORITY: u32 = 40_000;
/// A lookup with this mark ignores [`ROUTE_TABLE`]. Packets have it only during such a lookup.
const OWN_ROUTES_MARK: u32 = 1 << 27;
const DNS_PORT: u16 = 53;

pub fn route_tcp_to_loopback() -> io::Result<()> {
    const FRA_PRIORITY: u16 = 6;
    const FRA_FWMASK: u16 = 16;
    const FRA_IP_PROTO: u16 = 22;
    const LOOK_UP_TABLE: u8 = 1;

    let mut requests = Vec::new();
    for (family, source) in [
        (AF_INET as u8, &SECOND_IPV4.octets()[..]),
        (AF_INET6 as u8, &SECOND_IPV6.octets()),
    ] {
        let header = [
            family,
            0,
            0,
            0,
            ROUTE_TABLE,
            0,
            0,
            LOOK_UP_TABLE,
            0,
            0,
            0,
            0,
        ];
        let rule = [
            attribute(FRA_PRIORITY, &RULE_PRIORITY.to_ne_bytes()),
            attribute(FRA_FWMASK, &OWN_ROUTES_MARK.to_ne_bytes()),
            attribute(FRA_IP_PROTO, &[IPPROTO_TCP as u8]),
        ];
        requests.push(request(libc::RTM_NEWRULE, NLM_F_CREATE, &header, &rule));

        let header = [
            family,
            0,
            0,
            0,
            ROUTE_TABLE,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_HOST,
            libc::RTN_LOCAL,
            0,
            0,
            0,
            0,
        ];
        let route = [
            attribute(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes()),
            attribute(libc::RTA_PREFSRC, source),
        ];
        // IPv6 picks that source by itself, and refuses `RTA_PREFSRC` while the address is still
        // tentative.
        let route = if family == AF_INET as u8 {
            &route[..]
        } else {
            &route[..1]
        };
        requests.push(request(libc::RTM_NEWROUTE, NLM_F_CREATE, &header, route));
    }
    submit(None, &requests)
}

pub fn redirect(relay_port: u16) -> io::Result<()> {
    use nftables::{accept, destination_port_is, differs, equals, meta, redirect_to, route};

    let to_own_address = [
        route(Lookup::AddressType, OWN_ROUTES_MARK),
        equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes()),
        accept(),
    ];
    let through_own_interface = [
        meta(libc::NFT_META_OIF),
        differs(&LOOPBACK_INDEX.to_ne_bytes()),
        accept(),
    ];
    let forwarded_to_own_interface = [
        route(Lookup::Interface, OWN_ROUTES_MARK),
        differs(&0u32.to_ne_bytes()),
        accept(),
    ];
    let tcp = [
        meta(libc::NFT_META_L4PROTO),
        equals(&[IPPROTO_TCP as u8]),
        redirect_to(relay_port),
    ];
    let dns = [
        meta(libc::NFT_META_L4PROTO),
        equals(&[IPPROTO_UDP as u8]),
        destination_port_is(DNS_PORT),
        redirect_to(relay_port),
    ];
    nftables::create_nat_table(&[
        Chain {
            name: c"output",
            hook: libc::NF_INET_LOCAL_OUT,
            rules: &[&through_own_interface, &to_own_address, &tcp],
        },
        Chain {
            name: c"prerouting",
            hook: libc::NF_INET_PRE_ROUTING,
            rules: &[&forwarded_to_own_interface, &to_own_address, &tcp, &dns],
        },
    ])
}
