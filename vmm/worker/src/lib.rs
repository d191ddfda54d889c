//! Runs each virtual machine in a jailed process of its own, called a worker. Workers are forked
//! from a zygote, a process that has entered the jail and mapped a snapshot.
//!
//! [`supervisor`] has the calling process's handles on the two, and [`zygote`] is the program that
//! they run. They exchange typed [`messages`], which [`ipc`] sends together with their descriptors.
//! Only the supervisor's side logs.
//!
//! [`mount_server`] is another jailed program, which serves one folder of the host to a guest.

mod confine;
mod filter;
pub mod ipc;
pub mod messages;
pub mod mount_server;
pub mod supervisor;
mod sys;
pub mod zygote;
