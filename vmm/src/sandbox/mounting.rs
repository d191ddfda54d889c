//! Gives a guest its mounts.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use spacelet_error::{During, Result};
use spacelet_protocol::service::Request;

use super::call::ServiceCall;
use super::guest::Guest;
use super::mode::Wait;
use crate::mount::Mount;

/// A mount that the guest has already, as a copy does, gets a new server.
pub(super) async fn attach(guest: &Arc<Guest>, mounts: &[Mount]) -> Result<()> {
    for mount in mounts {
        let request = Request::Mount {
            path: mount.guest_path().as_os_str().as_bytes().to_vec().into(),
            writable: mount.is_writable(),
        };
        let call = ServiceCall::open(Arc::downgrade(guest), None, Wait::Block, Ok(request)).await?;
        // guest-init sends nothing more until the server has, so no bytes are left in the call.
        call.receive_done().await?;
        let stream = call.connection.socket.try_clone();
        let stream = stream.during("keep a mount's stream")?;
        mount.serve(stream, &guest.worker().zygote.jail)?;
    }
    Ok(())
}
