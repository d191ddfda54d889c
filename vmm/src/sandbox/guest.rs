//! Starts a guest in a worker.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use spacelet_error::Result;
use spacelet_worker::link::Link;
use spacelet_worker::messages::Preparation;
use spacelet_worker::supervisor::{Worker, Zygote};

use super::channel::{self, Channel};
use super::{Language, resume_request, working_sets};
use crate::saving::Origin;

/// A guest that is starting or running, and belongs to no sandbox yet.
#[derive(Debug)]
pub(super) struct Guest {
    pub(super) channel: Channel,
    pub(super) connections: Link,
}

impl Guest {
    /// Restores one. The request that renews its randomness and clock goes ahead of it.
    pub(super) fn spawn(zygote: &Arc<Zygote>, preparation: Preparation) -> Result<Self> {
        let resume = channel::frame(&resume_request()?)?;
        Ok(Self::new(zygote.spawn(&resume, preparation)?, true))
    }

    /// Starts one that `origin` hands down, or else its zygote's own.
    pub(super) fn inherit(
        origin: &Origin,
        wake: &[u8],
        language: Option<Language>,
    ) -> Result<Self> {
        let preparation = Preparation::Inherit(working_sets::set_for(language));
        let spawned = match origin.heritage.files() {
            Some(files) => origin.zygote.spawn_with(wake, preparation, &files),
            None => origin.zygote.spawn(wake, Preparation::Nothing),
        };
        Ok(Self::new(spawned?, !wake.is_empty()))
    }

    fn new((worker, stream, connections): (Worker, UnixStream, Link), resume_sent: bool) -> Self {
        Self {
            channel: Channel::new(worker, stream, resume_sent),
            connections,
        }
    }
}
