//! Whatever Spacelet keeps on disk.

pub mod checksum;
