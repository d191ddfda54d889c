//! Lists all that a copy takes.

use std::fs::File;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::context::{BuildContext, ContextOrigin};
use super::ignore::DockerIgnore;
use super::origin::ImageOrigin;
use super::request::Copy;
use super::source::Source;
use crate::error::Error;
use crate::recipe::dialect::Dialect;
use crate::tree::{Content, Extent, Tree};

/// Downloads a URL, and checks the file against a checksum if there is one.
pub type Download<'a> = &'a dyn Fn(&str, Option<&str>) -> Result<File, Error>;

/// A list of the files that a [`struct@Copy`] takes. Their contents are read later.
#[derive(derive_more::Debug)]
#[debug("Files {{ .. }}")]
pub struct Files(pub(super) Vec<Source>);

impl Copy {
    /// Lists the files of a copy that has no [`from`](Self::from).
    pub fn read_context(&self, context: &BuildContext, download: Download) -> Result<Files, Error> {
        let mut origin = None;
        self.read(|text| {
            if self.is_add && is_url(text) {
                return Ok(vec![self.download(text, download)?]);
            }
            let origin = match &mut origin {
                Some(origin) => origin,
                None => origin.insert(ContextOrigin::open(context, self)?),
            };
            self.find(origin, text)
        })
    }

    /// Lists the files of a copy whose [`from`](Self::from) is `tree`.
    pub fn read_image(&self, tree: &Tree) -> Result<Files, Error> {
        let mut origin = ImageOrigin {
            tree,
            name: self.from().unwrap_or_default(),
            is_archive: self.dialect != Dialect::Docker,
        };
        self.read(|text| self.find(&mut origin, text))
    }

    fn read(
        &self,
        mut find: impl FnMut(&str) -> Result<Vec<Source>, Error>,
    ) -> Result<Files, Error> {
        let mut excludes = DockerIgnore::default();
        for rule in &self.excludes {
            excludes.add(rule).map_err(|problem| self.error(problem))?;
        }
        let mut sources = Vec::new();
        for text in &self.sources {
            for mut source in find(text)? {
                source.listing.retain(|path| !excludes.excludes(path));
                if source.listing.top.is_folder() || !excludes.excludes(&source.name) {
                    sources.push(source);
                }
            }
        }
        for (name, text) in &self.texts {
            let name = Path::new(name).file_name().unwrap_or_default();
            sources.push(Source::file(
                name.into(),
                0o644,
                Content::Memory(text.clone().into()),
            ));
        }
        Ok(Files(sources))
    }

    fn download(&self, url: &str, download: Download) -> Result<Source, Error> {
        let address = url.split(['?', '#']).next().unwrap_or_default();
        if !address.starts_with("http") || address.ends_with(".git") {
            return Err(self.error("ADD of a Git repository is not supported; use RUN git clone"));
        }
        let path = address.splitn(4, '/').nth(3).unwrap_or_default();
        let path = PathBuf::from(&*percent_decode_str(path).decode_utf8_lossy());
        let file = download(url, self.checksum.as_deref()).map_err(|error| self.locate(error))?;
        let extent = Extent::whole(file).map_err(|cause| self.error(cause.to_string()))?;
        let name = path.file_name().unwrap_or("download".as_ref());
        Ok(Source {
            is_download: true,
            ..Source::file(name.into(), 0o600, Content::Stored(extent))
        })
    }
}

fn is_url(text: &str) -> bool {
    let starts = ["http://", "https://", "git://", "ssh://", "git@"];
    starts.iter().any(|start| text.starts_with(start))
}
