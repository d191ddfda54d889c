//! What sandboxes are started from.

use std::sync::Arc;

use spacelet_worker::supervisor::Zygote;

use super::SnapshotChain;
use crate::network::Gateway;

/// All that is needed to start a sandbox. Each template, fork and resume has a `SandboxSource`.
#[derive(Debug, Clone)]
pub(crate) struct SandboxSource {
    pub(crate) zygote: Arc<Zygote>,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) chain: Arc<SnapshotChain>,
}

impl SandboxSource {
    pub(crate) fn new(zygote: Arc<Zygote>, gateway: Arc<Gateway>, chain: SnapshotChain) -> Self {
        Self {
            zygote,
            gateway,
            chain: Arc::new(chain),
        }
    }
}
