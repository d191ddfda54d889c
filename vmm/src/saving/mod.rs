//! Copies of sandboxes that have run: as layers of immutable files, and under names on disk.

mod folder;
mod heritage;
mod loading;
pub(crate) mod manifest;
mod origin;
mod part;
mod room;
mod stack;
mod store;

pub(crate) use self::folder::create_private;
pub(crate) use self::heritage::{Base, Heritage};
pub(crate) use self::origin::Origin;
pub(crate) use self::part::Part;
pub(crate) use self::room::check_room;
pub(crate) use self::stack::Stack;
pub use self::store::{Saved, Store};
