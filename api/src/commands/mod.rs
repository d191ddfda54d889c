//! One module for each subcommand. Each `main` returns the exit status.

pub mod bench;
pub mod boot;
pub mod cluster;
pub mod doctor;
pub mod manual;
pub mod mcp;
pub mod policy;
pub mod run;
pub mod sandbox;
pub mod serve;
pub mod setup;
pub mod ship;
mod sizes;
pub mod template;
pub mod with_kvm;
