//! Hands each request to the module that carries it out.

use std::convert::Infallible;
use std::io;
use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Errno;
use spacelet_protocol::{Reply, Request, Run};

use crate::cgroup::Cgroups;
use crate::changes::Marks;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::generators::{self, Caches};
use crate::layer::Upper;
use crate::network::{Relay, trust};
use crate::process::{Launcher, Process};
use crate::program::Program;
use crate::resume::Resumer;
use crate::warm::Runners;
use crate::{files, hold, lock, profile, run};

/// What all connections share.
pub struct Guest {
    pub launcher: Launcher,
    pub relay: Arc<Relay>,
    resumer: Resumer,
    runners: Mutex<Runners>,
}

impl Guest {
    pub fn new(cgroups: Cgroups, relay: Arc<Relay>) -> Result<Self> {
        Ok(Self {
            launcher: Launcher { cgroups },
            relay,
            resumer: Resumer::new()?,
            runners: Mutex::default(),
        })
    }

    /// Serves one connection until it fails or closes.
    pub fn serve(
        &self,
        connection: &mut Connection,
        mut upper: Option<Upper>,
    ) -> io::Result<Infallible> {
        let user = || profile::current().account.user;
        let freezer = &self.launcher.cgroups.freezer;
        let mut marks = Marks::default();
        let mut caches = Caches::default();
        loop {
            let outcome = match connection.receive()? {
                Request::Warm => (self.runners().warm(&self.launcher)).map(|found| caches = found),
                Request::Resume {
                    entropy,
                    unix_nanos,
                } => self.resume(entropy, unix_nanos, take(&mut caches)),
                Request::Run(request) => match self.start(&request) {
                    Ok(process) => {
                        run::attend(connection, process, request.has_input, self)?;
                        continue;
                    }
                    Err(error) => Err(error),
                },
                Request::WriteFile {
                    path,
                    mode,
                    modified,
                } => user().act(|| files::receive(connection, &path, mode, modified))?,
                Request::MakeFolder(path) => user().act(|| files::make_folder(&path)),
                Request::MarkFiles => Marks::of_working_folder().map(|new| marks = new),
                Request::SendChanges => marks.send_changes(connection),
                Request::Trust(certificate) => trust::add(&certificate),
                Request::Hold { sync } => self.hold(sync).map(|found| caches = found),
                Request::Release => {
                    caches = Caches::default();
                    freezer.set(false);
                    Ok(())
                }
                Request::Wake {
                    entropy,
                    unix_nanos,
                    id,
                } => (self.resume(entropy, unix_nanos, take(&mut caches)))
                    .map(|()| hold::release_as(freezer, &id)),
                Request::Adopt(settings) => profile::adopt(settings),
                Request::SendLayer => match &mut upper {
                    Some(upper) => upper.send(connection),
                    None => Err(Error::new("send a layer outside a build", Errno::INVAL)),
                },
                // Left over from an operation that has ended.
                Request::Input(_)
                | Request::InputEnd
                | Request::Signal(_)
                | Request::Kill
                | Request::Data(_)
                | Request::DataEnd
                | Request::DataAbort => continue,
            };
            connection.send(&outcome.map_or_else(Reply::from, |()| Reply::Done))?;
        }
    }

    fn hold(&self, sync: bool) -> Result<Caches> {
        let freezer = &self.launcher.cgroups.freezer;
        hold::hold(freezer, sync)?;
        let idle = self.runners().idle_processes();
        generators::prepare_for_copy(|pid| idle.contains(&pid)).inspect_err(|_| freezer.set(false))
    }

    fn resume(&self, entropy: [u8; 32], unix_nanos: u64, caches: Caches) -> Result<()> {
        let now = std::time::Duration::from_nanos(unix_nanos);
        self.resumer.resume(entropy, now, caches)?;
        self.runners().resumed(&self.launcher, now);
        Ok(())
    }

    fn start(&self, request: &Run) -> Result<Process> {
        let program = Program::new(request)?;
        self.relay.begin_run();
        let warm = self.runners().start(&program);
        warm.map_or_else(|| self.launcher.spawn(program.cold_command()?, None), Ok)
    }

    pub fn runners(&self) -> MutexGuard<'_, Runners> {
        lock(&self.runners)
    }
}
