//! What a sandbox takes from the host.

use std::collections::BTreeMap;
use std::time::Duration;

use spacelet_error::Result;

use super::handle::Sandbox;
use super::mode::Mode;

/// What a sandbox has used, as the host measures it. A fork or a resume starts the counts of time
/// and traffic again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The time that its vCPUs and devices have run. The proxy's time is left out.
    pub cpu_time: Duration,
    /// The bytes of the host's memory that it has taken: the pages that it has written, and those
    /// that were copied ahead for it. What it inherited is left out.
    pub memory: u64,
    /// The bytes of the host's disk that its writable disk holds, those that it inherited
    /// included. A write counts once the guest's kernel has passed it on, and a deletion frees
    /// none.
    pub disk: u64,
    /// The part of `disk` that it has written since it was started, forked or saved.
    pub unshared_disk: u64,
    /// The bytes that it has sent through the proxy.
    pub sent: u64,
    /// The bytes that it has received through the proxy.
    pub received: u64,
}

impl<M: Mode> Sandbox<M> {
    /// Measures the sandbox. It asks the guest nothing, so it neither waits for it nor trusts it.
    pub fn usage(&self) -> M::Result<'static, Usage> {
        self.offload(async |state| {
            let worker = state.guest.worker();
            let cpu_time = worker.cpu_time()?;
            let unshared_disk = worker.top_layer_bytes()?;
            Ok(Usage {
                cpu_time,
                memory: worker.own_memory()?,
                disk: unshared_disk + state.chain().disk.live_bytes(),
                unshared_disk,
                sent: state.egress.proxy.bytes_sent(),
                received: state.egress.proxy.bytes_received(),
            })
        })
    }

    /// [`Usage::unshared_disk`] alone, which is quick to read and never blocks.
    pub fn unshared_disk(&self) -> Result<u64> {
        self.worker().top_layer_bytes()
    }

    /// The size of each frozen layer of its disk, by a name that is the same in every sandbox that
    /// shares the layer. A layer that is in a store has its name in
    /// [`Saved::changed_files`](crate::Saved::changed_files).
    pub fn disk_layers(&self) -> BTreeMap<String, u64> {
        self.state.chain().disk.files()
    }
}
