//! The initramfs, which brings guest-init into any image.

use std::io::{self, Cursor};

use cpio::NewcBuilder;

use crate::embedded::GUEST_INIT;

/// A cpio archive in the "newc" format, with `/init` and the console that it writes to.
pub(super) fn build() -> io::Result<Vec<u8>> {
    let console = NewcBuilder::new("dev/console").rdev_major(5).rdev_minor(1);
    let files = [
        (NewcBuilder::new("dev").mode(libc::S_IFDIR | 0o755), &[][..]),
        (console.mode(libc::S_IFCHR | 0o600), &[]),
        (
            NewcBuilder::new("init").mode(libc::S_IFREG | 0o755),
            GUEST_INIT,
        ),
    ];
    let inputs = files.map(|(header, contents)| (header, Cursor::new(contents)));
    cpio::write_cpio(inputs.into_iter(), Vec::new())
}

#[cfg(test)]
mod tests {
    use cpio::NewcReader;

    use super::*;

    #[test]
    fn the_archive_has_the_console_and_init() {
        let archive = build().unwrap();
        let mut rest = &archive[..];
        for expected in [
            ("dev", 0o040_755, (0, 0), 0),
            ("dev/console", 0o020_600, (5, 1), 0),
            ("init", 0o100_755, (0, 0), GUEST_INIT.len() as u32),
        ] {
            let reader = NewcReader::new(rest).unwrap();
            let entry = reader.entry();
            let device = (entry.rdev_major(), entry.rdev_minor());
            assert_eq!(
                (entry.name(), entry.mode(), device, entry.file_size()),
                expected
            );
            rest = reader.finish().unwrap();
        }
        assert!(NewcReader::new(rest).unwrap().entry().is_trailer());
    }
}
