//! Adds an account to an image, with no tool of the image's.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use super::copy::Lookup;
use crate::error::{Context, Error};
use crate::tree::{Content, Metadata, TarWriter};

const FIRST_ID: u32 = 1000;

/// An account with a group and a home of its own, which may use `sudo` without a password.
#[derive(Clone, Debug)]
pub struct NewAccount {
    /// Its name.
    pub name: String,
}

impl NewAccount {
    /// Writes an uncompressed tar layer, which is empty if `image` has the account.
    pub fn write_layer(&self, image: &dyn Lookup, out: File) -> Result<(), Error> {
        let mut tar = TarWriter::new(BufWriter::new(out));
        self.write_files(image, &mut tar)
            .and_then(|()| tar.finish())
            .context("add an account to", Path::new("/etc/passwd"))
    }

    fn write_files(
        &self,
        image: &dyn Lookup,
        tar: &mut TarWriter<BufWriter<File>>,
    ) -> io::Result<()> {
        let name = &self.name;
        let users = Table::read(image, "/etc/passwd", "root:*:0:0::/root:/bin/sh\n");
        let groups = Table::read(image, "/etc/group", "root:*:0:\n");
        if users.id_of(name).is_some() {
            return Ok(());
        }
        let is_free = |id: &u32| !users.has_id(*id) && !groups.has_id(*id);
        let uid = (FIRST_ID..).find(is_free).unwrap_or(FIRST_ID);
        let gid = groups.id_of(name).unwrap_or(uid);
        let has_bash = image.is_file(Path::new("/bin/bash"));
        let shell = if has_bash { "/bin/bash" } else { "/bin/sh" };
        let mut write = |path: &str, mode, bytes: Vec<u8>| {
            let metadata = Metadata::new(mode, (0, 0));
            tar.write_content(path.as_bytes(), &Content::Memory(bytes), &metadata)
        };
        let user_line = format!("{name}:*:{uid}:{gid}::/home/{name}:{shell}\n");
        write("etc/passwd", 0o644, users.with_line(&user_line))?;
        if groups.id_of(name).is_none() {
            write(
                "etc/group",
                0o644,
                groups.with_line(&format!("{name}:*:{gid}:\n")),
            )?;
        }
        // sudo skips a file whose name has a dot.
        let rule_file = format!("etc/sudoers.d/{}", name.replace('.', "_"));
        write(
            &rule_file,
            0o440,
            format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL\n").into(),
        )?;
        tar.write_folder(
            format!("home/{name}").as_bytes(),
            &Metadata::new(0o755, (uid, gid)),
        )
    }
}

/// The bytes of `/etc/passwd` or `/etc/group`.
struct Table(Vec<u8>);

impl Table {
    fn read(image: &dyn Lookup, path: &str, default: &str) -> Self {
        Self(
            image
                .read(Path::new(path))
                .unwrap_or_else(|| default.into()),
        )
    }

    fn rows(&self) -> impl Iterator<Item = (&[u8], u32)> {
        self.0.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut fields = line.split(|&byte| byte == b':');
            let name = fields.next()?;
            Some((name, str::from_utf8(fields.nth(1)?).ok()?.parse().ok()?))
        })
    }

    fn id_of(&self, wanted: &str) -> Option<u32> {
        let (_, id) = self.rows().find(|(name, _)| *name == wanted.as_bytes())?;
        Some(id)
    }

    fn has_id(&self, wanted: u32) -> bool {
        self.rows().any(|(_, id)| id == wanted)
    }

    fn with_line(&self, line: &str) -> Vec<u8> {
        let is_complete = self.0.is_empty() || self.0.ends_with(b"\n");
        let separator = if is_complete { "" } else { "\n" };
        [&self.0, separator.as_bytes(), line.as_bytes()].concat()
    }
}
