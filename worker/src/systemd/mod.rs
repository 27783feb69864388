//! `limen-worker daemon`: installing the worker as a systemd service, and taking it away.

mod service;
mod unit;

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use limen_identity::files::{self, FileError};
use limen_tunnel::Repin;
use rustix::fs::{Access, access};

use self::service::Service;
use crate::Args;
use crate::job::Check;

const UNIT: &str = "limen-worker.service";

/// The whole command line: a worker's flags, or a subcommand.
pub struct Invocation(Request);

enum Request {
    Run(Box<Args>),
    Check(Check),
    Repin(Repin),
    /// With the flags as they were given, which go into the unit.
    Manage(Action, ArgMatches),
}

/// Install or remove a systemd service that runs this worker
#[derive(Subcommand)]
enum Action {
    /// Write a hardened unit that runs the worker with these flags, enable it and start it
    Enable {
        #[command(flatten)]
        worker: Box<Args>,
        #[command(flatten)]
        place: Place,
        /// Print the unit, and change nothing
        #[arg(long)]
        print: bool,
    },
    /// Stop the service and remove its unit; the data folder and the token stay
    Disable(Place),
}

#[derive(clap::Args)]
struct Place {
    /// The folder of the unit
    #[arg(long, value_name = "DIR", default_value = "/etc/systemd/system")]
    unit_dir: PathBuf,
}

impl Invocation {
    pub fn run(self) -> ExitCode {
        let outcome = match self.0 {
            Request::Run(args) => return crate::main(*args),
            Request::Check(check) => check.run(),
            Request::Repin(repin) => repin.run(),
            Request::Manage(Action::Disable(place), _) => disable(&place),
            Request::Manage(Action::Enable { worker, place, print }, given) => Service::new(&worker, &given)
                .and_then(|service| if print { show(&service) } else { enable(&service, &place) }),
        };
        outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }
}

fn show(service: &Service) -> Result<()> {
    let unit = unit::render(service)?;
    if let Some(token) = &service.token {
        eprintln!("warning: the unit reads the token from `{}`, which --print does not write", token.path.display());
    }
    Ok(io::stdout().write_all(unit.as_bytes())?)
}

fn enable(service: &Service, place: &Place) -> Result<()> {
    let (unit, (path, installed)) = (unit::render(service)?, place.open()?);
    let changed = service.prepare()? || installed.as_ref() != Some(&unit);
    files::write(&path, unit)?;
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).map_err(FileError::at("write", &path))?;
    systemctl(&["daemon-reload"])?;
    systemctl(&["enable", UNIT])?;
    // It may have used up its restarts. This fails for a unit that has never run.
    let _ = systemctl(&["reset-failed", UNIT]);
    // A restart ends every session, so it takes a reason.
    systemctl(&[if changed { "restart" } else { "start" }, UNIT])?;
    eprintln!("`{}` is enabled and started; watch it join with `journalctl -fu {UNIT}`", path.display());
    Ok(())
}

fn disable(place: &Place) -> Result<()> {
    let (path, installed) = place.open()?;
    if installed.is_none() {
        eprintln!("there is no `{}`, so nothing to disable", path.display());
        return Ok(());
    }
    systemctl(&["disable", "--now", UNIT])?;
    std::fs::remove_file(&path).map_err(FileError::at("remove", &path))?;
    systemctl(&["daemon-reload"])?;
    eprintln!("removed `{}`; the worker's identity works until `limen admin revoke` or its expiry", path.display());
    Ok(())
}

impl Place {
    /// The unit's path and its text, if it has been written. Fails unless this process can manage it.
    fn open(&self) -> Result<(PathBuf, Option<String>)> {
        systemctl(&["show", "--property=Version"])
            .context("systemd is not running here; run `limen-worker` under what this host uses in its place")?;
        match access(&self.unit_dir, Access::WRITE_OK).map_err(io::Error::from) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(anyhow!("cannot write in `{}`; run this as root", self.unit_dir.display()))
            }
            other => Ok(other.map_err(FileError::at("write in", &self.unit_dir))?),
        }?;
        let path = self.unit_dir.join(UNIT);
        let installed = read_if_there(&path)?;
        let ours = installed.as_ref().is_none_or(|text| text.starts_with(unit::HEADING));
        ensure!(ours, "`{}` is masked, or was not written by this command; remove it first", path.display());
        Ok((path, installed))
    }
}

fn read_if_there(path: &Path) -> Result<Option<String>, FileError> {
    files::read_text(path).map(Some).or_else(|error| if error.is_not_found() { Ok(None) } else { Err(error) })
}

fn systemctl(args: &[&str]) -> Result<()> {
    let ran = Command::new("systemctl").args(args).output().context("cannot run `systemctl`")?;
    let said = String::from_utf8_lossy(&ran.stderr);
    ensure!(ran.status.success(), "`systemctl {}` failed: {}", args.join(" "), said.trim());
    Ok(())
}

// By hand, since the derived parser can neither keep the matches nor make flags with groups of their own optional.
impl Parser for Invocation {}

impl CommandFactory for Invocation {
    fn command() -> clap::Command {
        let daemon = Action::augment_subcommands(clap::Command::new("daemon")).subcommand_required(true);
        Args::command()
            .subcommand(daemon)
            .subcommand(Check::command())
            .subcommand(Repin::command())
            .subcommand_negates_reqs(true)
            .args_conflicts_with_subcommands(true)
    }

    fn command_for_update() -> clap::Command {
        Self::command()
    }
}

impl FromArgMatches for Invocation {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        if let Some(check) = matches.subcommand_matches("check") {
            return Check::from_arg_matches(check).map(Request::Check).map(Self);
        }
        if let Some(repin) = matches.subcommand_matches("repin") {
            return Repin::from_arg_matches(repin).map(Request::Repin).map(Self);
        }
        Ok(Self(match matches.subcommand_matches("daemon") {
            None => Request::Run(Box::new(Args::from_arg_matches(matches)?)),
            Some(daemon) => {
                let given = daemon.subcommand_matches("enable").cloned().unwrap_or_default();
                Request::Manage(Action::from_arg_matches(daemon)?, given)
            }
        }))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
