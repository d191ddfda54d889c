//! Copies of sandboxes that have run: as layers of immutable files, and by name in a [`Store`].

mod chain;
mod layers;
mod loading;
pub(crate) mod manifest;
mod origin;
pub(crate) mod part;
mod store;
mod zygote_cache;

pub(crate) use spacelet_store::check_free_space as check_room;

pub(crate) use self::chain::{Heritage, TemplateBase};
pub(crate) use self::layers::LayerStack;
pub(crate) use self::origin::Origin;
pub use self::store::{Saved, Store};
