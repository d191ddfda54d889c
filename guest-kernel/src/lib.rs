//! The guest kernel's pinned source, config and cached build.
