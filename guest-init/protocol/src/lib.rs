//! The protocol between the host and guest-init.
//!
//! It has two halves, each with a `Request` and a `Response`. The [`control`] connection is part of
//! a snapshot, so a program can be sent ahead of a restore; it carries one operation at a time. Each
//! call to the [`service`] has a stream of its own, so calls run side by side. Both halves use the
//! same [frames](encode), [`Failure`] and [`RunStatus`].
//!
//! Saved sandboxes hold an old guest-init, so the protocol only grows. postcard numbers variants by
//! position: add new variants at the end, leave the fields of old ones alone, and raise
//! [`VERSION`]. For the same reason the halves can't share one enum.

mod common;
pub mod control;
mod frame;
pub mod mount;
mod network;
pub mod service;
mod settings;

pub use common::*;
pub use frame::{FrameReader, MAX_FRAME, encode};
pub use network::*;
pub use settings::*;
