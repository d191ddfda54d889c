//! All that depends on the CPU's architecture. Another architecture would supply the same names.

mod x86_64;

pub use self::x86_64::*;
