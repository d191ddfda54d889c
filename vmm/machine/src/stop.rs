//! Why a guest ended, in more detail than callers see.

use spacelet_devices::DeviceError;
use spacelet_error::{Error, StopReason};

#[derive(Debug, Clone)]
pub(crate) struct Stop {
    pub(crate) reason: StopReason,
    /// Set if KVM gave up on the guest's code, rather than the host or a device failing.
    pub(crate) unexpected_exit: Option<UnexpectedExit>,
}

/// An exit of a vCPU that the machine doesn't handle, such as KVM's internal error.
#[derive(Debug, Clone, thiserror::Error)]
#[error("KVM stopped with {0}")]
pub(crate) struct UnexpectedExit(pub(crate) String);

impl From<StopReason> for Stop {
    fn from(reason: StopReason) -> Self {
        Self {
            reason,
            unexpected_exit: None,
        }
    }
}

impl From<UnexpectedExit> for Stop {
    fn from(exit: UnexpectedExit) -> Self {
        Self {
            reason: StopReason::HostFailure(exit.to_string()),
            unexpected_exit: Some(exit),
        }
    }
}

impl From<DeviceError> for Stop {
    fn from(fault: DeviceError) -> Self {
        Self::from(match fault {
            DeviceError::Host(_) | DeviceError::Storage(_) => {
                StopReason::HostFailure(fault.to_string())
            }
            _ => StopReason::Misbehaved(fault.to_string()),
        })
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        StopReason::HostFailure(error.to_string()).into()
    }
}
