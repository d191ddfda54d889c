//! How a template's programs run. The settings are a file on the root disk, so that they stay with
//! every saved sandbox.

use serde::{Deserialize, Serialize};

/// Where guest-init looks for [`Settings`]. A disk without the file has the defaults.
pub const SETTINGS_FILE: &str = "/etc/spacelet/settings";
/// Set on the kernel's command line while a template is built. guest-init then ignores
/// [`SETTINGS_FILE`], adds no account, and can send a layer.
pub const BUILD_VARIABLE: &str = "SPACELET_BUILD";

/// Where Debian and Alpine, Fedora, and SUSE keep their root certificates.
pub const CA_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

/// The root certificates of a build's steps. In a sandbox it leads to the image's own, since a step
/// may have stored the path in some tool's settings.
pub const STEP_ROOTS_FILE: &str = "/run/spacelet/roots.pem";

/// The magic, then version 1 as a little-endian `u32`.
const HEADER: &[u8] = b"SPLTSETS\x01\0\0\0";

/// The settings for programs, from an image and its recipe.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// Variables set on top of the default environment.
    pub env: Vec<(String, String)>,
    /// `USER[:GROUP]`, each a name or a number. The default is `user`, which is added if need be.
    pub user: Option<String>,
    /// The working folder, which is made if need be. The default is the account's home.
    pub folder: Option<String>,
    /// Modules that the warm Python imports.
    pub python_imports: Vec<String>,
    /// Modules that the warm Node requires.
    pub node_imports: Vec<String>,
    /// The service that is started ahead of the snapshot.
    pub service: Option<Daemon>,
}

/// A template's service.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Daemon {
    /// For `sh -c`.
    pub command: String,
    /// It is ready once this port accepts a connection.
    pub port: Option<u16>,
    /// It is ready once this shell command succeeds.
    pub ready: Option<String>,
}

impl Settings {
    /// The content of [`SETTINGS_FILE`].
    pub fn to_file(&self) -> Vec<u8> {
        postcard::to_extend(self, HEADER.to_vec()).unwrap_or_default()
    }

    /// `None` unless [`to_file`](Self::to_file) made these bytes.
    pub fn from_file(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(HEADER)?).ok()
    }
}
