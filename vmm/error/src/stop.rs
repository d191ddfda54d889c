//! Why a guest ended.

use serde::{Deserialize, Serialize};

/// Why a guest is no longer running.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StopReason {
    /// It asked for a reset, which is how a guest without ACPI shuts down.
    #[error("the guest shut itself down")]
    Rebooted,
    /// Its kernel panicked.
    #[error("the guest's kernel panicked")]
    Panicked,
    /// A vCPU faulted while handling a double fault.
    #[error("the guest triple-faulted")]
    TripleFault,
    /// It missed a deadline, and did not react to being told so.
    #[error("the guest stopped responding")]
    Unresponsive,
    /// It broke the rules of a device, or of the protocol with the host.
    #[error("the guest misbehaved: {0}")]
    Misbehaved(String),
    /// KVM or the monitor could not go on.
    #[error("the virtual machine failed: {0}")]
    HostFailure(String),
    /// The caller stopped it.
    #[error("the virtual machine was killed")]
    Killed,
    /// The caller paused it to disk, from where it can be resumed.
    #[error("the sandbox was paused to disk")]
    Paused,
}
