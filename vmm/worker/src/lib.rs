//! Runs each virtual machine in a jailed process of its own, called a worker. Workers are forked
//! from a zygote, a process that has entered the jail and mapped a snapshot.
//!
//! [`supervisor`] has the calling process's handles on the two, and [`zygote`] is the program that
//! they run. They exchange [`messages`] over a [`link`].

pub mod link;
pub mod messages;
pub mod supervisor;
pub mod zygote;
