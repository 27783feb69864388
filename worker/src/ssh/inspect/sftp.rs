//! File operations, read from an SFTP stream as it passes. File contents are skipped and never held.

use std::collections::VecDeque;

use limen_schemas::wire::event::Kind;
use limen_schemas::wire::{self};
use limen_ssh::wire::Reader;

use super::{MAX_TEXT, Violation, cut};

const INIT: u8 = 1;
const OPEN: u8 = 3;
const CLOSE: u8 = 4;
const READ: u8 = 5;
const WRITE: u8 = 6;
const SETSTAT: u8 = 9;
const FSETSTAT: u8 = 10;
const OPENDIR: u8 = 11;
const REMOVE: u8 = 13;
const MKDIR: u8 = 14;
const RMDIR: u8 = 15;
const RENAME: u8 = 18;
const SYMLINK: u8 = 20;
const LINK: u8 = 21;
const STATUS: u8 = 101;
const HANDLE: u8 = 102;
const EXTENDED: u8 = 200;

const OPEN_TO_READ: u32 = 0x01;
/// Write, append, create or truncate.
const OPEN_TO_CHANGE: u32 = 0x1e;

/// Far above any real packet, and far below what four bytes of text would spell.
const MAX_PACKET: usize = 4 * 1024 * 1024;
/// The most that is held of a packet: several times two of the longest paths.
const MAX_HELD: usize = 32 * 1024;
const MAX_HANDLE: usize = 256;
/// Past this many open files the oldest is forgotten, and a change of its attributes is audited without a path.
const MAX_FILES: usize = 64;
/// A length and a type.
const HEADER: usize = 5;

pub(super) struct Sftp {
    requests: Packets,
    replies: Packets,
    files: Files,
}

/// Cuts a stream into packets.
#[derive(Default)]
struct Packets {
    held: Vec<u8>,
    /// How much of the present packet's body is still to come.
    remaining: usize,
}

/// The paths behind handles, since attributes can be changed through one, even one opened only to read.
struct Files {
    channel: u32,
    open: VecDeque<File>,
}

struct File {
    request: u32,
    handle: Option<Vec<u8>>,
    path: Text,
}

/// And whether it was cut.
type Text = (String, bool);

impl Sftp {
    pub(super) fn new(channel: u32) -> Self {
        Self {
            requests: Packets::default(),
            replies: Packets::default(),
            files: Files { channel, open: VecDeque::new() },
        }
    }

    /// An event comes with the last byte of its request, before which no server can act.
    pub(super) fn requests(&mut self, mut data: &[u8], events: &mut Vec<Kind>) -> Result<(), Violation> {
        while let Some((kind, body)) = self.requests.next(&mut data, |kind| !matches!(kind, INIT | READ | WRITE))? {
            let event = self.files.request(kind, Reader::new(&body)).map_err(|_| Violation::NotSftp)?;
            events.extend(event.map(Kind::Sftp));
        }
        Ok(())
    }

    /// Also keeps whatever else the subsystem might print from reaching the user unrecorded.
    pub(super) fn replies(&mut self, mut data: &[u8]) -> Result<(), Violation> {
        while let Some((kind, body)) = self.replies.next(&mut data, |kind| matches!(kind, HANDLE | STATUS))? {
            self.files.reply(kind, Reader::new(&body)).map_err(|_| Violation::NotSftp)?;
        }
        Ok(())
    }
}

impl Packets {
    /// Consumes `data` up to the end of the next wanted packet, and returns that packet's type and body.
    fn next(&mut self, data: &mut &[u8], wanted: fn(u8) -> bool) -> Result<Option<(u8, Vec<u8>)>, Violation> {
        let mut take = |most: usize| data.split_off(..most.min(data.len())).unwrap_or_default();
        loop {
            if self.held.len() < HEADER {
                self.held.extend(take(HEADER - self.held.len()));
                let [a, b, c, d, kind] = self.held[..] else { return Ok(None) };
                self.remaining = match u32::from_be_bytes([a, b, c, d]) as usize {
                    length if length == 0 || length > MAX_PACKET => return Err(Violation::NotSftp),
                    length if length > MAX_HELD && wanted(kind) => return Err(Violation::LongSftpRequest(length)),
                    length => length - 1,
                };
            }
            let (kind, piece) = (self.held[HEADER - 1], take(self.remaining));
            self.remaining -= piece.len();
            if wanted(kind) {
                self.held.extend(piece);
            }
            if self.remaining > 0 {
                return Ok(None);
            }
            let body = self.held.split_off(HEADER);
            self.held.clear();
            if wanted(kind) {
                return Ok(Some((kind, body)));
            }
        }
    }
}

