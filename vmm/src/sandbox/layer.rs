//! What a template's build asks of its sandbox.

use std::io::Write;
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, StopReason};
use spacelet_protocol::{Reply, Request, Settings};

use super::Sandbox;
use super::channel::PATIENCE;

impl Sandbox {
    /// Sets the account, folder and variables of later programs.
    pub(crate) fn adopt(&self, settings: Settings) -> Result<()> {
        (self.inner.channel.turn()).call(&Request::Adopt(settings), PATIENCE)
    }

    /// Writes what has changed since the boot or the last call, as a tar of at most `limit` bytes.
    pub(crate) fn send_layer(
        &self,
        out: &mut dyn Write,
        limit: u64,
        patience: Duration,
    ) -> Result<()> {
        let (mut turn, deadline) = (self.inner.channel.turn(), Instant::now() + patience);
        turn.channel.send(&Request::SendLayer)?;
        let mut length = 0;
        loop {
            let stored = match turn.receive_by(deadline)? {
                Reply::Done => return Ok(()),
                Reply::Data(bytes) if !bytes.is_empty() => {
                    length += bytes.len() as u64;
                    match length <= limit {
                        true => out.write_all(&bytes).during("store a step's changes"),
                        false => Err(Error::invalid(
                            "its result",
                            format!("is over the limit of {limit} bytes"),
                        )),
                    }
                }
                _ => return Err(turn.out_of_turn()),
            };
            // The rest of the layer would come ahead of the next answer.
            stored.inspect_err(|_| drop(turn.channel.end(StopReason::Killed)))?;
        }
    }
}
