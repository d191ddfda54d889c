//! Asks a zygote for a worker.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::ioctl_fionbio;
use rustix::net::SocketFlags;
use spacelet_error::{During, Result};

use super::cgroup::Cgroups;
use super::{Medium, Worker, Zygote};
use crate::link::{Link, link_pair};
use crate::messages::{Order, Preparation};

impl Zygote {
    /// Asks for a worker, without waiting for it. `first_bytes` will be waiting for its guest on
    /// the control connection, which is returned too, as is the link for its outbound connections.
    pub fn spawn(
        self: &Arc<Self>,
        first_bytes: &[u8],
        preparation: Preparation,
    ) -> Result<(Worker, UnixStream, Link)> {
        self.spawn_with(first_bytes, preparation, &[])
    }

    /// As [`spawn`](Self::spawn), with the files that [`Preparation::Inherit`] calls for.
    pub fn spawn_with(
        self: &Arc<Self>,
        first_bytes: &[u8],
        preparation: Preparation,
        inherited: &[BorrowedFd<'_>],
    ) -> Result<(Worker, UnixStream, Link)> {
        let layer = self.scratch_file()?;
        let growth = Medium::Memory.create(self)?;
        let final_map = Medium::Memory.create(self)?;
        let cgroup = self.cgroups.as_ref().map(Cgroups::create).transpose()?;
        let (cgroup, cgroup_folder) = cgroup.unzip();
        let order = || -> io::Result<_> {
            let (link, their_link) = link_pair(SocketFlags::empty())?;
            // A worker that reads no commands must not be able to hold us up.
            ioctl_fionbio(&link.0, true)?;
            let (connections, their_connections) = link_pair(SocketFlags::NONBLOCK)?;
            let (mut control, their_control) = UnixStream::pair()?;
            control.write_all(first_bytes)?;
            let own = [
                their_link.0.as_fd(),
                their_control.as_fd(),
                layer.as_fd(),
                their_connections.0.as_fd(),
                growth.as_fd(),
                final_map.as_fd(),
            ];
            let cgroup = cgroup_folder.as_ref().map(File::as_fd);
            self.order(
                &Order::Spawn(preparation),
                &[&own, cgroup.as_slice(), inherited].concat(),
            )?;
            Ok((link, control, connections))
        };
        let (link, control, connections) =
            order().during("ask the zygote process for a sandbox")?;
        Ok((
            Worker::new(link, layer, growth, final_map, cgroup, self.clone()),
            control,
            connections,
        ))
    }
}
