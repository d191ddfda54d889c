//! Tests that boot real Linux guests on real KVM. Without one they fail: none skips itself.
//!
//! Cargo's runner starts this binary through `spacelet with-kvm`. On the emulated host a restore
//! takes 0.4 s and a boot 10 s or more, so tests share a template where they can.

mod fidelity;
mod processes;
mod subprocess;
mod support;

mod asynchronous;
mod bare_vm;
mod benchmarks;
mod cache;
mod clones;
mod command;
mod doctor;
mod examples;
mod failures;
mod faults;
mod files;
mod hidden_modules;
mod hostile;
mod javascript;
mod limits;
mod logging;
mod memory;
mod mounts;
mod network;
mod pool;
mod python;
mod quick_exit;
mod rewind;
mod running;
mod saving;
mod service;
mod system;
mod templates;
