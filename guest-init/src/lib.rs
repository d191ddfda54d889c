//! The protocol between the host and guest-init. The crate's binary is guest-init itself.

mod frame;
mod piece;
mod protocol;
pub mod service;
mod settings;

pub use frame::{FrameReader, MAX_FRAME, encode};
pub use piece::*;
pub use protocol::*;
pub use settings::*;
