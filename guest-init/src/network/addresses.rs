//! The guest's own addresses, all on the loopback interface.

use std::net::{Ipv4Addr, Ipv6Addr};

// With `AI_ADDRCONFIG`, glibc resolves a family's names, `localhost` included, only if the machine
// has an address of that family besides 127.0.0.1 and ::1.
pub const SECOND_IPV4: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
pub const SECOND_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd73, 0x7061, 0x6365, 0, 0, 0, 0, 1);

pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
