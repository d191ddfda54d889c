//! `spacelet sandbox`: a client of the server's `/v1` API.

mod client;
mod process;

use clap::{Args, Subcommand};
use hyper::Method;
use serde_json::{Value, json};
use spacelet_server::v1::Page;
use spacelet_server::v1::{Forks, Sandbox};

use self::client::{Client, PARSE_RESPONSE, sandbox_path};
use self::process::ProcessOptions;
use crate::console::{self, print};
use crate::failure::{Context, Result};

#[derive(Args)]
#[command(after_help = "The key is read from SPACELET_API_KEY.")]
pub struct Arguments {
    /// The server
    #[arg(
        long,
        global = true,
        env = "SPACELET_URL",
        default_value = "http://127.0.0.1:7820"
    )]
    url: String,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the key's sandboxes
    List {
        /// Print them as the API describes them
        #[arg(long)]
        json: bool,
    },
    /// Run a command on this one's standard streams, and exit with its status
    Exec {
        #[command(flatten)]
        options: ProcessOptions,
        id: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Open bash on this terminal
    Shell {
        #[command(flatten)]
        options: ProcessOptions,
        id: String,
    },
    /// Save sandboxes to disk, and end their VMs
    Pause(Ids),
    /// Continue paused sandboxes, or bring back lost ones
    Resume {
        /// Boot anew on their files, with none of their processes or memory
        #[arg(long)]
        recover: bool,
        /// Take lost ones back to their last save, and discard all that came after it
        #[arg(long)]
        rollback: bool,
        #[command(flatten)]
        ids: Ids,
    },
    /// Start copies of a sandbox, and print their ids
    Fork {
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: u32,
        id: String,
    },
    /// End sandboxes, and delete them
    Rm(Ids),
}

#[derive(Args)]
struct Ids {
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let client = Client::new(&arguments.url)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("start")?;
    let status = runtime.block_on(run(&client, arguments.action));
    // A read of standard input may still be waiting.
    runtime.shutdown_background();
    status
}

async fn run(client: &Client, action: Action) -> Result<u8> {
    match action {
        Action::List { json } => list(client, json).await.map(|()| 0),
        Action::Exec {
            options,
            id,
            command,
        } => process::exec(client, &id, command, options).await,
        Action::Shell { options, id } => process::shell(client, &id, options).await,
        Action::Pause(ids) => Ok(send_to_each(client, Method::POST, ids, "/pause", "").await),
        Action::Resume {
            recover,
            rollback,
            ids,
        } => {
            let body = json!({"recover": recover, "rollback": rollback}).to_string();
            Ok(send_to_each(client, Method::POST, ids, "/resume", &body).await)
        }
        Action::Rm(ids) => Ok(send_to_each(client, Method::DELETE, ids, "", "").await),
        Action::Fork { count, id } => {
            let path = sandbox_path(&id) + "/fork";
            let body = json!({"count": count}).to_string();
            let forks: Forks = client.send_for_json(Method::POST, &path, body).await?;
            for fork in forks.items {
                print(format_args!("{}\n", fork.id))?;
            }
            Ok(0)
        }
    }
}

/// Sends the same request for each sandbox, even after one has failed. Returns the exit status.
async fn send_to_each(
    client: &Client,
    method: Method,
    Ids { ids }: Ids,
    suffix: &str,
    body: &str,
) -> u8 {
    let mut status = 0;
    for id in ids {
        let path = sandbox_path(&id) + suffix;
        if let Err(failure) = client.send(method.clone(), &path, body.to_owned()).await {
            status = console::report(failure);
        }
    }
    status
}

async fn list(client: &Client, as_json: bool) -> Result<()> {
    let mut all = Vec::new();
    let mut path = "/v1/sandboxes".to_owned();
    loop {
        let page: Page<Value> = client.send_for_json(Method::GET, &path, "").await?;
        all.extend(page.items);
        let Some(cursor) = page.next else { break };
        path = format!("/v1/sandboxes?after={cursor}");
    }
    if as_json {
        return print(format_args!("{}\n", Value::from(all)));
    }
    let all: Vec<Sandbox> = serde_json::from_value(all.into()).context(PARSE_RESPONSE)?;
    let row = |id: &str, state: &str, expires: &str, template: &str| {
        format!("{id:18}{state:9}{expires:22}{template}\n")
    };
    let mut table = row("ID", "STATE", "EXPIRES", "TEMPLATE");
    for sandbox in all {
        let expires = sandbox
            .expires_at
            .map_or("never".into(), |time| format!("{time:.0}"));
        table += &row(
            &sandbox.id,
            sandbox.state.name(),
            &expires,
            &sandbox.template,
        );
    }
    print(table)
}
