//! `spacelet sandbox create`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use clap::Args;
use hyper::Method;
use serde_json::{Value, json};
use spacelet_server::units;
use spacelet_server::v1::Mount;

use super::client::{Client, escaped};
use super::folder_server::FolderServer;
use super::process::parse_assignment;
use crate::failure::{Failure, Result};
use crate::mounts::{MountArgument, check_distinct};

#[derive(Args)]
pub struct CreateOptions {
    /// A template's name, or a snapshot's id or name [default: base]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Mount a volume, or with a slash a folder of this machine; read-only without :rw; may be repeated
    #[arg(long = "mount", value_name = "SOURCE[:GUEST][:ro|:rw]")]
    mounts: Vec<MountArgument>,
    /// Set a variable for every process; may be repeated
    #[arg(long, value_name = "K=V", value_parser = parse_assignment)]
    env: Vec<(String, String)>,
    /// Allow NAME, *.NAME, an address, a range or *, on ports 80 and 443 or on :PORTS; may be repeated
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Remove the sandbox after this long [default: the key's, usually 5m]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// At the timeout, pause it instead, until the next request to it
    #[arg(long)]
    keep: bool,
    /// Attach a note of your own; may be repeated
    #[arg(long, value_name = "K=V", value_parser = parse_assignment)]
    metadata: Vec<(String, String)>,
}

/// Returns the server's description of the sandbox.
pub async fn create(client: &Client, options: CreateOptions) -> Result<Value> {
    check_distinct(&options.mounts)?;
    // Each goes on by itself if the sandbox uses its folder, and otherwise exits once it is dropped.
    let mut folder_servers = Vec::new();
    let mut mounts = Vec::new();
    for argument in &options.mounts {
        let mut mount = Mount {
            volume: None,
            client_folder: None,
            path: utf8(&argument.guest)?.into(),
            writable: argument.writable,
        };
        if is_path(&argument.source) {
            let server = FolderServer::start(client, argument)?;
            mount.client_folder = Some(server.id.clone());
            folder_servers.push(server);
        } else {
            mount.volume = Some(find_volume(client, utf8(&argument.source)?).await?);
        }
        mounts.push(mount);
    }
    let mut request = json!({
        "template": options.template,
        "env": BTreeMap::from_iter(options.env),
        "metadata": BTreeMap::from_iter(options.metadata),
        "policy": {"allow": Some(options.allow).filter(|rules| !rules.is_empty())},
        "timeout_seconds": options.timeout.map(|time| time.as_secs_f64()),
        "on_timeout": if options.keep { "pause" } else { "remove" },
        "auto_resume": options.keep,
    });
    // An older server refuses the field.
    if !mounts.is_empty() {
        request["mounts"] = json!(mounts);
    }
    client
        .send_for_json(Method::POST, "/v1/sandboxes", request.to_string())
        .await
}

/// Whether a mount's source is a folder of this machine, rather than a volume's name.
fn is_path(source: &Path) -> bool {
    let text = source.as_os_str().as_encoded_bytes();
    text.contains(&b'/') || matches!(text, b"." | b"..")
}

/// A missing volume is not created, since its name may be that of a folder here.
async fn find_volume(client: &Client, name: &str) -> Result<String> {
    let path = format!("/v1/volumes/{}/files/info?path=.", escaped(name));
    match client.find::<Value>(&path).await? {
        Some(_) => Ok(name.into()),
        None => Err(Failure::usage(format!(
            "there is no volume {name:?}; create it with `spacelet sandbox volumes create`, or write {:?} for a folder",
            format!("./{name}")
        ))),
    }
}

fn utf8(path: &Path) -> Result<&str> {
    path.to_str()
        .ok_or_else(|| Failure::usage(format!("{path:?} is not UTF-8")))
}
