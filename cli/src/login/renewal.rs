//! Replacing an expired login in the middle of another command, with one prompt however many commands are running.

use std::fs::{File, TryLockError};
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use limen_identity::{Home, Login, Name, User};

use super::contact::Contact;
use super::person::{self, PersonArgs};
use super::place::PlaceArgs;
use super::{check_unexpired, has_expired, load};

/// Longer than a login may take.
const PATIENCE: Duration = Duration::from_mins(11);
const POLL: Duration = Duration::from_millis(100);

/// `login`, or if that has expired and a person is watching, a new one to the same cluster.
///
/// Under ssh and kubectl, standard error is all that is left of the terminal.
pub(crate) fn renewed(home: &Home, login: Login) -> anyhow::Result<Login> {
    let is_person = matches!(login.certificate.name, Name::User(User::Person { .. }));
    if !(has_expired(&login) && is_person && io::stderr().is_terminal()) {
        return check_unexpired(&login).map(|()| login);
    }
    let (cluster, expired) = (&login.certificate.cluster, login.certificate.expires);
    let prompt = Prompt::open(home, cluster)?;
    if !prompt.claim()? {
        // If that login fails, so do we: cancelling one prompt must not bring up the next.
        prompt.await_other()?;
    } else if has_expired(&load(home, Some(cluster))?) {
        eprintln!("Your login to {cluster} has expired.");
        let remembered = PlaceArgs::default();
        let contact = Contact::make(home, &remembered, Some(cluster)).and_then(Contact::with_keys_for_a_person);
        let logging_in = contact.and_then(|contact| person::log_in(&contact, &PersonArgs::in_another_command()));
        logging_in.with_context(|| format!("your login expired at {expired}, and a new one failed"))?;
    }
    let login = load(home, Some(cluster))?;
    check_unexpired(&login).map(|()| login)
}

/// The right to ask the person to log in to a cluster. It ends with this value, or with the process.
pub(super) struct Prompt(File);

impl Prompt {
    pub(super) fn open(home: &Home, cluster: &str) -> anyhow::Result<Self> {
        let path = home.cluster_dir(cluster).join("prompt.lock");
        File::create(&path).map(Self).with_context(|| format!("cannot write `{}`", path.display()))
    }

    pub(super) fn claim(&self) -> io::Result<bool> {
        got(self.0.try_lock())
    }

    fn await_other(&self) -> anyhow::Result<()> {
        eprintln!("Waiting for the login that another command has started.");
        let started = Instant::now();
        while !got(self.0.try_lock_shared())? {
            ensure!(started.elapsed() < PATIENCE, "that login did not finish; run `limen login`");
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

fn got(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
