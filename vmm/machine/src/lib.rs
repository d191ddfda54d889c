#![doc = include_str!("../README.md")]

pub mod arch;
pub mod config;
mod hypervisor;
pub mod memory;
pub mod pages;
pub mod snapshot;
mod stop;
pub mod vm;

#[doc(inline)]
pub use arch::CpuBaseline;
#[doc(inline)]
pub use config::BootConfig;
pub use hypervisor::Hypervisor;
#[doc(inline)]
pub use snapshot::Snapshot;
pub use spacelet_error::{Error, Result, SnapshotProblem, StopReason};
#[doc(inline)]
pub use vm::{Attachments, Vm};

#[cfg(test)]
mod tests {
    #[test]
    fn the_readme_shows_the_boot_example() {
        assert!(include_str!("../README.md").contains(include_str!("../examples/boot.rs")));
    }
}
