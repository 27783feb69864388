//! How proxies and workers come into a cluster, and stay in it.

mod lifetimes;
mod starting;
mod tokens;

use std::process::Command;

use limen_e2e::Run;

const INVALID: &str = "invalid, expired, or already used join token";

/// It must give up with exit code 1, saying `why`. Returns all that it said.
#[track_caller]
fn gives_up(command: &mut Command, why: &str) -> String {
    let ran = command.run();
    assert!(ran.status.code() == Some(1) && ran.stderr.contains(why), "expected exit 1 with `{why}`: {ran}");
    ran.stderr
}
