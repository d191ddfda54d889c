//! Debian's docker-registry, on loopback.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::images::TAG;
use super::{skopeo_copy, tool};

pub const USER: &str = "reader";
pub const PASSWORD: &str = "pass:wörd";
const BCRYPT: &str = "$2b$04$BNR4GT0ZYCAsQvipVevq2.n9v/P2VHRi/FAqpUCbW44qf9aqcoURS";

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Open,
    /// For [`USER`] with [`PASSWORD`].
    Password,
    /// Open, with the files `certificate.pem` and `key.pem` in its folder.
    Tls,
}

/// A running registry, which is killed on drop.
pub struct Registry {
    /// `127.0.0.1:PORT`
    pub address: String,
    folder: PathBuf,
    access: Access,
    process: Child,
}

impl Registry {
    /// Registries that are started in the same folder serve the same images.
    pub fn start(folder: &Path, access: Access) -> Self {
        let name = format!("registry-{}", access as u8);
        let config = folder.join(format!("{name}.yml"));
        let log = folder.join(format!("{name}.log"));
        let more = match access {
            Access::Open => "",
            Access::Password => "auth: {htpasswd: {realm: test, path: htpasswd}}",
            Access::Tls => "  tls: {certificate: certificate.pem, key: key.pem}",
        };
        let storage = format!(
            "storage: {{filesystem: {{rootdirectory: {:?}}}}}",
            folder.join("storage")
        );
        fs::write(
            &config,
            format!("version: 0.1\n{storage}\nhttp:\n  addr: 127.0.0.1:0\n{more}\n"),
        )
        .unwrap();
        fs::write(folder.join("htpasswd"), format!("{USER}:{BCRYPT}\n")).unwrap();
        let output = File::create(&log).unwrap();
        let mut command = Command::new(tool("docker-registry"));
        command
            .arg("serve")
            .arg(config)
            .current_dir(folder)
            .env_clear();
        command.stdout(output.try_clone().unwrap()).stderr(output);
        let mut registry = Self {
            address: String::new(),
            folder: folder.into(),
            access,
            process: command.spawn().unwrap(),
        };

        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let logged = fs::read_to_string(&log).unwrap();
            let rest = logged.split_once("listening on ").map(|(_, rest)| rest);
            if let Some((address, _)) = rest.and_then(|rest| rest.split_once(['"', ','])) {
                registry.address = address.into();
                return registry;
            }
            let is_running = registry.process.try_wait().unwrap().is_none();
            assert!(is_running && Instant::now() < deadline, "{logged}");
            sleep(Duration::from_millis(20));
        }
    }

    /// Pushes a layout's image as `name`, with more options for `skopeo copy`, and gives its reference.
    pub fn push(&self, layout: &Path, name: &str, options: &[&str]) -> String {
        let reference = format!("{}/{name}", self.address);
        let from = format!("oci:{}:{TAG}", layout.display());
        let to = format!("docker://{reference}");
        let login = format!("--dest-creds={USER}:{PASSWORD}");
        let login = if self.access == Access::Password {
            &login
        } else {
            "--dest-no-creds"
        };
        skopeo_copy(&[options, &["--dest-tls-verify=false", login, &from, &to]].concat());
        reference
    }

    /// The files of the blobs that it holds, the largest first.
    pub fn blobs(&self) -> Vec<PathBuf> {
        let children = |folder: PathBuf| {
            fs::read_dir(folder)
                .unwrap()
                .map(|child| child.unwrap().path())
        };
        let folders = children(self.folder.join("storage/docker/registry/v2/blobs/sha256"));
        let mut blobs: Vec<_> = folders
            .flat_map(children)
            .map(|folder| folder.join("data"))
            .collect();
        blobs.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));
        blobs
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
