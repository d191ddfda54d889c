//! The built-in template `dev`.

use crate::base::BASE;
use crate::cache::Recipe;

/// [`BASE`] with the C and C++ compilers, and the headers that Python's extensions need.
pub const DEV: Recipe = Recipe {
    kind: "dev",
    title: "the dev template's root disk",
    files: &[
        ("build.sh", include_str!("../dev/build.sh")),
        ("base.sh", include_str!("../base/build.sh")),
        ("customize.sh", include_str!("../base/customize.sh")),
    ],
    tools: BASE.tools,
};
