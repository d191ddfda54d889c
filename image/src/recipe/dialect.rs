//! The rules that an instruction follows.

/// Whose rules an instruction follows. They differ in who runs commands and who owns files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Dialect {
    /// Commands run as root, and files belong to the final user.
    Toml,
    /// Commands run as the current user, and files belong to root.
    Docker,
    /// Commands run as the current user, who also owns the files.
    CurrentUser,
}
