//! Short, typical programs on which the working sets are trained. The benchmark reports others.
//!
//! Each needs a fresh sandbox. One may fail in an image whose interpreter is old.

use crate::Language;

pub(super) fn for_language(language: Language) -> &'static [&'static str] {
    match language {
        Language::Python => &[
            include_str!("python/checks.py"),
            include_str!("python/files.py"),
            include_str!("python/records.py"),
            include_str!("python/search.py"),
            include_str!("python/text.py"),
        ],
        Language::JavaScript => &[
            include_str!("javascript/collections.js"),
            include_str!("javascript/files.js"),
        ],
        Language::Bash => &[
            include_str!("bash/pipeline.sh"),
            include_str!("bash/report.sh"),
        ],
    }
}
