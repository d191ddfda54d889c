//! The built-in template `data`.

use crate::base::BASE;
use crate::cache::{Recipe, Tool};

/// [`BASE`] with numpy, pandas, matplotlib and other libraries for data and charts.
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
        (
            "spacelet_pyarrow.py",
            include_str!("../data/spacelet_pyarrow.py"),
        ),
        ("requirements.txt", include_str!("../data/requirements.txt")),
        ("base.sh", include_str!("../base/build.sh")),
        ("customize.sh", include_str!("../base/customize.sh")),
    ],
    tools: &[
        BASE.tools[0],
        BASE.tools[1],
        BASE.tools[2],
        BASE.tools[3],
        Tool::program("pip3", "python3-pip"),
    ],
};
