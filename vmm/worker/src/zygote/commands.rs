//! Carries out the supervisor's commands, on a worker's main thread.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use spacelet_error::{During, Error, Result, lock};
use spacelet_machine::Vm;
use spacelet_machine::memory::{PageMap, RestoredMemory};
use spacelet_machine::snapshot::SnapshotFiles;
use spacelet_machine::vm::capture::CaptureFiles;

use super::config::WorkerConfig;
use super::layers::Layers;
use super::listener::VsockListener;
use super::rewind::RewindPoint;
use crate::ipc::{MessageSocket, receive, write_value};
use crate::messages::{Command, Event};

/// Returns when the supervisor closes `socket`, or when the guest can't go on.
pub(super) fn serve(
    config: &WorkerConfig,
    vm: &Vm,
    mut restored: RestoredMemory,
    listener: &VsockListener,
    socket: &MessageSocket,
) -> Result<()> {
    let mut prepared = None;
    let mut rewind_point = None;
    while let Some(command) = receive::<Command>(&socket.0).during("hear from the supervisor")? {
        let response: Event = match command {
            Command::Save {
                state,
                memory,
                disk_layers: layers,
                page_map,
            } => {
                let files = SnapshotFiles {
                    state,
                    memory,
                    layers,
                };
                vm.save_into(&files, page_map.0.map(PageMap).as_ref())?;
                Event::Done
            }
            Command::SetDumpable { dumpable } => {
                let behavior = if dumpable {
                    DumpableBehavior::Dumpable
                } else {
                    DumpableBehavior::NotDumpable
                };
                set_dumpable_behavior(behavior).during("show the supervisor the page map")?;
                Event::Done
            }
            Command::GetWorkingSet { page_map } => {
                vm.pause()?;
                let set = vm
                    .working_set(&PageMap(page_map))
                    .during("read the page map")?;
                Event::WorkingSet { set }
            }
            Command::PrepareCapture {
                page_map,
                top,
                state,
                memory,
                next_top,
                changes,
            } => {
                let files = CaptureFiles {
                    page_map: PageMap(page_map),
                    top,
                    state,
                    memory,
                    next_top,
                };
                prepared = Some((vm.prepare_capture(files, &restored), changes));
                Event::Done
            }
            Command::Capture => {
                let (capture, file) = prepared.take().ok_or(Errno::INVAL).during("capture")?;
                match vm.capture(capture, &mut restored, |changes| {
                    write_value(changes, &file)
                }) {
                    Ok(()) => Event::Done,
                    // An I/O error, such as a full disk, need not end the guest.
                    Err(Error::Io { cause, .. }) => Event::Failed {
                        errno: cause.raw_os_error().unwrap_or(libc::EIO),
                    },
                    Err(fatal) => return Err(fatal),
                }
            }
            Command::ReplaceDiskLayers { layers } => {
                let layers = Layers::load(layers, |copy| config.guest.map_base_memory(copy))?;
                vm.replace_disk_layers(layers.disk)?;
                Event::Done
            }
            Command::Prefault { set } => {
                if let Some(set) = config.working_sets.get(usize::from(set)) {
                    vm.prefault(set, &mut restored)?;
                }
                continue;
            }
            Command::PrepareRewind { page_map, layers } => {
                rewind_point = Some(RewindPoint::new(&config.guest, layers, page_map)?);
                Event::Done
            }
            Command::Rewind { control } => {
                let point = rewind_point.as_ref().ok_or(Errno::INVAL).during("rewind")?;
                // Paused first, or the running guest could take the new control connection.
                vm.pause()?;
                *lock(&listener.control) = Some(OwnedFd::from(control).into());
                point.rewind(&config.guest, vm, &restored)?;
                Event::Done
            }
            Command::Resume => {
                vm.process_vsock();
                vm.resume()?;
                continue;
            }
            Command::Stop => {
                vm.kill();
                continue;
            }
            Command::Connect { port, stream } => {
                if let Some(stream) = stream.0 {
                    vm.connect_stream(port, OwnedFd::from(stream).into())?;
                }
                continue;
            }
        };
        socket.send(&response).during("reach the supervisor")?;
    }
    Ok(())
}
