//! Which addresses are not on the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The IPv4 address that is embedded in an IPv6 address, or else the address itself.
pub(crate) fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else {
        return address;
    };
    match v6.segments() {
        // Mapped, NAT64 and 6to4.
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}

/// What kind of non-public address this is, or `None` for a public one.
pub(crate) fn non_public_kind(address: IpAddr, own_addresses: &[IpAddr]) -> Option<&'static str> {
    let inner = unwrap_ipv4(address);
    let kind = match inner {
        IpAddr::V4(v4) => kind_of_v4(v4),
        IpAddr::V6(v6) => kind_of_v6(v6),
    };
    if kind.is_none() && (own_addresses.contains(&address) || own_addresses.contains(&inner)) {
        return Some("an address of the host itself");
    }
    kind
}

const LOOPBACK: &str = "a loopback address";
const PRIVATE: &str = "a private address";
const LINK_LOCAL: &str = "a link-local address";
const RESERVED: &str = "a reserved address";

fn kind_of_v4(address: Ipv4Addr) -> Option<&'static str> {
    match address.octets() {
        [127, ..] => Some(LOOPBACK),
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => Some(PRIVATE),
        // Azure serves each VM its configuration at this public-looking address.
        [168, 63, 129, 16] => Some(PRIVATE),
        [169, 254, ..] => Some(LINK_LOCAL),
        [100, 64..=127, ..] => Some("a shared address"),
        [0 | 224..=255, ..]
        | [192, 0, 0 | 2, _]
        | [192, 88, 99, _]
        | [198, 18 | 19, ..]
        | [198, 51, 100, _]
        | [203, 0, 113, _] => Some(RESERVED),
        _ => None,
    }
}

fn kind_of_v6(address: Ipv6Addr) -> Option<&'static str> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Some(LOOPBACK),
        [0xfc00..=0xfdff, ..] => Some(PRIVATE),
        [0xfe80..=0xfebf, ..] => Some(LINK_LOCAL),
        // Protocol assignments, Teredo among them, and documentation.
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => Some(RESERVED),
        [0x2000..=0x3fff, ..] => None,
        _ => Some(RESERVED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The address, and for IPv4 each way of wrapping it in IPv6.
    fn forms(text: &str) -> Vec<IpAddr> {
        let address = text.parse().unwrap();
        let IpAddr::V4(v4) = address else {
            return vec![address];
        };
        let bits = u128::from(v4.to_bits());
        let wrapped = [
            0xffff << 32 | bits,
            0x64_ff9b << 96 | bits,
            0x2002 << 112 | bits << 80 | 1,
        ];
        wrapped
            .map(|bits| Ipv6Addr::from(bits).into())
            .into_iter()
            .chain([address])
            .collect()
    }

    #[test]
    fn special_ranges_are_not_public_however_wrapped() {
        let addresses = "0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.0 100.127.255.255 127.9.9.9 169.254.169.254
            168.63.129.16 172.16.0.0 172.31.255.255 192.0.0.192 192.0.2.1 192.168.1.1 198.19.0.1
            198.51.100.1 203.0.113.1 224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:0:a00:1
            64:ff9b:1::1 100::1 2001::1 2001:db8::1 3fff::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for address in addresses.split_whitespace().flat_map(forms) {
            assert!(non_public_kind(address, &[]).is_some(), "{address}");
        }
    }

    #[test]
    fn addresses_next_to_special_ranges_are_public_unless_they_are_the_hosts_own() {
        let addresses =
            "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0
            192.0.1.1 198.20.0.0 223.255.255.255 2001:200::1 2600::1";
        for text in addresses.split_whitespace() {
            for address in forms(text) {
                assert_eq!(non_public_kind(address, &[]), None, "{address}");
                assert!(
                    non_public_kind(address, &[text.parse().unwrap()]).is_some(),
                    "{address}"
                );
            }
        }
    }
}
