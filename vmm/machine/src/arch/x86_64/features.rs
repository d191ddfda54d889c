//! Compares the CPU that a guest was told of with the one that it is to be restored on.

use super::cpuid::{ADDRESS_SIZES, BASIC, EXTENDED, FEATURES, KVM_FEATURES, Leaf, XSAVE, bits};

/// A leaf's function and index, and a mask for each of its registers.
pub(super) type Masks = (u32, u32, [u32; 4]);

const ALL: u32 = u32::MAX;
const FEATURE_BITS: [Masks; 8] = [
    (BASIC, 0, [0, 0, ALL, ALL]),
    (FEATURES, 0, [0, ALL, ALL, ALL]),
    (FEATURES, 1, [ALL, 0, 0, ALL]),
    (XSAVE, 0, [ALL, 0, 0, ALL]),
    (XSAVE, 1, [ALL, 0, 0, 0]),
    (KVM_FEATURES, 0, [ALL, 0, 0, 0]),
    (EXTENDED, 0, [0, 0, ALL, ALL]),
    (ADDRESS_SIZES, 0, [0, ALL, 0, 0]),
];

/// What only a kernel's defences against speculation use. These bits change with the microcode.
#[rustfmt::skip]
const MITIGATIONS: [Masks; 2] = [
    // SRBDS_CTRL, MD_CLEAR, IBRS, STIBP, L1D_FLUSH, ARCH_CAPABILITIES, CORE_CAPABILITIES, SSBD
    (FEATURES, 0, [0, 0, 0, bits([9, 10, 26, 27, 28, 29, 30, 31])]),
    // AMD's IBPB, IBRS and STIBP with their hints, SSBD in three forms, PSFD, BTC_NO, IBPB_RET
    (ADDRESS_SIZES, 0, [0, bits([12, 14, 15, 16, 17, 18, 19, 24, 25, 26, 28, 29, 30]), 0, 0]),
];

/// Performance hints. Code that was selected by these bits also runs correctly without them.
const HINTS: [Masks; 2] = [
    // Lock elision, two deprecations in the x87, fast strings; and in edx, fast short strings and
    // two ways in which TSX is turned off
    (FEATURES, 0, [0, bits([4, 6, 9, 13]), 0, bits([4, 11, 13])]),
    // More kinds of fast short strings
    (FEATURES, 1, [bits([10, 11, 12]), 0, 0, 0]),
];

/// RTM and TSXLDTRK. Where a microcode update withdraws them, each transaction aborts, which
/// programs must expect anyway. On another model they may be illegal instructions.
const TRANSACTIONS: [Masks; 1] = [(FEATURES, 0, [0, bits([11]), 0, bits([16])])];

fn registers(leaves: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    leaves
        .iter()
        .find(|leaf| (leaf.function, leaf.index) == (function, index))
        .map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

/// The vendor, model and features. Not the caches, which differ between the cores of some CPUs.
pub(super) fn identity(leaves: &[Leaf]) -> Vec<u32> {
    let model = [
        (0, 0, [ALL; 4]),
        (BASIC, 0, [ALL, 0, 0, 0]),
        (ADDRESS_SIZES, 0, [ALL, 0, 0, 0]),
    ];
    let masked = |(function, index, masks): Masks| {
        registers(leaves, function, index)
            .into_iter()
            .zip(masks)
            .map(|(value, mask)| value & mask)
    };
    model
        .into_iter()
        .chain(FEATURE_BITS)
        .flat_map(masked)
        .collect()
}

/// The vendor, and the features that a program can depend on.
pub(super) fn portable_identity(leaves: &[Leaf]) -> Vec<u32> {
    let ignored = [MITIGATIONS, HINTS].concat();
    let mut words = registers(leaves, 0, 0)[1..].to_vec();
    for (function, index, masks) in FEATURE_BITS.map(|masks| without_bits(masks, &ignored)) {
        let values = registers(leaves, function, index).into_iter();
        words.extend(values.zip(masks).map(|(value, mask)| value & mask));
    }
    words
}

/// Names something that a program in the guest can depend on, and that `host` doesn't offer.
pub(super) fn first_missing(guest: &[Leaf], host: &[Leaf]) -> Option<String> {
    if registers(guest, 0, 0)[1..] != registers(host, 0, 0)[1..] {
        return Some("the same vendor".into());
    }
    let mut ignored = [MITIGATIONS, HINTS].concat();
    let model = |leaves| registers(leaves, BASIC, 0)[0];
    if model(guest) == model(host) {
        ignored.extend(TRANSACTIONS);
    }
    let compared = FEATURE_BITS.map(|masks| without_bits(masks, &ignored));
    first_missing_of(&compared, guest, host)
}

/// Names a defence that the guest's kernel may be using, and that `host` doesn't offer.
pub(super) fn first_missing_mitigation(guest: &[Leaf], host: &[Leaf]) -> Option<String> {
    first_missing_of(&MITIGATIONS, guest, host)
}

fn without_bits((function, index, mut masks): Masks, ignored: &[Masks]) -> Masks {
    for (other_function, other_index, others) in ignored {
        if (*other_function, *other_index) == (function, index) {
            masks = std::array::from_fn(|register| masks[register] & !others[register]);
        }
    }
    (function, index, masks)
}

pub(super) fn first_missing_of(
    compared: &[Masks],
    guest: &[Leaf],
    host: &[Leaf],
) -> Option<String> {
    for &(function, index, masks) in compared {
        let wanted = registers(guest, function, index);
        let present = registers(host, function, index);
        for (position, register) in ["eax", "ebx", "ecx", "edx"].into_iter().enumerate() {
            if let missing @ 1.. = wanted[position] & !present[position] & masks[position] {
                let bit = missing.trailing_zeros();
                return Some(format!("CPUID {function:#x}.{index} {register} bit {bit}"));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::cpuid::tests::all_features;
    use super::*;

    #[test]
    fn features_are_part_of_the_identity_and_caches_are_not() {
        const CACHES: u32 = 4;
        assert_ne!(identity(&[all_features(FEATURES)]), identity(&[]));
        assert_eq!(identity(&[all_features(CACHES)]), identity(&[]));
    }

    #[test]
    fn a_missing_feature_is_named_and_an_extra_one_is_fine() {
        let full = [all_features(FEATURES)];
        let mut reduced = full;
        reduced[0].ebx &= !(1 << 5);
        assert_eq!(
            first_missing(&full, &reduced).unwrap(),
            "CPUID 0x7.0 ebx bit 5"
        );
        assert_eq!(first_missing(&reduced, &full), None);
    }

    #[test]
    fn other_microcode_matters_only_to_a_kernel_with_mitigations() {
        let before = [FEATURES, ADDRESS_SIZES].map(all_features);
        let mut after = before;
        after[0].edx &= !bits([4, 10, 26, 31]); // FSRM, MD_CLEAR, IBRS, SSBD
        after[1].ebx &= !bits([12, 26]); // IBPB, SSB_NO
        assert_eq!(first_missing(&before, &after), None);
        assert_eq!(
            first_missing_mitigation(&before, &after).unwrap(),
            "CPUID 0x7.0 edx bit 10"
        );
    }

    #[test]
    fn transactions_may_be_withdrawn_only_on_the_same_model() {
        let before = [BASIC, FEATURES].map(all_features);
        let mut after = before;
        after[1].ebx &= !bits([4, 11]); // HLE, RTM
        assert_eq!(first_missing(&before, &after), None);
        after[0].eax = 0x806ec;
        assert_eq!(
            first_missing(&before, &after).unwrap(),
            "CPUID 0x7.0 ebx bit 11"
        );
    }
}
