//! Where images come from: registries, OCI layouts, `docker save` archives and root tarballs.

mod auth;
mod credentials;
mod digest;
mod digest_reader;
mod documents;
mod download;
mod endpoint;
mod http;
mod image;
mod importer;
mod local;
mod location;
mod manifest_cache;
mod mirror;
mod options;
mod proxy;
mod reference;
mod registry;
mod resuming;
mod retry;
mod unpack;

use std::path::Path;

pub use self::download::download;
pub use self::image::{Image, Layer};
use self::importer::Importer;
pub use self::location::Source;
pub use self::mirror::Mirror;
pub use self::options::{Dial, Options};
use crate::cache::Cache;
use crate::error::Error;
use crate::progress::Progress;

/// Fetches and checks what `cache` lacks of the image that a user has named `text`. A path starts at
/// `relative_to`.
pub fn import(
    text: &str,
    relative_to: &Path,
    cache: &Cache,
    options: &Options,
    progress: &dyn Fn(Progress),
) -> Result<Image, Error> {
    let source = Source::parse(text, relative_to)?;
    let _span = tracing::debug_span!("import", ?source).entered();
    match source {
        Source::Registry(text) => registry::import(
            &text,
            options,
            Importer::new(text.clone(), cache, options, progress),
        ),
        Source::RootArchive(path) => {
            local::import_root(&path, Importer::new(text.into(), cache, options, progress))
        }
        Source::Path { path, tag } => local::import(
            &path,
            tag.as_deref(),
            Importer::new(text.into(), cache, options, progress),
        ),
    }
}
