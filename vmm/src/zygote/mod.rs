//! The zygote: a jailed process with one thread and a snapshot ready, which forks a worker for
//! each sandbox.

mod inheritance;
mod jail;
mod ports;
mod seccomp;
mod sys;
#[cfg(test)]
mod tests;
mod worker;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::Resource;

use self::ports::Ports;
use self::seccomp::Filters;
use self::worker::OwnFiles;
use crate::error::{During, Result};
use crate::vm::dense::host_has_huge_pages;
use crate::vm::huge::share_huge_pages;
use crate::vm::memory::Ram;
use crate::vm::throttle::DiskRate;
use crate::wire::{Link, Order, Ready, Setup, Start, WorkingSet, monotonic_nanos};
use crate::{BootConfig, Hypervisor, Snapshot};

/// Enough for a worker's own descriptors, and one for each vsock stream.
const DESCRIPTORS: u64 = 2048;

/// All that workers have in common.
struct Seed {
    hypervisor: Hypervisor,
    root_disk: Arc<File>,
    blank_disk: Arc<File>,
    disk_size: u64,
    control_port: u32,
    network_port: u32,
    disk_rate: DiskRate,
    has_cgroups: bool,
    guest: Guest,
    working_sets: Vec<WorkingSet>,
    _highest_descriptor: OwnedFd,
}

enum Guest {
    Boot(BootConfig),
    /// The mapping is private, and the zygote never touches it, so each fork gets a clean one.
    Restore(Box<Snapshot>, Ram),
}

/// The zygote's `main`. It ends when the supervisor closes its socket, or dies.
pub fn main() -> ! {
    let supervisor = Link(sys::start());
    // The first reading looks up the vDSO, with calls that the jail forbids.
    monotonic_nanos();
    let prepare = || -> Result<_> {
        let seed = Seed::receive(&supervisor)?;
        let refused = jail::enter(&supervisor, seed.largest_file()).during("enter the jail")?;
        let filters = seccomp::confine_zygote(seed.has_cgroups).map_err(io::Error::other);
        Ok((refused, seed, filters.during("turn on seccomp")?))
    };
    match prepare() {
        Ok((refused, seed, filters)) => {
            if supervisor.send(&Ready(Ok(refused)), &[]).is_ok() {
                serve(supervisor, &seed, Box::leak(filters.into()));
            }
        }
        Err(error) => drop(supervisor.send(&Ready(Err(error.to_string())), &[])),
    }
    sys::exit()
}

fn serve(supervisor: Link, seed: &Seed, filters: &'static Filters) {
    while let Ok(Some((Order::Spawn(preparation), mut files))) = supervisor.receive() {
        let mut inherited = files.split_off(files.len().min(6));
        // With fewer, descriptors ran out, and the supervisor sees those that it sent close.
        let Ok([link, control, layer, connections, growth, final_map]) =
            <[OwnedFd; 6]>::try_from(files)
        else {
            continue;
        };
        let forked = match seed.has_cgroups {
            true if inherited.is_empty() => continue,
            true => sys::fork_into(inherited.remove(0)),
            false => sys::fork(),
        };
        let link = Link(link);
        match forked.during("start a worker process") {
            Ok(Some(_)) => {}
            Ok(None) => {
                drop(supervisor);
                let ports = Ports::new(seed, control.into(), Link(connections));
                let own = OwnFiles {
                    layer: layer.into(),
                    growth: growth.into(),
                    final_map: final_map.into(),
                    inherited,
                };
                worker::main(seed, filters, link, ports, own, preparation);
            }
            Err(error) => worker::report_failure(&link, &error),
        }
    }
}

impl Seed {
    /// The most that a worker can need to write to one file: its layer, or part of a snapshot.
    fn largest_file(&self) -> u64 {
        self.disk_size.max(match &self.guest {
            Guest::Boot(config) => config.memory,
            Guest::Restore(snapshot, _) => snapshot.state().memory_size,
        })
    }

    fn receive(supervisor: &Link) -> Result<Self> {
        const ACTION: &str = "receive the zygote's files";
        let (setup, files): (Setup, _) = supervisor
            .receive()
            .during(ACTION)?
            .ok_or(Errno::PIPE)
            .during(ACTION)?;
        let mut files = files.into_iter().map(File::from);
        let mut next = || files.next().ok_or(Errno::MFILE).during(ACTION);
        let (kvm, root_disk, blank_disk) = (next()?, next()?, next()?);
        let mut working_sets = Vec::new();
        let guest = match setup.start {
            Start::Boot {
                cmdline,
                cpus,
                memory,
            } => {
                let mut config = BootConfig::new(next()?)
                    .cmdline(cmdline)
                    .cpus(cpus)
                    .memory(memory);
                config.initrd = next().ok();
                Guest::Boot(config)
            }
            Start::Restore(hints) => {
                working_sets = hints.working_sets;
                let snapshot = Snapshot::load(|_| next())?;
                let memory = snapshot.map()?;
                if hints.huge_pages {
                    share_huge_pages(&memory, &mut working_sets).during("make huge pages")?;
                    if host_has_huge_pages() {
                        (working_sets.iter_mut()).for_each(|set| set.set_dense_apart(&memory));
                    }
                }
                Guest::Restore(Box::new(snapshot), memory)
            }
        };
        Ok(Self {
            _highest_descriptor: grow_descriptor_table(&root_disk).during("reserve descriptors")?,
            hypervisor: Hypervisor::inherit(sys::adopt_kvm(kvm.into()), setup.cpu),
            disk_size: blank_disk
                .metadata()
                .during("read the writable disk")?
                .len(),
            root_disk: root_disk.into(),
            blank_disk: blank_disk.into(),
            control_port: setup.control_port,
            network_port: setup.network_port,
            disk_rate: setup.disk_rate,
            has_cgroups: setup.has_cgroups,
            guest,
            working_sets,
        })
    }
}

/// Growing the table stalls a process with threads for tens of milliseconds. A fork's table
/// reaches its highest open descriptor, so with this one open no worker has to.
fn grow_descriptor_table(any: &File) -> rustix::io::Result<OwnedFd> {
    let count = jail::limit(Resource::Nofile, DESCRIPTORS)?;
    fcntl_dupfd_cloexec(any, count as i32 - 1)
}
