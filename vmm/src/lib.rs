//! A microVM monitor that restores sandboxes from snapshots.
