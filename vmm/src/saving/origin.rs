//! What sandboxes are started from.

use std::sync::Arc;

use spacelet_worker::supervisor::Zygote;

use super::Heritage;
use crate::network::Gateway;

/// All that is needed to start a sandbox. Each template, fork and resume has an `Origin`.
#[derive(Debug, Clone)]
pub(crate) struct Origin {
    pub(crate) zygote: Arc<Zygote>,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) heritage: Arc<Heritage>,
}

impl Origin {
    pub(crate) fn new(zygote: Arc<Zygote>, gateway: Arc<Gateway>, heritage: Heritage) -> Self {
        Self {
            zygote,
            gateway,
            heritage: Arc::new(heritage),
        }
    }
}