impl Files {
    fn request(&mut self, kind: u8, mut fields: Reader) -> Result<Option<wire::Sftp>, limen_ssh::Error> {
        let request = fields.u32()?;
        let path = |fields: &mut Reader| fields.string().map(|path| cut(path, MAX_TEXT));
        let (operation, paths) = match kind {
            OPEN | OPENDIR => {
                let path = path(&mut fields)?;
                let operation = if kind == OPEN { purpose(fields.u32()?) } else { "list" };
                if self.open.len() == MAX_FILES {
                    self.open.pop_front();
                }
                self.open.push_back(File { request, handle: None, path: path.clone() });
                return Ok(Some(self.event(operation, path, None)));
            }
            CLOSE | FSETSTAT => {
                let handle = Some(fields.string()?);
                if kind == CLOSE {
                    self.open.retain(|file| file.handle.as_deref() != handle);
                    return Ok(None);
                }
                let file = self.open.iter().rfind(|file| file.handle.as_deref() == handle);
                return Ok(Some(self.event("setstat", file.map(|file| file.path.clone()).unwrap_or_default(), None)));
            }
            SETSTAT => ("setstat", 1),
            REMOVE => ("remove", 1),
            MKDIR => ("mkdir", 1),
            RMDIR => ("rmdir", 1),
            RENAME => ("rename", 2),
            SYMLINK => ("symlink", 2),
            LINK => ("link", 2),
            EXTENDED => match fields.string()? {
                b"posix-rename@openssh.com" => ("rename", 2),
                b"hardlink@openssh.com" => ("link", 2),
                b"lsetstat@openssh.com" => ("setstat", 1),
                // These change nothing, or only files whose opening was audited.
                b"limits@openssh.com" | b"statvfs@openssh.com" | b"fstatvfs@openssh.com" | b"fsync@openssh.com" => {
                    return Ok(None);
                }
                b"expand-path@openssh.com" | b"users-groups-by-id@openssh.com" | b"home-directory" | b"copy-data" => {
                    return Ok(None);
                }
                // sftp-server would drop the NUL, and know the name.
                name if name.contains(&0) => return Err(limen_ssh::Error::Malformed),
                name => return Ok(Some(self.event("extension", cut(name, MAX_TEXT), None))),
            },
            _ => return Ok(None),
        };
        let first = path(&mut fields)?;
        let second = (paths == 2).then(|| path(&mut fields)).transpose()?;
        Ok(Some(self.event(operation, first, second)))
    }

    fn reply(&mut self, kind: u8, mut fields: Reader) -> Result<(), limen_ssh::Error> {
        let request = fields.u32()?;
        let Some(index) = self.open.iter().position(|file| file.handle.is_none() && file.request == request) else {
            return Ok(());
        };
        match (kind == HANDLE).then(|| fields.string()).transpose()? {
            Some(handle) if handle.len() <= MAX_HANDLE => self.open[index].handle = Some(handle.to_vec()),
            _ => drop(self.open.remove(index)),
        }
        Ok(())
    }

    fn event(&self, operation: &str, (path, is_cut): Text, second: Option<Text>) -> wire::Sftp {
        let (new_path, second_is_cut) = second.unzip();
        let truncated = is_cut || second_is_cut == Some(true);
        wire::Sftp {
            channel: self.channel,
            operation: operation.to_owned(),
            path,
            new_path,
            truncated,
            outcome: None,
            error: None,
        }
    }
}

fn purpose(flags: u32) -> &'static str {
    match (flags & OPEN_TO_READ != 0, flags & OPEN_TO_CHANGE != 0) {
        (true, true) => "read-write",
        (false, true) => "write",
        (_, false) => "read",
    }
}
