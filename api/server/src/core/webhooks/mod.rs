//! Sends a key's lifecycle events to addresses that it has chosen.

mod delivery;
mod registry;

pub use self::registry::{Webhook, Webhooks};
