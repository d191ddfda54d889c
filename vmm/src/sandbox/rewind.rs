//! Puts a sandbox back in the state that it started from, in the same worker.

use std::sync::{Arc, LazyLock};

use spacelet_error::{Error, Result};
use spacelet_machine::arch::has_nested_paging;
use tracing::debug;

use super::guest::{resume_copy_request, resume_request};
use super::handle::{Sandbox, SandboxState};
use super::mode::{Mode, Wait};
use super::timeouts::default_deadline;
use crate::saving::SnapshotChain;

static HAS_NESTED_PAGING: LazyLock<bool> = LazyLock::new(has_nested_paging);

impl<M: Mode> Sandbox<M> {
    /// Puts the sandbox's memory, processes and disk back as they were at its start, with fresh
    /// randomness and the present time. That is much faster than starting another sandbox. It first
    /// waits for a [`run`](Self::run) to end.
    ///
    /// Its connections are closed, its denials dropped, and handles on its processes and contexts
    /// fail from then on. It keeps its id, its policy and its totals of [usage](Self::usage).
    ///
    /// It also keeps its worker process, so code that broke out of the guest would outlast a
    /// rewind. Use it between one owner's programs, and start a new sandbox for another owner.
    ///
    /// It fails, and changes nothing, if the sandbox has mounts, was booted, or a fork or a save of
    /// it has been tried. A fork itself, and a sandbox that was resumed, can be rewound.
    pub fn rewind(&self) -> M::Result<'static, ()> {
        self.offload(async |state| state.rewind().await)
    }
}

impl SandboxState {
    async fn rewind(&self) -> Result<()> {
        let guest = &self.guest;
        let worker = guest.worker();
        let call = self.control().await;
        let chain = self.chain();
        if let Some(cause) = self.obstacle_to_rewind(&chain) {
            let problem = format!("can't be rewound, since {cause}");
            return Err(Error::invalid("the sandbox", problem));
        }
        // Otherwise a caller that still waits for this response would find the connection closed.
        guest
            .wait_for_resume(Wait::Block, default_deadline())
            .await?;
        debug!("rewinding the sandbox");
        if call.rewinds == 0 {
            worker.prepare_rewind(chain.files())?;
        }
        let resume = if chain.is_captured() {
            resume_copy_request(&guest.id)?
        } else {
            resume_request()?
        };
        worker.rewind(guest.replace_control(&resume)?)?;
        self.egress.close_connections().await;
        self.egress.proxy.take_denials();
        worker.resume()
    }

    fn obstacle_to_rewind(&self, chain: &Arc<SnapshotChain>) -> Option<&'static str> {
        if !self.settings.mounts.is_empty() {
            return Some("it has mounts, whose folders would keep its changes");
        }
        if self.origin.as_ptr() != Arc::as_ptr(chain) {
            return Some("it was booted, or a fork or a save of it has been tried");
        }
        (!*HAS_NESTED_PAGING).then_some("this host's KVM does not use nested paging")
    }
}
