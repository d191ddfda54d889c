//! Just enough netlink to configure the kernel, since an image may have neither `ip` nor `nft`.

use std::io;

use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

const HEADER_BYTES: usize = 16;
const NLA_F_NESTED: u16 = 1 << 15;

/// An attribute: its length and type, then `value`, padded.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}

/// A request: the netlink header, the family's own `header`, then `attributes`.
pub fn request(kind: u16, flags: i32, header: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = [header, &attributes.concat()].concat();
    let length = (HEADER_BYTES + body.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | flags) as u16;
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &body,
    ]
    .concat()
}

/// The kernel acts on `requests` within the send, and answers only those that fail.
pub fn submit(protocol: Option<Protocol>, requests: &[Vec<u8>]) -> io::Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
    send(&socket, &requests.concat(), SendFlags::empty())?;
    let mut answer = [0; HEADER_BYTES + 4];
    match recv(&socket, &mut answer, RecvFlags::empty()) {
        Err(rustix::io::Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => {
            let [.., byte0, byte1, byte2, byte3] = answer;
            let negated_errno = i32::from_ne_bytes([byte0, byte1, byte2, byte3]);
            Err(io::Error::from_raw_os_error(-negated_errno))
        }
    }
}
