//! The loopback interface, which has all of the guest's addresses.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use libc::{
    AF_INET, AF_INET6, IFA_LABEL, IFA_LOCAL, NLM_F_CREATE, RT_SCOPE_HOST, RT_SCOPE_UNIVERSE,
    RTM_NEWADDR, RTM_SETLINK,
};

use super::netlink::{attribute, request, submit};

pub const LOOPBACK_INDEX: u32 = 1;

// With `AI_ADDRCONFIG`, glibc resolves a family's names, `localhost` included, only if the machine
// has an address of that family besides 127.0.0.1 and ::1.
pub const SECOND_IPV4: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
pub const SECOND_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x7061, 0x6365, 0, 0, 0, 0, 1);

pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

/// Brings `lo` up, and adds the second address of each family.
pub fn bring_up() -> io::Result<()> {
    let index = LOOPBACK_INDEX.to_ne_bytes();
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    // A `struct ifinfomsg`: no family or type, the index, the flags, and the mask of flags to
    // change.
    let link = [[0; 4], index, up, up].concat();
    // Each a `struct ifaddrmsg`: the family, the prefix length, no flags, the scope and the index.
    let ipv4 = [[AF_INET as u8, 8, 0, RT_SCOPE_HOST], index].concat();
    let ipv6 = [[AF_INET6 as u8, 128, 0, RT_SCOPE_UNIVERSE], index].concat();
    submit(
        None,
        &[
            request(RTM_SETLINK, 0, &link, &[]),
            request(
                RTM_NEWADDR,
                NLM_F_CREATE,
                &ipv4,
                &[
                    attribute(IFA_LOCAL, &SECOND_IPV4.octets()),
                    attribute(IFA_LABEL, b"lo:1\0"),
                ],
            ),
            request(
                RTM_NEWADDR,
                NLM_F_CREATE,
                &ipv6,
                &[attribute(IFA_LOCAL, &SECOND_IPV6.octets())],
            ),
        ],
    )
}
