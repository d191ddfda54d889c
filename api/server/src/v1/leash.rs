//! Kills a process whose request ends before it does.

use spacelet_vmm::{Async, Command, Events, Process, ProcessEvent};

use crate::{Lease, Result};

pub struct Leash(Option<Process<Async>>);

impl Leash {
    pub async fn spawn(
        lease: &Lease,
        command: &Command,
    ) -> Result<(Self, Process<Async>, Events<ProcessEvent, Async>)> {
        let spawning = lease.spawn(command);
        // In a task, so that a client who leaves just now leaves no process either.
        let leashed = async {
            let (process, events) = spawning.await?;
            Ok((Self(Some(process.clone())), process, events))
        };
        tokio::spawn(leashed).await?
    }

    /// Lets what the process has left in the background go on.
    pub fn release(&mut self) {
        self.0 = None;
    }
}

impl Drop for Leash {
    fn drop(&mut self) {
        if let Some(process) = self.0.take() {
            tokio::spawn(async move { process.kill().await });
        }
    }
}
