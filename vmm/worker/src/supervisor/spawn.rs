//! Asks a zygote for a worker.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::ioctl_fionbio;
use rustix::net::SocketFlags;
use spacelet_error::{During, Result};
use tracing::debug;

use super::capture::FileBacking;
use super::cgroup::Cgroups;
use super::worker::Worker;
use super::zygote::Zygote;
use crate::ipc::MessageSocket;
use crate::messages::{LayerFiles, Preparation, SpawnRequest};

impl Zygote {
    /// Asks for a worker, without waiting for it. Also returns the guest's control connection, on
    /// which the guest will find `first_bytes`, and the socket for its outbound connections.
    pub fn spawn(
        self: &Arc<Self>,
        first_bytes: &[u8],
        preparation: Preparation,
    ) -> Result<(Worker, UnixStream, MessageSocket)> {
        self.spawn_from_layers(first_bytes, preparation, None)
    }

    /// As [`spawn`](Self::spawn). With `layers`, the worker starts from those instead.
    pub fn spawn_from_layers(
        self: &Arc<Self>,
        first_bytes: &[u8],
        preparation: Preparation,
        layers: Option<LayerFiles<BorrowedFd<'_>>>,
    ) -> Result<(Worker, UnixStream, MessageSocket)> {
        debug!(
            ?preparation,
            from_layers = layers.is_some(),
            "spawning a worker"
        );
        let top_layer = self.scratch_file()?;
        let zero_fill = FileBacking::Memory.create(self)?;
        let final_map = FileBacking::Memory.create(self)?;
        let cgroup = self.cgroups.as_ref().map(Cgroups::create).transpose()?;
        let (cgroup, cgroup_folder) = cgroup.unzip();
        let request = || -> io::Result<_> {
            let (socket, their_socket) = MessageSocket::pair(SocketFlags::empty())?;
            // A worker that reads no commands must not be able to block the supervisor.
            ioctl_fionbio(&socket.0, true)?;
            let (outbound, their_outbound) = MessageSocket::pair(SocketFlags::NONBLOCK)?;
            let (mut control, their_control) = UnixStream::pair()?;
            control.write_all(first_bytes)?;
            self.send(&SpawnRequest {
                socket: their_socket.0.as_fd(),
                control: their_control.as_fd(),
                outbound: their_outbound.0.as_fd(),
                top_layer: top_layer.as_fd(),
                final_map: final_map.as_fd(),
                zero_fill: zero_fill.as_fd(),
                cgroup: cgroup_folder.as_ref().map(File::as_fd),
                layers,
                preparation,
            })?;
            Ok((socket, control, outbound))
        };
        let (socket, control, outbound) =
            request().during("ask the zygote process for a sandbox")?;
        let worker = Worker::new(
            socket,
            top_layer,
            zero_fill,
            final_map,
            cgroup,
            self.clone(),
        );
        Ok((worker, control, outbound))
    }
}
