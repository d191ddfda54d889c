//! Tests the devices as a guest and a VMM see them, through fake drivers and without KVM.

mod block;
mod disk_layers;
mod guest;
mod host;
mod serial;
mod transport;
mod vsock_flow;
mod vsock_restore;
mod vsock_streams;
