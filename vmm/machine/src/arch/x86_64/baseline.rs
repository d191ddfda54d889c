//! Hides the features that only some CPUs have, so that guests can move between those CPUs.

use serde::{Deserialize, Serialize};
use spacelet_error::{Error, Result};

use super::cpuid::{ADDRESS_SIZES, BASIC, EXTENDED, FEATURES, Leaf, XSAVE, bits};
use super::features::{Masks, first_missing_of};

/// A level of the x86-64 psABI. A guest that boots with one can resume on any CPU of the same vendor
/// that reaches that level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CpuBaseline {
    /// With AVX2: Haswell, Zen, and later.
    #[serde(rename = "x86-64-v3")]
    V3,
    /// With AVX-512: Skylake's server models, Zen 4, and later.
    #[serde(rename = "x86-64-v4")]
    V4,
}

#[rustfmt::skip]
const V3: [Masks; 4] = [
    // SSE3, PCLMULQDQ, SSSE3, FMA, CMPXCHG16B, SSE4.1, SSE4.2, MOVBE, POPCNT, AES, XSAVE, AVX, F16C, RDRAND
    (BASIC, 0, [0, 0, bits([0, 1, 9, 12, 13, 19, 20, 22, 23, 25, 26, 28, 29, 30]), 0]),
    // FSGSBASE, BMI1, AVX2, SMEP, BMI2
    (FEATURES, 0, [0, bits([0, 3, 5, 7, 8]), 0, 0]),
    // The x87, SSE and AVX registers
    (XSAVE, 0, [bits([0, 1, 2]), 0, 0, 0]),
    // LAHF, LZCNT
    (EXTENDED, 0, [0, 0, bits([0, 5]), 0]),
];

#[rustfmt::skip]
const V4: [Masks; 2] = [
    // AVX-512 F, DQ, CD, BW and VL; RDSEED, ADX, SMAP
    (FEATURES, 0, [0, bits([16, 17, 28, 30, 31, 18, 19, 20]), 0, 0]),
    // The AVX-512 registers
    (XSAVE, 0, [bits([5, 6, 7]), 0, 0, 0]),
];

/// What every level keeps of each leaf that it changes.
#[rustfmt::skip]
const COMMON: [Masks; 7] = [
    // x2APIC, the TSC deadline timer, "hypervisor"; and all from the x87 to SSE2
    (BASIC, 0, [!0, !0, bits([21, 24, 31]), 0x078b_fbff]),
    // Fast strings and fast short strings, which are only hints
    (FEATURES, 0, [0, bits([9]), 0, bits([4])]),
    (FEATURES, 1, [0; 4]),
    (XSAVE, 0, [0, !0, !0, 0]),
    // XSAVEOPT
    (XSAVE, 1, [bits([0]), !0, 0, 0]),
    // SYSCALL, NX, RDTSCP, long mode; and AMD's copies of the basic leaf's bits
    (EXTENDED, 0, [!0, !0, 0, bits([11, 20, 27, 29]) | 0x0183_f3ff]),
    (ADDRESS_SIZES, 0, [!0, 0, !0, !0]),
];

impl CpuBaseline {
    pub(super) fn apply(self, leaves: &[Leaf]) -> Result<Vec<Leaf>> {
        let required = match self {
            Self::V3 => V3.to_vec(),
            Self::V4 => [&V3[..], &V4].concat(),
        };
        let as_leaf = |&(function, index, [eax, ebx, ecx, edx]): &Masks| Leaf {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Leaf::default()
        };
        for masks in &required {
            if let Some(missing) = first_missing_of(&[*masks], &[as_leaf(masks)], leaves) {
                let problem = format!("needs {missing}, which this machine lacks");
                return Err(Error::invalid("the CPU baseline", problem));
            }
        }
        let mut leaves = leaves.to_vec();
        for leaf in &mut leaves {
            let kept = COMMON.iter().chain(&required);
            let kept = kept
                .filter(|(function, index, _)| (*function, *index) == (leaf.function, leaf.index))
                .map(|(_, _, masks)| *masks)
                .reduce(|one, other| std::array::from_fn(|at| one[at] | other[at]));
            if let Some([eax, ebx, ecx, edx]) = kept {
                leaf.eax &= eax;
                leaf.ebx &= ebx;
                leaf.ecx &= ecx;
                leaf.edx &= edx;
            }
        }
        Ok(leaves)
    }
}

#[cfg(test)]
mod tests {
    use super::super::features::{first_missing, portable_identity};
    use super::*;

    /// A CPU with every feature.
    fn newest() -> Vec<Leaf> {
        let leaf = |(function, index, _): Masks| Leaf {
            function,
            index,
            eax: !0,
            ebx: !0,
            ecx: !0,
            edx: !0,
            ..Leaf::default()
        };
        COMMON.map(leaf).into()
    }

    /// Another model, without AVX-512, SHA, protection keys or XSAVES.
    fn older() -> Vec<Leaf> {
        let mut leaves = newest();
        leaves[0].eax = 0x306f2;
        leaves[1].ebx &= !bits([16, 29]);
        leaves[1].ecx = 0;
        leaves[3].eax = 7;
        leaves[4].eax = 1;
        leaves
    }

    #[test]
    fn with_a_baseline_a_guest_moves_to_an_older_cpu() {
        assert!(first_missing(&newest(), &older()).is_some());
        assert_ne!(portable_identity(&newest()), portable_identity(&older()));
        let [guest, other] = [newest(), older()].map(|cpu| CpuBaseline::V3.apply(&cpu).unwrap());
        assert_eq!(first_missing(&guest, &older()), None);
        assert_eq!(portable_identity(&guest), portable_identity(&other));
    }

    #[test]
    fn a_cpu_below_the_baseline_is_refused() {
        assert!(CpuBaseline::V4.apply(&newest()).is_ok());
        assert_eq!(
            CpuBaseline::V4.apply(&older()).unwrap_err().to_string(),
            "the CPU baseline needs CPUID 0x7.0 ebx bit 16, which this machine lacks"
        );
    }
}
