//! The name of an image in a registry.

use oci_spec::distribution::Reference;

use crate::error::Error;
use crate::problem::{image_error, quoted};

pub(super) fn parse(text: &str) -> Result<Reference, Error> {
    let form = "it is neither a path nor of the form [HOST/]name[:TAG][@DIGEST]";
    if !text.is_ascii() {
        return Err(image_error(quoted(text), form));
    }
    text.parse()
        .map_err(|error| image_error(quoted(text), format!("{form}: {error}")))
}
