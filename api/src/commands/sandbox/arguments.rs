//! The command line of `spacelet sandbox`.

use clap::{Args, Subcommand};

use super::create::CreateOptions;
use super::process::{ExecOptions, ProcessOptions};
use super::{copy, folder_server};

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
    pub(super) url: String,
    /// Print the result, or the failure, as one line of JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
    #[command(subcommand)]
    pub(super) action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Start a sandbox, and print its id
    Create(CreateOptions),
    /// List the key's sandboxes
    List,
    /// Run a command on this one's standard streams, and exit with its status
    Exec {
        #[command(flatten)]
        options: ExecOptions,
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
    /// Copy a file or a folder into a sandbox, or out of one
    Cp(copy::Arguments),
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
        /// How many
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: u32,
        id: String,
    },
    /// Save a copy of a sandbox, which goes on, and print the snapshot's id
    Snapshot {
        /// Serves wherever the id does; an older snapshot loses it
        #[arg(long)]
        name: Option<String>,
        id: String,
    },
    /// Take a sandbox back to one of its snapshots; it keeps its id, token and ports
    Rollback {
        id: String,
        /// The snapshot's id or name [default: the sandbox's latest]
        snapshot: Option<String>,
    },
    /// End sandboxes, and delete them
    Rm(Ids),
    /// List and delete the key's snapshots
    #[command(subcommand)]
    Snapshots(SnapshotAction),
    /// Create, list and delete the key's volumes
    #[command(subcommand)]
    Volumes(VolumeAction),
    #[command(name = folder_server::COMMAND, hide = true)]
    ServeFolder(folder_server::Arguments),
}

#[derive(Subcommand)]
pub enum SnapshotAction {
    /// List the snapshots
    List,
    /// Delete snapshots, by id or name
    Rm(Ids),
}

#[derive(Subcommand)]
pub enum VolumeAction {
    /// Create an empty volume
    Create { name: String },
    /// List the volumes
    List,
    /// Delete volumes, with their files
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct Ids {
    #[arg(value_name = "ID", required = true)]
    pub ids: Vec<String>,
}
