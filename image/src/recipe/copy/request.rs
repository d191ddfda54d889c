//! What a step copies, and where to.

use super::mode::Mode;
use super::owner::Owner;
use crate::error::Error;
use crate::recipe::dialect::Dialect;
use crate::recipe::location::Location;

/// A step that copies files from the build's context, another image or a URL.
#[derive(Clone, Debug)]
pub struct Copy {
    /// Paths, patterns and URLs. With none of these and no texts, the step only makes its target folder.
    pub(in crate::recipe) sources: Vec<String>,
    /// The name and the contents of each file that the recipe itself holds.
    pub(in crate::recipe) texts: Vec<(String, String)>,
    pub(in crate::recipe) from: Option<String>,
    /// Absolute, without `.` and `..`.
    pub(in crate::recipe) target: String,
    /// The target was written as a folder.
    pub(in crate::recipe) into_folder: bool,
    pub(in crate::recipe) owner: Owner,
    pub(in crate::recipe) mode: Option<Mode>,
    pub(in crate::recipe) excludes: Vec<String>,
    /// Whether each source keeps its path below the target.
    pub(in crate::recipe) keeps_parents: bool,
    /// Whether a source may be a URL.
    pub(in crate::recipe) is_add: bool,
    /// By default `ADD` unpacks the context's archives, and not those that it downloads.
    pub(in crate::recipe) unpacks: Option<bool>,
    pub(in crate::recipe) checksum: Option<String>,
    pub(in crate::recipe) dialect: Dialect,
    pub(in crate::recipe) location: Location,
}

impl Copy {
    /// The stage or the image that the files come from, if not the context.
    pub fn from(&self) -> Option<&str> {
        self.from.as_deref()
    }

    /// Adds the line that asks for this copy to an error about an image or a download.
    pub fn locate(&self, error: Error) -> Error {
        self.location.locate(error)
    }

    /// The same copy, to another absolute path.
    #[must_use]
    pub fn with_target(&self, target: String) -> Self {
        Self {
            target,
            ..self.clone()
        }
    }

    /// An error at the line that asks for this copy.
    pub(super) fn error(&self, problem: impl AsRef<str>) -> Error {
        self.location.error(problem)
    }

    /// A step that only makes the folder `path`.
    pub(in crate::recipe) fn folder(path: &str, owner: Owner, location: &Location) -> Self {
        Self {
            sources: Vec::new(),
            texts: Vec::new(),
            from: None,
            target: path.to_owned(),
            into_folder: true,
            owner,
            mode: None,
            excludes: Vec::new(),
            keeps_parents: false,
            is_add: false,
            unpacks: None,
            checksum: None,
            dialect: Dialect::Docker,
            location: location.clone(),
        }
    }

    /// The files of a mount. Its caller chooses the target.
    pub(in crate::recipe) fn for_mount(
        source: &str,
        from: Option<&str>,
        location: &Location,
    ) -> Self {
        Self {
            sources: vec![source.into()],
            from: from.map(str::to_owned),
            into_folder: false,
            ..Self::folder("/", Owner::Unchanged, location)
        }
    }

    pub(super) fn only_makes_folder(&self) -> bool {
        self.sources.is_empty() && self.texts.is_empty()
    }
}
