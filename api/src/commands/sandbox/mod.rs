//! `spacelet sandbox`: a client of the server's `/v1` API.

mod arguments;
mod client;
mod copy;
mod create;
mod folder_server;
mod output;
mod process;

use hyper::Method;
use serde_json::{Value, json};
use spacelet_server::v1::{Page, Sandbox, Snapshot, Volume};

pub use self::arguments::Arguments;
use self::arguments::{Action, Ids, SnapshotAction, VolumeAction};
use self::client::{Client, escaped, sandbox_path};
pub use self::output::print_json_failure;
use self::output::{Format, describe_failure, id_line};
use crate::console;
use crate::failure::{Context, Failure, Result};

const SANDBOXES: &str = "/v1/sandboxes";
const SNAPSHOTS: &str = "/v1/snapshots";
const VOLUMES: &str = "/v1/volumes";

/// What the actions share.
struct Session {
    client: Client,
    format: Format,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    if arguments.json {
        start(arguments, Format::Json).inspect_err(print_json_failure)
    } else {
        start(arguments, Format::Text)
    }
}

fn start(arguments: Arguments, format: Format) -> Result<u8> {
    let client = Client::new(&arguments.url)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("start")?;
    let status = runtime.block_on(Session { client, format }.run(arguments.action));
    // A read of standard input may still be waiting.
    runtime.shutdown_background();
    status
}

impl Session {
    async fn run(&self, action: Action) -> Result<u8> {
        let Self { client, format } = self;
        let done = match action {
            Action::Exec {
                options,
                id,
                command,
            } => return process::exec(client, &id, command, options, *format).await,
            Action::Shell { .. } if *format == Format::Json => Err(Failure::usage(
                "a shell has no --json; use `spacelet sandbox exec`",
            )),
            Action::Shell { options, id } => return process::shell(client, &id, options).await,
            Action::Pause(ids) => return self.post_to_each(ids, "pause", json!({})).await,
            Action::Resume {
                recover,
                rollback,
                ids,
            } => {
                let body = json!({"recover": recover, "rollback": rollback});
                return self.post_to_each(ids, "resume", body).await;
            }
            Action::Rm(Ids { ids }) => return self.remove_each(SANDBOXES, ids).await,
            Action::Snapshots(SnapshotAction::Rm(Ids { ids })) => {
                return self.remove_each(SNAPSHOTS, ids).await;
            }
            Action::Volumes(VolumeAction::Rm { names }) => {
                return self.remove_each(VOLUMES, names).await;
            }
            Action::Create(options) => {
                format.print_created(&create::create(client, options).await?)
            }
            Action::Cp(arguments) => format.print(copy::copy(client, arguments).await?, ""),
            Action::Fork { count, id } => self.fork(&id, count).await,
            Action::Snapshot { name, id } => {
                let snapshot = self.post(&id, "snapshots", json!({"name": name})).await?;
                format.print_created(&snapshot)
            }
            Action::Rollback { id, snapshot } => {
                let body = json!({"snapshot": snapshot});
                format.print(self.post(&id, "rollback", body).await?, "")
            }
            Action::Volumes(VolumeAction::Create { name }) => self.create_volume(&name).await,
            Action::List => self.list_sandboxes().await,
            Action::Snapshots(SnapshotAction::List) => self.list_snapshots().await,
            Action::Volumes(VolumeAction::List) => self.list_volumes().await,
            Action::ServeFolder(arguments) => folder_server::serve(client, arguments).await,
        };
        done.map(|()| 0)
    }

    async fn post(&self, id: &str, call: &str, body: Value) -> Result<Value> {
        let path = format!("{}/{call}", sandbox_path(id));
        self.client
            .send_for_json(Method::POST, &path, body.to_string())
            .await
    }

    async fn fork(&self, id: &str, count: u32) -> Result<()> {
        let response = self.post(id, "fork", json!({"count": count})).await?;
        let forks: Page<Value> =
            serde_json::from_value(response).context(client::PARSE_RESPONSE)?;
        let ids = String::from_iter(forks.items.iter().map(id_line));
        self.format.print(forks.items, ids)
    }

    async fn create_volume(&self, name: &str) -> Result<()> {
        let body = json!({"name": name}).to_string();
        let volume: Value = self
            .client
            .send_for_json(Method::POST, VOLUMES, body)
            .await?;
        self.format.print(volume, format_args!("{name}\n"))
    }

    async fn post_to_each(&self, Ids { ids }: Ids, call: &str, body: Value) -> Result<u8> {
        let post = async |id: &str| self.post(id, call, body.clone()).await;
        self.for_each(ids, post).await
    }

    async fn remove_each(&self, list: &str, ids: Vec<String>) -> Result<u8> {
        let remove = async |id: &str| {
            let path = format!("{list}/{}", escaped(id));
            drop(self.client.send(Method::DELETE, &path, "").await?);
            Ok(json!({"id": id}))
        };
        self.for_each(ids, remove).await
    }

    /// Acts on each id, even after one has failed. Returns the exit status.
    async fn for_each(
        &self,
        ids: Vec<String>,
        act: impl AsyncFn(&str) -> Result<Value>,
    ) -> Result<u8> {
        let mut status = 0;
        let mut results = Vec::new();
        for id in ids {
            results.push(act(&id).await.unwrap_or_else(|failure| {
                let mut described = describe_failure(&failure);
                described["id"] = id.into();
                status = console::report(failure);
                described
            }));
        }
        self.format.print(results, "").map(|()| status)
    }

    async fn list_sandboxes(&self) -> Result<()> {
        let row = |sandbox: Sandbox| {
            let expires = sandbox
                .expires_at
                .map_or("never".into(), |time| format!("{time:.0}"));
            let state = sandbox.state.name().into();
            [sandbox.id, state, expires, sandbox.template]
        };
        let titles = ["ID", "STATE", "EXPIRES", "TEMPLATE"];
        self.format
            .print_table(self.client.list(SANDBOXES).await?, titles, row)
    }

    async fn list_snapshots(&self) -> Result<()> {
        let row = |snapshot: Snapshot| {
            let created = format!("{:.0}", snapshot.created_at);
            let name = snapshot.name.unwrap_or_default();
            [snapshot.id, snapshot.sandbox, created, name]
        };
        let titles = ["ID", "SANDBOX", "CREATED", "NAME"];
        self.format
            .print_table(self.client.list(SNAPSHOTS).await?, titles, row)
    }

    async fn list_volumes(&self) -> Result<()> {
        let row = |volume: Volume| {
            let size = format!("{}M", volume.stored_bytes.div_ceil(1 << 20));
            [volume.name, size, format!("{:.0}", volume.created_at)]
        };
        let titles = ["NAME", "SIZE", "CREATED"];
        self.format
            .print_table(self.client.list(VOLUMES).await?, titles, row)
    }
}
