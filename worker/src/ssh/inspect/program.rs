//! A session channel, which runs one shell, command or subsystem.

use limen_schemas::wire::event::Kind;
use limen_schemas::wire::{SshExit, SshStart};
use limen_ssh::wire::Reader;

use super::sftp::Sftp;
use super::{Notes, Violation, cut, text};
use crate::recording::{MAX_MARKER, Size, Stream, Track};

/// The most of a command line that an event holds.
const MAX_COMMAND: usize = 32 * 1024;

pub(super) struct Program {
    /// What events and the recording call this channel.
    number: u32,
    terminal: Option<Size>,
    has_started: bool,
    has_input: bool,
    /// How much input the target is ready for, in all and at once.
    window: u64,
    max_packet: u64,
    track: Option<Track>,
    sftp: Option<Sftp>,
}

impl Program {
    pub(super) fn new(number: u32) -> Self {
        let (has_started, has_input) = (false, false);
        Self { number, terminal: None, has_started, has_input, window: 0, max_packet: 0, track: None, sftp: None }
    }

    pub(super) fn confirm(&mut self, window: u32, max_packet: u32) {
        (self.window, self.max_packet) = (window.into(), max_packet.into());
    }

    pub(super) fn widen(&mut self, bytes: u32) {
        self.window = self.window.saturating_add(bytes.into());
    }

    /// Whether a request from the user may pass.
    pub(super) fn request(&mut self, name: &[u8], mut fields: Reader, notes: &mut Notes) -> Result<bool, Violation> {
        match name {
            b"env" | b"signal" | b"break" => {}
            b"window-change" => {
                let size = Size::new(fields.u32()?, fields.u32()?);
                self.terminal = self.terminal.map(|_| size);
                if let Some(track) = &mut self.track {
                    notes.recording.resize(track, size);
                }
            }
            // We do not wait to learn whether a start worked. Were a second allowed, a shell could follow a failed
            // `sftp` and be taken for it.
            _ if self.has_started => return Ok(false),
            b"pty-req" => {
                fields.string()?;
                self.terminal = Some(Size::new(fields.u32()?, fields.u32()?));
            }
            b"shell" => self.start(Kind::SshShell, "shell", None, notes),
            b"exec" => self.start(Kind::SshExec, "exec", Some(fields.string()?), notes),
            b"subsystem" => return Ok(self.start_subsystem(fields.string()?, notes)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Whether a request from the target may pass.
    pub(super) fn report(&mut self, name: &[u8], mut fields: Reader, notes: &mut Notes) -> Result<bool, Violation> {
        let (status, signal) = match name {
            b"exit-status" => (Some(fields.u32()?), None),
            b"exit-signal" => (None, Some(text(fields.string()?))),
            _ => return Ok(name == b"xon-xoff"),
        };
        notes.events.push(Kind::SshExit(SshExit { channel: self.number, status, signal }));
        Ok(true)
    }

    pub(super) fn input(&mut self, stream: Stream, data: &[u8], notes: &mut Notes) -> Result<(), Violation> {
        self.has_input = true;
        let Some(sftp) = &mut self.sftp else { return Ok(()) };
        // sshd silently discards extended data and what overruns its limits, so we would parse another stream than it.
        let (Stream::Output, length) = (stream, data.len() as u64) else { return Err(Violation::NotSftp) };
        self.window =
            self.window.checked_sub(length).filter(|_| length <= self.max_packet).ok_or(Violation::Overrun)?;
        sftp.requests(data, &mut notes.events)
    }

    pub(super) fn output(&mut self, stream: Stream, data: &[u8], notes: &mut Notes) -> Result<(), Violation> {
        if let (Some(sftp), Stream::Output) = (&mut self.sftp, stream) {
            return sftp.replies(data);
        }
        let early = || notes.recording.start(self.number, "output before any request", self.terminal);
        let track = self.track.get_or_insert_with(early);
        notes.recording.output(track, stream, data);
        Ok(())
    }

    pub(super) fn finish(&mut self, notes: &mut Notes) {
        if let Some(track) = &mut self.track {
            notes.recording.finish(track);
        }
    }

    fn start_subsystem(&mut self, name: &[u8], notes: &mut Notes) -> bool {
        // sshd reads `sftp\0` as `sftp`. A terminal would edit the requests after we had read them, and there is no
        // telling what a server does with input that came early.
        if name.contains(&0) || (name == b"sftp" && (self.terminal.is_some() || self.has_input)) {
            return false;
        }
        self.sftp = (name == b"sftp").then(|| Sftp::new(self.number));
        self.start(Kind::SshSubsystem, "subsystem", Some(name), notes);
        true
    }

    fn start(&mut self, event: fn(SshStart) -> Kind, request: &str, command: Option<&[u8]>, notes: &mut Notes) {
        let marker = command.map_or(request.to_owned(), |command| format!("{request} {}", cut(command, MAX_MARKER).0));
        self.finish(notes);
        self.track = Some(notes.recording.start(self.number, &marker, self.terminal));
        self.has_started = true;
        let (command, truncated) = command.map(|command| cut(command, MAX_COMMAND)).unzip();
        let (terminal, truncated) = (self.terminal.is_some(), truncated == Some(true));
        notes.events.push(event(SshStart { channel: self.number, command, terminal, truncated, masked: None }));
    }
}
