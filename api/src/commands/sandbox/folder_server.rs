//! The background process that serves a folder of this machine to a server's sandboxes.
//!
//! It keeps a WebSocket open, on which the server announces each guest that needs the folder. For each,
//! it opens another WebSocket, and joins that to a jailed process of the library's.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::path::{self, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use clap::Args;
use hyper::body::Incoming;
use hyper::{Response, StatusCode};
use spacelet_server::report::EXIT_INTERNAL;
use spacelet_server::v1::FolderMessage;
use spacelet_server::websocket::WebSocket;
use spacelet_vmm::{Jail, Mount};
use tokio::select;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::client::{Client, check};
use crate::console::print;
use crate::failure::{Context, Failure, Result};
use crate::jail;
use crate::mounts::MountArgument;

pub const COMMAND: &str = "serve-folder";
const START: &str = "start the process that serves a folder";
const OPEN: &str = "open a WebSocket to the server";
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
/// A server that is unreachable for this long is taken to be gone for good.
const GIVE_UP_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Args)]
pub struct Arguments {
    #[arg(long)]
    writable: bool,
    id: String,
    folder: PathBuf,
    guest: PathBuf,
}

/// The parent's handle on the process. Until it is dropped, the process stays even if no sandbox uses it.
pub struct FolderServer {
    /// What a mount calls the folder.
    pub id: String,
    _child: Child,
}

impl FolderServer {
    /// Returns once the process is connected to the server.
    pub fn start(client: &Client, mount: &MountArgument) -> Result<Self> {
        mount.open()?;
        let id = fs::read_to_string("/proc/sys/kernel/random/uuid").context(START)?;
        let id = id.trim().to_owned();
        // It shares no stream with this process, whose caller may be waiting for those to close.
        let mut child = Command::new(env::current_exe().context(START)?)
            .args(["sandbox", "--url", &client.url.to_string(), COMMAND])
            .args(mount.writable.then_some("--writable"))
            .arg(&id)
            .arg(path::absolute(&mount.source).context(START)?)
            .arg(&mount.guest)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context(START)?;
        let stdout = child
            .stdout
            .take()
            .ok_or("it has no output")
            .context(START)?;
        if BufReader::new(stdout).lines().next().is_some() {
            return Ok(Self { id, _child: child });
        }
        let ended = child.wait_with_output().context(START)?;
        let message = String::from_utf8_lossy(&ended.stderr);
        let message = message.lines().last().unwrap_or("its process was killed");
        Err(Failure::new(
            ended.status.code().map_or(EXIT_INTERNAL, |code| code as u8),
            format_args!(
                "cannot serve {:?}: {}",
                mount.source,
                message.trim_start_matches("spacelet: ")
            ),
        ))
    }
}

#[derive(Clone)]
struct Folder {
    client: Client,
    /// The folder's path in the API.
    path: String,
    mount: Mount,
    jail: Jail,
}

/// The process itself. It prints a line once it is connected.
pub async fn serve(client: &Client, arguments: Arguments) -> Result<()> {
    rustix::process::setsid().context("leave the terminal's session")?;
    let folder = Folder {
        client: client.clone(),
        path: format!("/v1/client-folders/{}", arguments.id),
        mount: Mount::new(&arguments.folder, &arguments.guest)?.writable(arguments.writable),
        jail: jail::from_env()?,
    };
    env::set_current_dir("/").context("leave the working folder")?;
    // Later nobody would see why the jail can't be set up.
    folder.start_jailed_process()?;
    let mut socket = open(client.request_websocket(&folder.path).await?).await?;
    print("connected\n")?;

    // Standard input ends when the parent has created its sandbox, has failed, or is killed.
    let (parent, parent_watch) = watch::channel(());
    spawn_blocking(move || {
        _ = io::stdin().read_to_end(&mut Vec::new());
        drop(parent_watch);
    });
    let mut relays = JoinSet::new();
    while folder.answer(socket, &parent, &mut relays).await.is_err() {
        match folder.reconnect().await {
            Some(reopened) => socket = reopened,
            None => {
                // After the key was rotated, running sandboxes keep their streams.
                relays.join_all().await;
                break;
            }
        }
    }
    Ok(())
}

impl Folder {
    /// Takes each stream that the server announces. Returns `Ok` once the folder is unused.
    async fn answer(
        &self,
        mut socket: WebSocket,
        parent: &watch::Sender<()>,
        relays: &mut JoinSet<Result<()>>,
    ) -> io::Result<()> {
        let mut is_released = false;
        loop {
            select! {
                message = socket.receive() => match message? {
                    FolderMessage::Stream { id } => _ = relays.spawn(self.clone().relay(id)),
                    FolderMessage::Unused => return Ok(()),
                    FolderMessage::Release => {}
                },
                () = parent.closed(), if !is_released => {
                    socket.send(&FolderMessage::Release).await?;
                    is_released = true;
                }
                Some(_) = relays.join_next() => {}
            }
        }
    }

    /// `None` if the server no longer takes the key, or stays unreachable.
    async fn reconnect(&self) -> Option<WebSocket> {
        let started = Instant::now();
        while started.elapsed() < GIVE_UP_AFTER {
            sleep(RETRY_INTERVAL).await;
            let Ok(response) = self.request(&self.path).await else {
                continue;
            };
            if response.status() == StatusCode::UNAUTHORIZED {
                return None;
            }
            if let Ok(socket) = open(response).await {
                return Some(socket);
            }
        }
        None
    }

    async fn relay(self, stream_id: u64) -> Result<()> {
        let path = format!("{}/streams/{stream_id}", self.path);
        let mut response = self.request(&path).await?;
        // Many forks at once can exceed the key's rate. The stream waits for a while.
        while response.status() == StatusCode::TOO_MANY_REQUESTS {
            sleep(RETRY_INTERVAL).await;
            response = self.request(&path).await?;
        }
        let socket = open(response).await?;
        let starting = spawn_blocking(move || self.start_jailed_process());
        let stream = starting.await.context(START)??;
        socket.relay(stream).await.context("relay a stream")
    }

    async fn request(&self, path: &str) -> Result<Response<Incoming>> {
        let response = timeout(OPEN_TIMEOUT, self.client.request_websocket(path)).await;
        response.context(OPEN)?
    }

    /// The process ends when the stream is closed.
    fn start_jailed_process(&self) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().context(START)?;
        self.mount.serve(theirs, &self.jail)?;
        Ok(ours)
    }
}

async fn open(response: Response<Incoming>) -> Result<WebSocket> {
    let response = check(response).await?;
    WebSocket::from_response(response).await.context(OPEN)
}
