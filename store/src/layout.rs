//! What a blob store must know of its caller's files.

/// How the files in a [`BlobStore`](crate::BlobStore) are named.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The name of the file that is being written in an entry's folder.
    pub draft: &'static str,
    /// Whether this is the name of a blob or an attachment. The store never deletes other files.
    pub is_ours: fn(&str) -> bool,
    /// The blobs and attachments to keep beside this manifest. If it can't be decoded, `None`
    /// keeps them all, since a later release may know what it names.
    pub files_in_use: fn(&[u8]) -> Option<Vec<String>>,
    /// Whether entries that have the same blob share one file.
    pub sharing: Option<Sharing>,
}

/// How the entries of a store share blobs.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    /// The folder, beside the entries, that has a further hard link to each blob. Its name starts
    /// with a dot.
    pub folder: &'static str,
    /// Whether the blob of this name may be a link to a file outside the store, as in the cache.
    pub is_borrowed: fn(&str) -> bool,
}
