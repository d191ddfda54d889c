//! The two formats of a recipe.

/// Whose rules an instruction follows. They differ in who runs commands and who owns files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Dialect {
    Toml,
    Docker,
}
