//! The process that serves one folder to one guest. It is jailed to that folder.

mod jail;
mod seccomp;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use spacelet_mount::{Reserve, Root};

use crate::ipc::{MessageSocket, receive};
use crate::messages::{MountRequest, ReserveRequest, ReserveResponse, SetupResponse};
use crate::sys;

/// The server's `main`. It ends when the guest's stream closes.
pub fn main() -> ! {
    let supervisor = MessageSocket(sys::init_process(c"spacelet-mount"));
    // The supervisor takes the closing of this socket for the end of the process.
    let supervisor: &'static MessageSocket = Box::leak(supervisor.into());
    if let Ok(Some(request)) = receive::<MountRequest>(&supervisor.0) {
        let stream = UnixStream::from(OwnedFd::from(request.stream));
        match set_up(request.folder.into(), request.writable, request.strict) {
            Ok((root, jail_gaps)) => {
                if supervisor.send(&SetupResponse::Ready { jail_gaps }).is_ok() {
                    let reserve = request.has_quota.then(|| reserve_from(supervisor));
                    spacelet_mount::serve(root, &stream, reserve);
                }
            }
            Err(error) => drop(supervisor.send(&SetupResponse::Failed {
                error: error.to_string(),
            })),
        }
    }
    sys::exit()
}

/// Also returns the layers of the jail that this host refused.
fn set_up(folder: OwnedFd, writable: bool, strict: bool) -> io::Result<(Root, Vec<String>)> {
    let (root, gaps) = jail::enter(folder, writable)?;
    if strict && !gaps.is_empty() {
        let gaps = gaps.join(", and without ");
        return Err(io::Error::other(format!(
            "its jail would go without {gaps}"
        )));
    }
    seccomp::confine().map_err(io::Error::other)?;
    Ok((root, gaps))
}

fn reserve_from(supervisor: &'static MessageSocket) -> Reserve {
    Box::new(move |bytes, unlinked| {
        let response = supervisor
            .send(&ReserveRequest { bytes, unlinked })
            .and_then(|()| receive(&supervisor.0));
        matches!(response, Ok(Some(ReserveResponse { granted: true })))
    })
}
