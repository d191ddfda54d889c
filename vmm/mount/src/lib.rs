//! Serves one folder of the host to a guest, as a FUSE file system over a stream.
//!
//! The guest is hostile, and its kernel's checks count for nothing. So no symlink is ever followed,
//! only regular files are opened, and each request finds its file anew beneath the folder.
//! `spacelet-worker` runs this code in a process that is also jailed to the folder.
//!
//! The guest caches names, attributes and contents, and inotify tells which to invalidate. What
//! can't be watched isn't cached.
//!
//! From the bottom up: `root` opens paths, `nodes` has the files that the guest knows, and `tree`
//! keeps the two in step. `changes` alters the tree, and `files` and `locks` hold what is open.
//! `fuse` maps FUSE's requests to those, and `session` reads the stream.

mod changes;
mod files;
mod folder;
mod fuse;
mod listing;
mod locks;
mod nodes;
mod quota;
mod root;
mod saved;
mod session;
mod sys;
mod tree;

pub use self::quota::Reserve;
pub use self::root::Root;
pub use self::session::serve;
