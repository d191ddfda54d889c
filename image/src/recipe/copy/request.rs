//! What a step copies, and where to.

use super::owner::Owner;
use crate::error::Error;
use crate::recipe::dialect::Dialect;
use crate::recipe::location::Location;

/// A step that copies files from a folder of the host, the build's context.
#[derive(Clone, Debug)]
pub struct Copy {
    /// If there are none, the step only makes its target folder.
    pub(in crate::recipe) sources: Vec<String>,
    /// Absolute, without `.` and `..`.
    pub(in crate::recipe) target: String,
    /// The target was written as a folder.
    pub(in crate::recipe) into_folder: bool,
    pub(in crate::recipe) owner: Owner,
    pub(in crate::recipe) mode: Option<u32>,
    pub(in crate::recipe) dialect: Dialect,
    pub(in crate::recipe) location: Location,
}

impl Copy {
    /// An error at the line that asks for this copy.
    pub(super) fn error(&self, problem: impl AsRef<str>) -> Error {
        self.location.error(problem)
    }

    /// A step that only makes the folder `path`.
    pub(in crate::recipe) fn folder(path: &str, owner: Owner, location: &Location) -> Self {
        Self {
            sources: Vec::new(),
            target: path.to_owned(),
            into_folder: true,
            owner,
            mode: None,
            dialect: Dialect::Docker,
            location: location.clone(),
        }
    }

    /// Whether it reads the context at all. A step that makes the working folder does not.
    pub fn reads_context(&self) -> bool {
        !self.sources.is_empty()
    }
}

pub(in crate::recipe) fn parse_mode(text: &str) -> Result<u32, String> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o7777 && !text.starts_with('+'))
        .ok_or_else(|| {
            format!("COPY --chmod={text} is not supported; give an octal mode, such as 755")
        })
}
