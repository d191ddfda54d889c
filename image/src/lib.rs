//! Images and recipes in, root disks out. This crate knows nothing of VMs.
//!
//! [`source`] fetches an image's layers, [`recipe`] turns a recipe into steps for the caller to
//! run, and [`tree`] merges layers and packs them into a squashfs. [`cache`] holds all that
//! Spacelet builds, including the built-in root disks [`BASE`], [`DATA`] and [`DEV`].

mod base;
pub mod cache;
mod commands;
mod compression;
mod data;
mod dev;
mod error;
mod install_hint;
mod paths;
mod problem;
mod progress;
pub mod recipe;
mod release;
mod roots;
mod scratch;
pub mod source;
mod tool;
pub mod tree;

pub use base::{BASE, ROOT_DISK};
pub use commands::ImageCommands;
pub use data::DATA;
pub use dev::DEV;
pub use error::Error;
pub use release::shipped_folders;
pub use roots::system_roots_pem;
pub use scratch::{format_scratch_disk, has_journal};
