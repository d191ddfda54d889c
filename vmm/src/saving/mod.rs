//! Copies of sandboxes that have run: as layers of immutable files, and by name in a [`Store`].

mod chain;
mod layers;
mod loading;
pub(crate) mod manifest;
pub(crate) mod part;
mod source;
mod store;
mod zygote_cache;

pub(crate) use self::chain::{SnapshotChain, TemplateBase};
pub(crate) use self::layers::LayerStack;
pub(crate) use self::source::SandboxSource;
pub use self::store::{Saved, Store};
