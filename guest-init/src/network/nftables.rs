//! The netlink messages of nftables. Attribute numbers are those of linux/netfilter/nf_tables.h.
//!
//! An expression is returned as its bytes. Those that load a value put it in the first register,
//! where the comparisons find it.

use std::ffi::CStr;
use std::io;

use libc::{NFT_REG_1, NFT_REG_2, NLM_F_APPEND, NLM_F_CREATE};
use rustix::net::netlink::NETFILTER;

use super::netlink::{attribute, nested, request, submit};

const TABLE: &CStr = c"spacelet";

/// A chain that translates destinations.
pub struct Chain<'a> {
    pub name: &'a CStr,
    pub hook: i32,
    /// The expressions of each rule.
    pub rules: &'a [&'a [Vec<u8>]],
}

/// What to load from the route to a packet's destination.
#[derive(Clone, Copy)]
pub enum Lookup {
    /// The index of the outgoing interface, or 0 if there is no route.
    Interface = 1,
    AddressType = 3,
}

/// Creates the table, for IPv4 and IPv6.
pub fn create_nat_table(chains: &[Chain]) -> io::Result<()> {
    let table = || text_attribute(1, TABLE);
    let mut batch = vec![
        batch_delimiter(libc::NFNL_MSG_BATCH_BEGIN),
        create(libc::NFT_MSG_NEWTABLE, &[table()]),
    ];
    for chain in chains {
        let hook = [
            u32_attribute(1, chain.hook),
            u32_attribute(2, libc::NF_IP_PRI_NAT_DST),
        ];
        let attributes = [
            table(),
            text_attribute(3, chain.name),
            nested(4, &hook),
            text_attribute(7, c"nat"),
        ];
        batch.push(create(libc::NFT_MSG_NEWCHAIN, &attributes));
        for rule in chain.rules {
            let attributes = [table(), text_attribute(2, chain.name), nested(4, rule)];
            batch.push(create(libc::NFT_MSG_NEWRULE, &attributes));
        }
    }
    batch.push(batch_delimiter(libc::NFNL_MSG_BATCH_END));
    submit(Some(NETFILTER), &batch)
}

/// Loads the packet's property `key`.
pub fn meta(key: i32) -> Vec<u8> {
    expression(
        c"meta",
        &[u32_attribute(1, NFT_REG_1), u32_attribute(2, key)],
    )
}

/// Looks the packet's destination up as if the packet had `mark`.
pub fn route(lookup: Lookup, mark: u32) -> Vec<u8> {
    const BY_DESTINATION_AND_MARK: i32 = 2 | 4;
    let key = || u32_attribute(2, libc::NFT_META_MARK);
    let set_mark = |register| expression(c"meta", &[key(), u32_attribute(3, register)]);
    let fib = [
        u32_attribute(1, NFT_REG_1),
        u32_attribute(2, lookup as i32),
        u32_attribute(3, BY_DESTINATION_AND_MARK),
    ];
    [
        expression(c"meta", &[u32_attribute(1, NFT_REG_2), key()]),
        immediate(&mark.to_ne_bytes()),
        set_mark(NFT_REG_1),
        expression(c"fib", &fib),
        set_mark(NFT_REG_2),
    ]
    .concat()
}

pub fn destination_port_is(port: u16) -> Vec<u8> {
    const OFFSET: i32 = 2;
    let field = [
        u32_attribute(1, NFT_REG_1),
        u32_attribute(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER),
        u32_attribute(3, OFFSET),
        u32_attribute(4, size_of_val(&port) as i32),
    ];
    [expression(c"payload", &field), equals(&port.to_be_bytes())].concat()
}

pub fn equals(value: &[u8]) -> Vec<u8> {
    compare(libc::NFT_CMP_EQ, value)
}

pub fn differs(value: &[u8]) -> Vec<u8> {
    compare(libc::NFT_CMP_NEQ, value)
}

pub fn accept() -> Vec<u8> {
    let verdict = nested(2, &[nested(2, &[u32_attribute(1, libc::NF_ACCEPT)])]);
    expression(
        c"immediate",
        &[u32_attribute(1, libc::NFT_REG_VERDICT), verdict],
    )
}

pub fn redirect_to(port: u16) -> Vec<u8> {
    [
        immediate(&port.to_be_bytes()),
        expression(c"redir", &[u32_attribute(1, NFT_REG_1)]),
    ]
    .concat()
}

fn compare(operator: i32, value: &[u8]) -> Vec<u8> {
    expression(
        c"cmp",
        &[
            u32_attribute(1, NFT_REG_1),
            u32_attribute(2, operator),
            nested(3, &[attribute(1, value)]),
        ],
    )
}

fn immediate(value: &[u8]) -> Vec<u8> {
    expression(
        c"immediate",
        &[
            u32_attribute(1, NFT_REG_1),
            nested(2, &[attribute(1, value)]),
        ],
    )
}

fn expression(name: &CStr, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text_attribute(1, name), nested(2, attributes)])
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

fn u32_attribute(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text_attribute(kind: u16, text: &CStr) -> Vec<u8> {
    attribute(kind, text.to_bytes_with_nul())
}
