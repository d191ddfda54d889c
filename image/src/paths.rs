//! Paths inside an image, which are bytes.

/// The names between the slashes, empty ones included.
pub(crate) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// The names in `path`, with no link followed. `..` removes the name before it, and stops at the
/// root.
pub(crate) fn normalize(path: &[u8]) -> Vec<&[u8]> {
    let mut names = Vec::new();
    for name in components(path) {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    names
}
