//! The kernel that a VM boots, the VM's size, and the limits on that size.

use std::fs::File;

use spacelet_error::{Error, Result};

/// The most vCPUs in a VM.
pub const MAX_CPUS: u8 = 8;
pub(crate) const MAX_DISKS: usize = 8;
/// One mebibyte.
pub const MIB: u64 = 1 << 20;
/// A VM's memory in bytes, unless it is set.
pub const DEFAULT_MEMORY: u64 = 512 * MIB;
const MIN_MEMORY: u64 = 2 * MIB;
/// The most memory in a VM, in bytes.
pub const MAX_MEMORY: u64 = 64 << 30;

/// A kernel to boot, and the size of the machine.
#[derive(Debug)]
#[non_exhaustive]
pub struct BootConfig {
    /// An ELF `vmlinux` or a `bzImage`.
    pub kernel: File,
    /// The initial RAM disk.
    pub initrd: Option<File>,
    /// The kernel's parameters.
    pub cmdline: String,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The memory in bytes.
    pub memory: u64,
}

impl BootConfig {
    /// Boots `kernel`, an ELF `vmlinux` or a `bzImage`, with 1 vCPU and 512 MiB.
    pub fn new(kernel: File) -> Self {
        Self {
            kernel,
            initrd: None,
            cmdline: String::new(),
            cpus: 1,
            memory: DEFAULT_MEMORY,
        }
    }

    /// Sets the initial RAM disk.
    #[must_use]
    pub fn initrd(mut self, initrd: File) -> Self {
        self.initrd = Some(initrd);
        self
    }

    /// Sets kernel parameters, which follow those for the console, rebooting and the devices.
    #[must_use]
    pub fn cmdline(mut self, parameters: impl Into<String>) -> Self {
        self.cmdline = parameters.into();
        self
    }

    /// Sets the number of vCPUs, from 1 to 8.
    #[must_use]
    pub fn cpus(mut self, count: u8) -> Self {
        self.cpus = count;
        self
    }

    /// Sets the memory in bytes: whole MiB, up to 64 GiB. The host pays only for pages in use.
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }
}

/// Fails unless a VM can have this many vCPUs and bytes of memory.
pub fn check_shape(cpus: u8, memory: u64) -> Result<()> {
    if !(1..=MAX_CPUS).contains(&cpus) {
        return Err(Error::invalid(
            "the number of CPUs",
            format!("is {cpus}, but must be from 1 to {MAX_CPUS}"),
        ));
    }
    check_size("the memory size", memory, MIN_MEMORY, MAX_MEMORY)
}

/// Fails unless `bytes` is whole MiB from `min` to `max`. The error calls the size `what`.
pub fn check_size(what: &str, bytes: u64, min: u64, max: u64) -> Result<()> {
    if (min..=max).contains(&bytes) && bytes.is_multiple_of(MIB) {
        return Ok(());
    }
    Err(Error::invalid(
        what,
        format!(
            "is {} MiB, but must be whole MiB from {} MiB to {} GiB",
            bytes as f64 / MIB as f64,
            min / MIB,
            max >> 30
        ),
    ))
}
