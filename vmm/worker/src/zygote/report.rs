//! A worker's events for the supervisor. A failure to send is ignored, since it means that the
//! supervisor has gone.

use std::fs::File;

use spacelet_error::StopReason;

use crate::ipc::MessageSocket;
use crate::messages::Event;

pub(super) fn stopped(socket: &MessageSocket, reason: StopReason, console: String) {
    let _ = socket.send(&Event::<File>::Stopped { reason, console });
}

pub(super) fn failure(socket: &MessageSocket, error: &impl ToString) {
    stopped(
        socket,
        StopReason::HostFailure(error.to_string()),
        String::new(),
    );
}
