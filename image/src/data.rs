//! The built-in template `data`.

use crate::base::BASE;
use crate::cache::Recipe;

/// [`BASE`] with numpy, pandas, matplotlib, scipy and openpyxl.
pub const DATA: Recipe = Recipe {
    kind: "data",
    title: "the data template's root disk",
    files: &[
        ("build.sh", include_str!("../data/build.sh")),
        ("finish.sh", include_str!("../data/finish.sh")),
        ("warm.py", include_str!("../data/warm.py")),
        ("rehearsal.py", include_str!("../data/rehearsal.py")),
        (
            "spacelet_charts.py",
            include_str!("../data/spacelet_charts.py"),
        ),
        ("base.sh", include_str!("../base/build.sh")),
        ("customize.sh", include_str!("../base/customize.sh")),
    ],
    tools: BASE.tools,
};
