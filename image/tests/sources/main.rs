//! Images from registries and files.

mod faults;
mod files;
mod logins;
mod outages;
mod registries;
mod sample;
mod server;
#[path = "../support/mod.rs"]
mod support;

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use spacelet_image::Error;
use spacelet_image::cache::Cache;
use spacelet_image::source::{Image, Options, import};
use spacelet_image::tree::Tree;
use support::listing::{self, Listing};
use tempfile::TempDir;

/// An empty cache and a folder for the test's files. The user's own credentials are out of reach.
struct Importer {
    folder: TempDir,
    options: Options,
}

impl Importer {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut options = Options::default();
        options.docker_config = Some(folder.path().join("config.json"));
        options.retry_delay = Some(Duration::from_millis(1));
        Self { folder, options }
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn cache(&self) -> Cache {
        Cache::new(self.path().join("cache"))
    }

    fn import(&self, text: &str) -> Result<Image, Error> {
        import(text, self.path(), &self.cache(), &self.options, &|_| {})
    }

    /// Returns the error's message. No layer, and no part of one, may be left.
    #[track_caller]
    fn refuses(&self, text: &str, expected: &str) -> String {
        let error = self.import(text).expect_err(expected);
        let message = error.to_string();
        assert!(
            matches!(error, Error::Image { .. }) && message.contains(expected),
            "{expected}: {message}"
        );
        assert!(
            message.len() < 1000 && !message.contains(char::is_control),
            "{message:?}"
        );
        for folder in ["cache", "cache/staging"] {
            for child in self.path().join(folder).read_dir().into_iter().flatten() {
                let name = child.unwrap().file_name();
                assert!(
                    !name.to_string_lossy().starts_with("layer-"),
                    "{expected}: {name:?}"
                );
            }
        }
        message
    }

    fn listing(&self, image: &Image) -> Listing {
        let mut tree = Tree::new(self.options.limits);
        let disk = self.path().join("disk");
        for layer in &image.layers {
            tree.apply(File::open(&layer.path).unwrap(), &layer.digest)
                .unwrap();
        }
        tree.pack(&disk, &|_| {}).unwrap();
        listing::of_disk(&disk)
    }
}

/// Imports into an empty cache, and gives the uncompressed layers.
#[track_caller]
fn layers_of(text: &str) -> Vec<Vec<u8>> {
    let importer = Importer::new();
    let layers = importer.import(text).unwrap().layers;
    layers
        .iter()
        .map(|layer| std::fs::read(&layer.path).unwrap())
        .collect()
}
