//! Kills a process whose request ends before it does.

use crate::Result;
use crate::core::Lease;
use spacelet_vmm::{Async, Command, Events, Process, ProcessEvent};

pub struct KillOnDrop(Option<Process<Async>>);

impl KillOnDrop {
    pub async fn spawn(
        lease: &Lease,
        command: &Command,
    ) -> Result<(Self, Process<Async>, Events<ProcessEvent, Async>)> {
        let spawning = lease.spawn(command);
        // In a task, so that the process is killed even if the client disconnects during the spawn.
        let guarded = async {
            let (process, events) = spawning.await?;
            Ok((Self(Some(process.clone())), process, events))
        };
        tokio::spawn(guarded).await?
    }

    /// Cancels the kill, so that what the process has left in the background keeps running.
    pub fn release(&mut self) {
        self.0 = None;
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(process) = self.0.take() {
            tokio::spawn(async move { process.kill().await });
        }
    }
}
