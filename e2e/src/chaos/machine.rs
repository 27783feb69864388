//! One part of the deployment on a host and a disk of its own, and the harm that can be done to it.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use super::schedule::{Harm, Part, Role};
use crate::network::Host;
use crate::process::Process;

pub(super) struct Machine {
    pub(super) part: Part,
    process: Process,
    pub(super) host: Host,
    pub(super) disk: PathBuf,
    command: Command,
    /// Each has a log of its own.
    lives: usize,
    killed: bool,
}

impl Machine {
    #[track_caller]
    pub(super) fn start(part: Part, host: Host, disk: PathBuf, command: &Command) -> Self {
        let mut command = host.enter(command);
        let mut process = Process::start(&mut command, &disk.with_extension("1.log"));
        process.logs(greeting(part));
        Self { part, process, host, disk, command, lives: 1, killed: false }
    }

    /// A partition here is from everyone.
    pub(super) fn suffer(&mut self, harm: Harm) {
        match harm {
            Harm::Kill => {
                self.killed = true;
                self.host.kill();
                // One that was only just started may not have reached its host.
                self.process.stop(Signal::KILL);
            }
            Harm::Pause => self.host.signal(Signal::STOP),
            Harm::Partition => self.host.deafen(),
            Harm::FillDisk => {
                let fill = format!("cat /dev/zero 2>&1 >'{}/filler' | grep 'No space left'", self.disk.display());
                self.host.script(&fill);
            }
        }
    }

    /// Undoes all but a death.
    pub(super) fn mend(&mut self) {
        self.host.signal(Signal::CONT);
        self.host.heal();
        let _ = std::fs::remove_file(self.host.path(&self.disk.join("filler")));
    }

    /// Starts it again if it has exited, as a supervisor would. If that was its own doing, returns its last words.
    pub(super) fn revive(&mut self) -> Option<String> {
        if self.process.is_running() {
            return None;
        }
        // PostgreSQL stops when it cannot write its log, and a daemon may refuse to start during an outage.
        let excused = std::mem::take(&mut self.killed) || self.part.0 == Role::Database || !self.has_started();
        let last_words = self.process.log().lines().next_back().unwrap_or_default().to_owned();
        self.host.kill();
        self.lives += 1;
        self.process = Process::start(&mut self.command, &self.disk.with_extension(format!("{}.log", self.lives)));
        (!excused).then(|| format!("{} exited by itself: {last_words}", self.part))
    }

    fn has_started(&self) -> bool {
        self.process.log().contains(greeting(self.part))
    }
}

fn greeting(part: Part) -> &'static str {
    match part.0 {
        Role::Database => "ready to accept connections",
        Role::ControlPlane | Role::Proxy => "listening",
        Role::Worker => "tunnel open",
    }
}
