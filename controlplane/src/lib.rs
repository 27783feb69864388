//! Limen's control plane: it decides and records.
//!
//! The database does all the coordinating. Every write is a `Change`, which holds the cluster's root row from start to
//! commit and stores its audit events with it. Every call comes in through the gate in `api`, which knows who may make it.

mod api;
mod args;
mod audit;
mod cluster;
mod console;
mod export;
mod fleet;
mod host;
mod jobs;
mod login;
mod metrics;
mod people;
mod recovery;
mod rotation;
mod serve;
mod sessions;
mod store;
mod sweep;
mod usage;
mod workload;

use std::process::ExitCode;

pub use args::Args;
pub use login::SignOnArgs;

/// A failure's code tells a client whether to try again, and its message is for a person.
type Result<T, E = tonic::Status> = std::result::Result<T, E>;

/// Serves until SIGINT or SIGTERM, or runs one host-local command.
pub fn main(args: Args) -> ExitCode {
    limen_tunnel::daemon::run(&args.log, async |stop| match args.command {
        Some(command) => host::run(&args.storage, command).await,
        None => serve::run(&args.storage, args.serve, stop).await,
    })
}

/// For what no caller can cause, such as a failure to sign.
fn internal(error: impl std::fmt::Display) -> tonic::Status {
    tonic::Status::internal(error.to_string())
}

/// A caller's text, fit to be repeated in a message.
fn quoted(text: &str) -> String {
    format!("`{}`", text.chars().take(100).collect::<String>().escape_debug())
}

/// Keeps a status's code and metadata out of what an operator reads.
fn plainly(status: tonic::Status) -> anyhow::Error {
    anyhow::anyhow!("{}", status.message())
}
