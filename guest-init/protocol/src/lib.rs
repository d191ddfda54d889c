//! The messages between the host and guest-init.

mod control;
mod frame;
mod piece;
pub mod service;
mod settings;

pub use control::*;
pub use frame::{FrameReader, MAX_FRAME, encode};
pub use piece::*;
pub use settings::*;
