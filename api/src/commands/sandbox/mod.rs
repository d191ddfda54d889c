//! `spacelet sandbox`: a client of the server's `/v1` API.

mod client;
mod process;

use clap::{Args, Subcommand};
use hyper::Method;
use serde_json::{Value, json};

use self::client::{Client, sandbox_path};
use self::process::Surroundings;
use crate::failure::{Failure, Result, print};
use spacelet_server::v1::Page;
use spacelet_server::v1::{Forks, Sandbox};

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
        surroundings: Surroundings,
        id: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Open bash on this terminal
    Shell {
        #[command(flatten)]
        surroundings: Surroundings,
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
        .build();
    let runtime = runtime.map_err(|error| Failure::ours(format!("cannot start: {error}")))?;
    let status = runtime.block_on(act(&client, arguments.action));
    // A read of standard input may still be waiting.
    runtime.shutdown_background();
    status
}

async fn act(client: &Client, action: Action) -> Result<u8> {
    match action {
        Action::List { json } => list(client, json).await.map(|()| 0),
        Action::Exec {
            surroundings,
            id,
            command,
        } => process::exec(client, &id, command, surroundings).await,
        Action::Shell { surroundings, id } => process::shell(client, &id, surroundings).await,
        Action::Pause(ids) => Ok(for_each(client, Method::POST, ids, "/pause", "").await),
        Action::Resume {
            recover,
            rollback,
            ids,
        } => {
            let body = json!({"recover": recover, "rollback": rollback}).to_string();
            Ok(for_each(client, Method::POST, ids, "/resume", &body).await)
        }
        Action::Rm(ids) => Ok(for_each(client, Method::DELETE, ids, "", "").await),
        Action::Fork { count, id } => {
            let (path, body) = (sandbox_path(&id) + "/fork", json!({"count": count}));
            let forks: Forks = client.ask(Method::POST, &path, body.to_string()).await?;
            print(String::from_iter(
                forks.items.iter().map(|it| format!("{}\n", it.id)),
            ))
            .map(|()| 0)
        }
    }
}

/// A failure doesn't keep the others from being tried.
async fn for_each(
    client: &Client,
    method: Method,
    Ids { ids }: Ids,
    suffix: &str,
    body: &str,
) -> u8 {
    let mut status = 0;
    for id in ids {
        if let Err(failure) = client
            .send(
                method.clone(),
                &(sandbox_path(&id) + suffix),
                body.to_owned(),
            )
            .await
        {
            status = failure.report();
        }
    }
    status
}

async fn list(client: &Client, as_json: bool) -> Result<()> {
    let (mut all, mut query) = (Vec::new(), Some(String::new()));
    while let Some(asked) = query {
        let page: Page<Value> = client
            .ask(Method::GET, &format!("/v1/sandboxes{asked}"), "")
            .await?;
        all.extend(page.items);
        query = page.next.map(|cursor| format!("?after={cursor}"));
    }
    if as_json {
        return print(format_args!("{}\n", Value::from(all)));
    }
    let all: Vec<Sandbox> = serde_json::from_value(all.into()).map_err(client::unintelligible)?;
    let row = |id: &str, state: &str, expires: &str, template: &str| {
        format!("{id:18}{state:9}{expires:22}{template}\n")
    };
    let mut table = row("ID", "STATE", "EXPIRES", "TEMPLATE");
    for it in all {
        let expires = it
            .expires_at
            .map_or("never".into(), |time| format!("{time:.0}"));
        table += &row(&it.id, it.state.name(), &expires, &it.template);
    }
    print(table)
}
