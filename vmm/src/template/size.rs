//! The size of a template's machine.

use spacelet_error::Result;
use spacelet_machine::config::{MAX_MEMORY, MIB, check_shape, check_size};

/// Less memory can't hold the kernel and both interpreters.
const MIN_MEMORY: u64 = 128 * MIB;
const MIN_DISK: u64 = 16 * MIB;
const MAX_DISK: u64 = 1 << 40;

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct MachineSize {
    pub(crate) cpus: u8,
    pub(crate) memory: u64,
    pub(crate) disk: u64,
}

impl MachineSize {
    pub(crate) fn check(self) -> Result<()> {
        check_size("the memory size", self.memory, MIN_MEMORY, MAX_MEMORY)?;
        check_size("the disk size", self.disk, MIN_DISK, MAX_DISK)?;
        check_shape(self.cpus, self.memory)
    }
}
