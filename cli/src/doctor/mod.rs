//! `limen doctor`: takes a session's steps one at a time, and says which is the first to fail and what to do.
//!
//! It has no call of its own, so it learns nothing that `limen ls` and an attempt to connect would not show.

mod access;
mod network;
mod report;

use std::process::ExitCode;

use self::report::{Finding, Report};
use crate::login::{self, PlaceArgs};
use crate::output::Listing;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A resource to check as well, or HOST.RESOURCE in a fleet [AS: the first that policy gives you]
    #[arg(value_name = "[AS@]RESOURCE")]
    target: Option<String>,
    #[command(flatten)]
    place: PlaceArgs,
    #[command(flatten)]
    listing: Listing,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (home, mut report) = (login::home()?, Report::default());
    let place = args.place.locate(&home, None)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut examine = || -> Result<(), Finding> {
        let cluster = network::check(&runtime, &place, &mut report)?;
        let (login, link) = access::check_login(&home, &cluster, &place, &mut report)?;
        let Some(target) = &args.target else { return Ok(()) };
        access::check_resource(&runtime, &login, &link, target, &mut report)
    };
    if let Err(failure) = examine() {
        report.ends_with(failure);
    }
    // A name server that never answers would otherwise keep this process waiting.
    runtime.shutdown_background();
    report.print(args.listing.format)?;
    Ok(if report.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
