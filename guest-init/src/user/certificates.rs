//! Where programs are told to look for root certificates.

use std::path::Path;

use spacelet_protocol::CA_BUNDLES;

/// The proxy's certificate authority. `update-ca-certificates` reads its folder, so a rebuilt bundle
/// still has it.
pub const AUTHORITY_FILE: &str = "/usr/local/share/ca-certificates/spacelet.crt";

/// The image's file of root certificates.
pub fn bundle_path() -> &'static str {
    CA_BUNDLES
        .into_iter()
        .find(|path| Path::new(path).is_file())
        .unwrap_or(CA_BUNDLES[0])
}
