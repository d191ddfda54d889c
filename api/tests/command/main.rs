//! The `spacelet` command, run as a user runs it. Boots are slow, so each test checks all that one boot can show.

mod installed;
mod network;
#[path = "../../../tests/guest/processes.rs"]
mod processes;
mod qemu_jail;
mod run;
mod support;
mod templates;
mod with_kvm;
mod without_a_vm;
