//! Where images come from: registries, OCI layouts, `docker save` archives and root tarballs.

mod auth;
mod compression;
mod credentials;
mod digest;
mod digest_reader;
mod documents;
mod http;
mod image;
mod importer;
mod local;
mod location;
mod options;
mod proxy;
mod reference;
mod registry;
mod unpack;

pub use self::image::{Image, Layer};
use self::importer::Importer;
pub use self::location::Source;
pub use self::options::{Dial, Options};
use crate::cache::Cache;
use crate::error::Error;
use crate::progress::Progress;

/// Fetches and checks what `cache` lacks of an image. Reports only [`Progress::Step`].
pub fn import(
    source: &Source,
    cache: &Cache,
    options: &Options,
    progress: &dyn Fn(Progress),
) -> Result<Image, Error> {
    let _span = tracing::debug_span!("import", ?source).entered();
    let importer = |name| Importer::new(name, cache, options.limits, progress);
    match source {
        Source::Registry(text) => registry::import(text, options, importer(text.clone())),
        Source::Path { path, tag } => {
            local::import(path, tag.as_deref(), importer(path.display().to_string()))
        }
    }
}
