//! The `spacelet` command.

fn main() {}
