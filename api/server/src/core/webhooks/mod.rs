//! Sends a key's lifecycle events to addresses that it has chosen.

mod delivery;
mod registry;

pub(super) use self::registry::{KIND, WebhookRecord, remove_stored};
pub use self::registry::{Webhook, Webhooks, webhooks_lease};
