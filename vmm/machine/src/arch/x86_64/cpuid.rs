//! What the guest is told about its CPU.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

pub(super) type Leaf = kvm_cpuid_entry2;

pub(super) const BASIC: u32 = 1;
const CACHES: u32 = 4;
pub(super) const FEATURES: u32 = 7;
const PERFORMANCE: u32 = 0xa;
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
pub(super) const XSAVE: u32 = 0xd;
const AMX: [u32; 2] = [0x1d, 0x1e];
pub(super) const KVM_FEATURES: u32 = 0x4000_0001;
pub(super) const EXTENDED: u32 = 0x8000_0001;
const POWER: u32 = 0x8000_0007;
pub(super) const ADDRESS_SIZES: u32 = 0x8000_0008;
const SVM: u32 = 0x8000_000a;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_PERFORMANCE: u32 = 0x8000_0022;

/// APIC ids of all vCPUs fit in this many bits, so they form one package.
const CORE_BITS: u32 = crate::config::MAX_CPUS.ilog2();

/// A mask with the bits at `positions` set.
pub(super) const fn bits<const N: usize>(positions: [u32; N]) -> u32 {
    let mut mask = 0;
    let mut index = 0;
    while index < N {
        mask |= 1 << positions[index];
        index += 1;
    }
    mask
}

/// Reduces what KVM supports to what a snapshot can hold, and drops what varies between calls.
pub(super) fn filter_supported(supported: &[Leaf]) -> Vec<Leaf> {
    let dropped = [PERFORMANCE, SVM, AMD_TOPOLOGY, AMD_PERFORMANCE];
    let mut leaves = supported.to_vec();
    leaves.retain(|leaf| {
        ![&dropped[..], &TOPOLOGY, &AMX]
            .concat()
            .contains(&leaf.function)
    });
    for leaf in &mut leaves {
        match (leaf.function, leaf.index) {
            (BASIC, _) => {
                leaf.ebx &= 0xffff;
                // Off: MONITOR, VMX, SMX, PDCM. On: the TSC deadline timer, "hypervisor".
                leaf.ecx = leaf.ecx & !bits([3, 5, 6, 15]) | bits([24, 31]);
            }
            (CACHES, _) => leaf.eax &= 0x3fff,
            (FEATURES, 0) => {
                // Microcode updates withdraw TSX, so no program may come to depend on it.
                leaf.ebx &= !bits([2, 4, 11, 25]); // SGX, TSX, processor trace
                leaf.ecx &= !bits([5, 7, 30]); // WAITPKG, shadow stacks, SGX launch
                leaf.edx &= !bits([16, 19, 20, 22, 24, 25]); // TSX, branch records, IBT, AMX
            }
            (FEATURES, 1) => leaf.eax &= !bits([17, 21]), // FRED, AMX
            (XSAVE, 0) => leaf.eax &= !bits([17, 18]),    // AMX
            (XSAVE, 1) => leaf.ecx = 0,                   // supervisor state
            // Only these: no I/O delay, kvm-clock and its stable bit, and the paravirtual EOI,
            // unhalt, IPI and yield. So no asynchronous page faults.
            (KVM_FEATURES, _) => leaf.eax &= bits([1, 3, 24, 6, 7, 11, 13]),
            (EXTENDED, _) => leaf.ecx &= !bits([2, 22, 23]), // SVM, topology, counters
            // With no invariant TSC Linux keeps to kvm-clock, which is right at any TSC rate.
            (POWER, _) => leaf.edx = 0,
            (ADDRESS_SIZES, _) => leaf.ecx = 0,
            _ => {}
        }
    }
    leaves
}

/// Adds the topology: vCPU `id` is one of `count` single-threaded cores.
pub(super) fn for_vcpu(offered: &[Leaf], id: u32, count: u32) -> Vec<Leaf> {
    let mut leaves = offered.to_vec();
    for leaf in &mut leaves {
        match leaf.function {
            BASIC => {
                leaf.ebx |= id << 24 | count << 16;
                leaf.edx |= u32::from(count > 1) << 28;
            }
            CACHES if leaf.eax != 0 => {
                let is_level_3 = leaf.eax >> 5 & 7 == 3;
                leaf.eax |= (count - 1) << 26 | if is_level_3 { (count - 1) << 14 } else { 0 };
            }
            ADDRESS_SIZES => leaf.ecx = CORE_BITS << 12 | (count - 1),
            _ => {}
        }
    }
    for function in TOPOLOGY {
        let level = |index: u32, shift, members| Leaf {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: shift,
            ebx: members,
            ecx: (index + 1) << 8 | index,
            edx: id,
            ..Leaf::default()
        };
        leaves.extend([level(0, 0, 1), level(1, CORE_BITS, count)]);
    }
    leaves
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::arch::x86_64) fn all_features(function: u32) -> Leaf {
        Leaf {
            function,
            eax: u32::MAX,
            ebx: u32::MAX,
            ecx: u32::MAX,
            edx: u32::MAX,
            ..Leaf::default()
        }
    }

    #[test]
    fn state_that_a_snapshot_lacks_is_hidden() {
        let leaves = filter_supported(
            &[BASIC, FEATURES, XSAVE, KVM_FEATURES, EXTENDED, SVM].map(all_features),
        );
        let [basic, features, xsave, kvm, extended] = leaves[..] else {
            panic!("the SVM leaf is still there");
        };
        assert_eq!(basic.ecx & 1 << 5, 0, "VMX");
        assert_eq!(extended.ecx & 1 << 2, 0, "SVM");
        assert_eq!(features.ebx & 1 << 11, 0, "RTM");
        assert_eq!(features.edx & 1 << 24, 0, "AMX tiles");
        assert_eq!(xsave.eax & 3 << 17, 0, "AMX state");
        assert_eq!(
            kvm.eax & (1 << 4 | 1 << 10 | 1 << 14),
            0,
            "async page faults"
        );
    }

    #[test]
    fn the_offer_is_the_same_whichever_core_asked() {
        let from_core = |apic_id: u32| Leaf {
            ebx: apic_id << 24 | 0x800,
            ..all_features(BASIC)
        };
        assert_eq!(
            filter_supported(&[from_core(0)]),
            filter_supported(&[from_core(5)])
        );
    }
}
