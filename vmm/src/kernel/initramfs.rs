//! The initramfs, which brings guest-init into any image.

static GUEST_INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/spacelet-guest-init"));

/// A cpio archive in the "newc" format, with `/init` and the console that it writes to.
pub(super) fn build() -> Vec<u8> {
    let mut archive = Vec::new();
    append(&mut archive, "dev", libc::S_IFDIR | 0o755, (0, 0), &[]);
    append(
        &mut archive,
        "dev/console",
        libc::S_IFCHR | 0o600,
        (5, 1),
        &[],
    );
    append(
        &mut archive,
        "init",
        libc::S_IFREG | 0o755,
        (0, 0),
        GUEST_INIT,
    );
    append(&mut archive, "TRAILER!!!", 0, (0, 0), &[]);
    archive
}

fn append(
    archive: &mut Vec<u8>,
    name: &str,
    mode: u32,
    (major, minor): (u32, u32),
    contents: &[u8],
) {
    let (inode, links) = (archive.len() as u32 + 1, 1);
    let (size, name_size) = (contents.len() as u32, name.len() as u32 + 1);
    let fields = [
        inode, mode, 0, 0, links, 0, size, 0, 0, major, minor, name_size, 0,
    ];
    let header = format!(
        "070701{}{name}\0",
        fields.map(|field| format!("{field:08x}")).concat()
    );
    for part in [header.as_bytes(), contents] {
        archive.extend_from_slice(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
