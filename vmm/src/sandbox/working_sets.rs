//! Which of a snapshot's working sets suits a sandbox.

use spacelet_worker::messages::Preparation;

use super::program::Language;

/// Each program has the working set with its index. One more set holds what they have in common.
pub(crate) const TRAINING_PROGRAMS: [(Language, &str); 2] = [
    (Language::Python, "print(6 * 7)"),
    (Language::JavaScript, "console.log(6 * 7)"),
];

/// How to prepare a worker whose first program will be in `language`.
pub(super) fn preparation(language: Option<Language>) -> Preparation {
    Preparation::Prefault(index_for(language))
}

/// The index of the working set for a first program in `language`.
pub(super) fn index_for(language: Option<Language>) -> u8 {
    let position = TRAINING_PROGRAMS
        .iter()
        .position(|(trained, _)| Some(*trained) == language);
    position.unwrap_or(TRAINING_PROGRAMS.len()) as u8
}
