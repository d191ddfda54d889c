//! Writes this machine's files as a tar archive.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use tar::{Builder, Header};

use super::summary::Summary;
use crate::failure::{Failure, Result};

/// Links in a folder are kept as links.
pub struct Packer<W: Write> {
    archive: Builder<W>,
    pub summary: Summary,
}

impl<W: Write> Packer<W> {
    pub fn new(output: W) -> Self {
        Self {
            archive: Builder::new(output),
            summary: Summary::default(),
        }
    }

    /// Adds what is at `path` under `name`, with all that it holds.
    pub fn add(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> Result<()> {
        self.add_entry(path, name, metadata)
            .map_err(|error| Failure::unreadable(path, &error))?;
        if metadata.is_dir() {
            self.add_contents(path, name)?;
        }
        Ok(())
    }

    pub fn add_contents(&mut self, folder: &Path, name: &Path) -> Result<()> {
        let entries: Vec<_> = fs::read_dir(folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
            .map_err(|error| Failure::unreadable(folder, &error))?;
        for entry in entries {
            let path = folder.join(&entry);
            let metadata =
                fs::symlink_metadata(&path).map_err(|error| Failure::unreadable(&path, &error))?;
            self.add(&path, &name.join(entry), &metadata)?;
        }
        Ok(())
    }

    pub fn output(&mut self) -> &mut W {
        self.archive.get_mut()
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.archive.finish()?;
        self.output().flush()
    }

    fn add_entry(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(header.mode()? & 0o777);
        if metadata.is_file() {
            let size = metadata.len();
            self.summary.add_file(size);
            let contents = ExactReader(File::open(path)?.take(size));
            self.archive.append_data(&mut header, name, contents)
        } else if metadata.is_dir() {
            self.archive.append_data(&mut header, name, io::empty())
        } else if metadata.is_symlink() {
            self.archive
                .append_link(&mut header, name, fs::read_link(path)?)
        } else {
            self.summary.skip(path, "it is a special file");
            Ok(())
        }
    }
}

/// Fails unless the file has the size that its header gives.
struct ExactReader(io::Take<File>);

impl Read for ExactReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if count == 0 && (self.0.limit() > 0 || self.0.get_mut().read(&mut [0])? > 0) {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "its size changed while it was read",
            ));
        }
        Ok(count)
    }
}
