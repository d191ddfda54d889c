//! The MP table (Intel's MultiProcessor Specification 1.4), which lists CPUs and interrupt lines.
//! It is all that Linux needs in place of ACPI, and is parsed much sooner.

use super::ioapic;
use super::layout::{IOAPIC, LAPIC, MP_TABLE};

const REVISION: u8 = 4;
const POINTER_SIZE: u32 = 16;
const HEADER_SIZE: usize = 44;
const LAPIC_VERSION: u8 = 0x14;
const ISA_LINES: u8 = 16;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const ENABLED: u8 = 1;
const BOOTSTRAP: u8 = 2;

/// The floating pointer and the table, to be placed at [`MP_TABLE`].
pub(super) fn build(cpus: u8) -> Vec<u8> {
    let entries = entries(cpus);
    let body = entries.concat();
    let mut table = [
        b"PCMP".as_slice(),
        &((HEADER_SIZE + body.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"SPACELET",
        b"MICROVM     ",
        &[0; 6],
        &(entries.len() as u16).to_le_bytes(),
        &(LAPIC as u32).to_le_bytes(),
        &[0; 4],
        &body,
    ]
    .concat();
    table[7] = checksum(&table);

    let address = (MP_TABLE as u32 + POINTER_SIZE).to_le_bytes();
    let mut pointer = [b"_MP_".as_slice(), &address, &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

fn entries(cpus: u8) -> Vec<Vec<u8>> {
    let ioapic_id = cpus;
    let mut entries = Vec::from_iter((0..cpus).map(|id| {
        let flags = if id == 0 {
            ENABLED | BOOTSTRAP
        } else {
            ENABLED
        };
        [[PROCESSOR, id, LAPIC_VERSION, flags].as_slice(), &[0; 16]].concat()
    }));
    entries.push([[BUS, 0].as_slice(), b"ISA   "].concat());
    let ioapic = [IO_APIC, ioapic_id, ioapic::VERSION, ENABLED];
    entries.push([ioapic, (IOAPIC as u32).to_le_bytes()].concat());
    entries
        .extend((0..ISA_LINES).map(|line| vec![IO_INTERRUPT, 0, 0, 0, 0, line, ioapic_id, line]));
    entries
}

/// The byte that brings the sum to zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_table_is_well_formed_and_fits_its_kib() {
        let bytes = build(crate::config::MAX_CPUS);
        let (pointer, table) = bytes.split_at(16);
        assert_eq!((checksum(pointer), checksum(table)), (0, 0));
        assert_eq!(
            usize::from(u16::from_le_bytes([table[4], table[5]])),
            table.len()
        );
        assert!(bytes.len() <= 1024);
    }
}
