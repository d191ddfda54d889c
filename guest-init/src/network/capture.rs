//! Makes the kernel hand every outbound TCP connection to the relay. The effect is that of these
//! commands, for IPv4 and IPv6:
//!
//! ```text
//! ip rule add priority 40000 ipproto tcp table 100
//! ip route add local default dev lo src OWN_ADDRESS table 100
//! nft add chain inet spacelet output '{ type nat hook output priority -100; }'
//! nft add rule inet spacelet output ip daddr OWN_ADDRESSES accept
//! nft add rule inet spacelet output meta l4proto tcp redirect to :RELAY_PORT
//! ```
//!
//! Only TCP has a route, so anything else fails at once. The route alone would give a connection
//! for port 8080 to a program's own server on that port; the redirect keeps the two apart.

use std::io;
use std::net::Ipv6Addr;

use libc::{AF_INET, AF_INET6, IPPROTO_TCP, NLM_F_APPEND, NLM_F_CREATE};
use rustix::net::netlink::NETFILTER;

use super::loopback::{LOOPBACK_INDEX, SECOND_IPV4, SECOND_IPV6};
use super::netlink::{attribute, nested, request, submit};

const ROUTE_TABLE: u8 = 100;
/// After the main table, so that routes which a program adds come first.
const RULE_PRIORITY: u32 = 40_000;
const TABLE: &[u8] = b"spacelet\0";
const CHAIN: &[u8] = b"output\0";

pub fn route_tcp_to_loopback() -> io::Result<()> {
    const FRA_PRIORITY: u16 = 6;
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

pub fn redirect_tcp(relay_port: u16) -> io::Result<()> {
    const IPV4_DESTINATION: i32 = 16;
    const IPV6_DESTINATION: i32 = 24;
    let hook = [
        u32_attribute(1, libc::NF_INET_LOCAL_OUT),
        u32_attribute(2, libc::NF_IP_PRI_NAT_DST),
    ];
    let chain = [
        attribute(1, TABLE),
        attribute(3, CHAIN),
        nested(4, &hook),
        attribute(7, b"nat\0"),
    ];
    let redirect = [
        meta_is(libc::NFT_META_L4PROTO, IPPROTO_TCP),
        load_immediate(&relay_port.to_be_bytes()),
        expression(b"redir\0", &[u32_attribute(1, libc::NFT_REG_1)]),
    ];
    submit(
        Some(NETFILTER),
        &[
            batch_delimiter(libc::NFNL_MSG_BATCH_BEGIN),
            create(libc::NFT_MSG_NEWTABLE, &[attribute(1, TABLE)]),
            create(libc::NFT_MSG_NEWCHAIN, &chain),
            accept_rule(libc::NFPROTO_IPV4, IPV4_DESTINATION, &[127]),
            accept_rule(
                libc::NFPROTO_IPV6,
                IPV6_DESTINATION,
                &Ipv6Addr::LOCALHOST.octets(),
            ),
            accept_rule(libc::NFPROTO_IPV6, IPV6_DESTINATION, &SECOND_IPV6.octets()),
            rule(&redirect),
            batch_delimiter(libc::NFNL_MSG_BATCH_END),
        ],
    )
}

// Attribute numbers from here on are those of linux/netfilter/nf_tables.h.

fn u32_attribute(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn batch_delimiter(kind: i32) -> Vec<u8> {
    request(
        kind as u16,
        0,
        &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8],
        &[],
    )
}

fn create(kind: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    request(
        kind,
        NLM_F_CREATE | NLM_F_APPEND,
        &[libc::NFPROTO_INET as u8, 0, 0, 0],
        attributes,
    )
}

fn rule(expressions: &[Vec<u8>]) -> Vec<u8> {
    create(
        libc::NFT_MSG_NEWRULE,
        &[
            attribute(1, TABLE),
            attribute(2, CHAIN),
            nested(4, expressions),
        ],
    )
}

/// A rule that accepts packets of `family` which have `prefix` at `offset` in their IP header.
fn accept_rule(family: i32, offset: i32, prefix: &[u8]) -> Vec<u8> {
    let field = [
        u32_attribute(1, libc::NFT_REG_1),
        u32_attribute(2, libc::NFT_PAYLOAD_NETWORK_HEADER),
        u32_attribute(3, offset),
        u32_attribute(4, prefix.len() as i32),
    ];
    let verdict = nested(2, &[nested(2, &[u32_attribute(1, libc::NF_ACCEPT)])]);
    rule(&[
        meta_is(libc::NFT_META_NFPROTO, family),
        expression(b"payload\0", &field),
        equals(prefix),
        expression(
            b"immediate\0",
            &[u32_attribute(1, libc::NFT_REG_VERDICT), verdict],
        ),
    ])
}

fn expression(name: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, name), nested(2, attributes)])
}

fn meta_is(key: i32, value: i32) -> Vec<u8> {
    let read = expression(
        b"meta\0",
        &[u32_attribute(1, libc::NFT_REG_1), u32_attribute(2, key)],
    );
    [read, equals(&[value as u8])].concat()
}

fn equals(value: &[u8]) -> Vec<u8> {
    expression(
        b"cmp\0",
        &[
            u32_attribute(1, libc::NFT_REG_1),
            u32_attribute(2, libc::NFT_CMP_EQ),
            nested(3, &[attribute(1, value)]),
        ],
    )
}

fn load_immediate(value: &[u8]) -> Vec<u8> {
    expression(
        b"immediate\0",
        &[
            u32_attribute(1, libc::NFT_REG_1),
            nested(2, &[attribute(1, value)]),
        ],
    )
}
