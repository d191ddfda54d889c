//! The emulated host: a machine with a real `/dev/kvm` on QEMU's software CPU, for hosts that have
//! no KVM.
//!
//! [`run`] boots that machine, runs one command in it on this process's standard streams, and
//! returns the command's exit status. `docs/emulated-host.md` describes what the command sees.
//!
//! The calling binary is started twice more: as the machine's first process (the *agent*), and as
//! the process that enters QEMU's jail. So its `main` must handle [`AGENT_COMMAND`] and
//! [`JAIL_COMMAND`]. The process that calls [`run`] is the *outer* process, and the command is the
//! *inner* one.

mod agent;
mod blocking;
mod error;
mod frame;
mod initramfs;
mod inside;
mod jail;
mod launch;
mod machine;
mod mux;
mod programs;
mod protocol;
mod qemu;
mod scratch;
mod session;
mod supervisor;
mod sys;
mod tsc;
mod view;

pub use agent::{AGENT_COMMAND, run_agent};
pub use blocking::BlockingWriter;
pub use error::{Error, exec_error_status};
pub use frame::{encode_frame, read_frame};
pub use inside::{connect_link, has_link, is_counted, is_inside};
pub use jail::{JAIL_COMMAND, exec_jailed_qemu};
pub use launch::{Launch, View};
pub use machine::{RECIPE, run};
pub use mux::{BlockingChannel, Channel, Multiplexer, Side};
pub use programs::missing_packages;
pub use sys::is_signal_ignored;
