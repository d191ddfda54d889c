//! The messages between the outer process and the process that becomes QEMU.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::protocol::Share;
use crate::view::SYSTEM_PATHS;

/// Where a QEMU that is not the system's keeps its files, below the parent of its `bin`.
const INSTALL_FOLDERS: [&str; 4] = ["lib", "lib64", "share/qemu", "share/seabios"];
const PACKAGE_STORES: [&str; 2] = ["/nix/store", "/gnu/store"];

/// QEMU's command line, and the files that it may reach.
#[derive(Serialize, Deserialize)]
pub struct JailPlan {
    /// A path that leads through no symbolic link.
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// The inherited files that QEMU opens again by name.
    pub inherited: Vec<Share>,
    pub shares: Vec<Share>,
    /// Folders within shares that appear empty.
    pub hidden: Vec<OsString>,
    pub has_namespaces: bool,
}

#[derive(Serialize, Deserialize)]
pub enum JailReport {
    Entered(Confinement),
    /// The process may have entered some namespaces, so it exits. Try again without them.
    NamespacesRefused(String),
}

/// How much of the jail this host allowed.
#[derive(Serialize, Deserialize)]
pub struct Confinement {
    /// Each layer that this host refuses, with the reason.
    pub gaps: Vec<String>,
    /// The group as which the user's supplementary groups appear, if there is a user namespace.
    pub unmapped_group: Option<u32>,
}

impl JailPlan {
    /// Where QEMU finds each share.
    pub fn share_paths(&self) -> Vec<PathBuf> {
        if self.has_namespaces {
            return (0..self.shares.len()).map(share_path).collect();
        }
        self.shares
            .iter()
            .map(|share| PathBuf::from(&share.path))
            .collect()
    }

    /// The files that QEMU needs in order to start. None of these paths is within another.
    pub fn program_files(&self) -> Vec<PathBuf> {
        let program = Path::new(&self.program);
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        let system = SYSTEM_PATHS
            .iter()
            .chain(&PACKAGE_STORES)
            .map(PathBuf::from);
        let installed = INSTALL_FOLDERS.map(|folder| prefix.join(folder));
        let mut paths: Vec<PathBuf> = Vec::new();
        for path in system.chain(installed).chain([program.into()]) {
            if path.exists() && !paths.iter().any(|earlier| path.starts_with(earlier)) {
                paths.push(path);
            }
        }
        paths
    }
}

/// Where a share is mounted in QEMU's mount namespace.
pub fn share_path(index: usize) -> PathBuf {
    format!("/shares/{index}").into()
}
