//! Converts the errors of `spacelet-image`.

use crate::error::Error;

impl From<spacelet_image::Error> for Error {
    fn from(error: spacelet_image::Error) -> Self {
        match error {
            spacelet_image::Error::Image { what, problem } => {
                Self::invalid(format!("cannot use {what}:"), problem)
            }
            spacelet_image::Error::Recipe { place, problem } => Self::invalid(place + ":", problem),
            other => Self::Build(Box::new(other)),
        }
    }
}
