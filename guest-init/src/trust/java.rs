//! Java reads neither a bundle nor a variable for one. Each installation has a key store, in one of
//! several formats, so its own `keytool` adds the certificate.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::console::log;
use crate::user::certificates::AUTHORITY_FILE;
use crate::user::profile::{Profile, is_executable};

/// Where packages, images and people put installations of Java.
const PARENT_FOLDERS: [&str; 7] = [
    "/opt",
    "/opt/java",
    "/usr/java",
    "/usr/lib/jvm",
    "/usr/lib64/jvm",
    "/usr/local",
    "/usr/local/lib/jvm",
];
/// Where tools that manage versions put them, in a home.
const PARENT_FOLDERS_IN_HOME: [&str; 2] = [".jdks", ".sdkman/candidates/java"];
/// In an installation. The second is that of a JDK 8.
const KEY_STORES: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];
const KEYTOOL_OPTIONS: &str = "-J-Xmx32m -J-XX:+UseSerialGC -J-XX:TieredStopAtLevel=1 -J-XX:-UsePerfData \
    -importcert -noprompt -alias spacelet-proxy -storepass changeit";

/// A failure is only logged, since the template works for all else.
pub fn import_authority(profile: &Profile) {
    // Debian's installations share one key store.
    let mut keytools = BTreeMap::new();
    for home in installations(profile) {
        let keytool = home.join("bin/keytool");
        if is_executable(&keytool) {
            for store in KEY_STORES {
                if let Ok(store) = fs::canonicalize(home.join(store)) {
                    keytools.entry(store).or_insert_with(|| keytool.clone());
                }
            }
        }
    }
    for (store, keytool) in keytools {
        if let Err(error) = import(profile, &keytool, &store) {
            log(format_args!(
                "cannot add the proxy's certificate to {store:?}: {error}"
            ));
        }
    }
}

/// The folders that may be installations.
fn installations(profile: &Profile) -> Vec<PathBuf> {
    let on_path = || {
        let java = fs::canonicalize(profile.find("java")?).ok()?;
        java.ancestors().nth(2).map(PathBuf::from)
    };
    let in_home = PARENT_FOLDERS_IN_HOME.map(|folder| profile.account.home.join(folder));
    let parents = PARENT_FOLDERS.map(PathBuf::from).into_iter().chain(in_home);
    let listed = parents.flat_map(fs::read_dir).flatten().flatten();
    let named = profile.variable("JAVA_HOME").map(PathBuf::from);
    on_path()
        .into_iter()
        .chain(named)
        .chain(listed.map(|entry| entry.path()))
        .collect()
}

fn import(profile: &Profile, keytool: &Path, store: &Path) -> io::Result<()> {
    let output = profile
        .command(keytool)
        .args(KEYTOOL_OPTIONS.split(' '))
        .args(["-file", AUTHORITY_FILE, "-keystore"])
        .arg(store)
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        return Ok(());
    }
    let message = String::from_utf8_lossy(&output.stdout);
    Err(io::Error::other(format!("{:.300}", message.trim())))
}
