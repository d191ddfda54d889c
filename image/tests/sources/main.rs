//! Images from registries and files.
