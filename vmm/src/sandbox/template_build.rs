//! The operations that building a template and taking its snapshot need.

use std::io::Write;
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, StopReason};
use spacelet_protocol::Settings;
use spacelet_protocol::control::{Request, Response, StepMount};

use super::guest::ConnectionFault;
use super::handle::Sandbox;
use super::mode::block_on;
use super::timeouts::{BOOT_TIMEOUT, Timeouts};

impl Sandbox {
    /// Has a booted guest trust the proxy's certificate authority, and start its interpreters.
    pub(crate) fn warm_up(&self, certificate_pem: &str) -> Result<()> {
        let trust = Request::TrustCertificate(certificate_pem.as_bytes().to_vec().into());
        self.offload(async move |state| {
            let mut call = state.control().await;
            call.timeouts.per_message = Some(BOOT_TIMEOUT);
            call.perform(&trust).await?;
            call.perform(&Request::WarmUp).await
        })
    }

    /// Resumes a guest that was paused after [`warm_up`](Self::warm_up), and has it move each of
    /// `groups` of page frames together.
    pub(crate) fn gather_pages(&self, groups: Vec<Vec<u32>>) -> Result<()> {
        self.offload(async move |state| {
            let mut call = state.control().await;
            call.timeouts.per_message = Some(BOOT_TIMEOUT);
            state.guest.worker().resume()?;
            call.perform(&Request::GatherPages(groups)).await
        })
    }

    /// Sets the account, folder and variables of later programs.
    pub(crate) fn apply_settings(&self, settings: Settings) -> Result<()> {
        let request = Request::ApplySettings(settings);
        self.offload(async move |state| state.control().await.perform(&request).await)
    }

    /// Replaces the mounts of a build's step.
    pub(crate) fn set_step_mounts(&self, mounts: Vec<StepMount>) -> Result<()> {
        let request = Request::SetStepMounts(mounts);
        self.offload(async move |state| state.control().await.perform(&request).await)
    }

    /// The destinations that it has connected to since the last call.
    pub(crate) fn take_reached(&self) -> Vec<String> {
        self.state.egress.proxy.take_reached()
    }

    /// Writes the layer that `request` asks for, as a tar of at most `limit` bytes.
    pub(crate) fn send_layer(
        &self,
        request: &Request,
        out: &mut dyn Write,
        limit: u64,
        timeout: Duration,
    ) -> Result<()> {
        let mut call = block_on(self.state.control());
        block_on(call.send(request))?;
        call.timeouts = Timeouts::until(Instant::now() + timeout);
        let mut length = 0;
        loop {
            let bytes = match block_on(call.receive())? {
                Response::Done => return Ok(()),
                Response::Data(bytes) if !bytes.is_empty() => bytes,
                _ => {
                    return Err(block_on(
                        call.end_guest(ConnectionFault::UNEXPECTED_MESSAGE),
                    ));
                }
            };
            length += bytes.len() as u64;
            let stored = if length <= limit {
                out.write_all(&bytes).during("store a step's changes")
            } else {
                let problem = format!("is over the limit of {limit} bytes");
                Err(Error::invalid("its result", problem))
            };
            // The rest of the layer would be taken for the next operation's response.
            stored.inspect_err(|_| drop(self.state.guest.end(StopReason::Killed)))?;
        }
    }
}
