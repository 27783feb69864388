//! The variables whose values were masked, so that `X_TOKEN=reboot; $X_TOKEN` hides nothing.

use std::collections::BTreeMap;

use crate::cursor::{Cursor, Read};
use crate::named::MAX_NAME;
use crate::words::{is_quote, looks_random};

const MAX_VARIABLES: usize = 512;
const MAX_VALUE: usize = 128;

/// The word after one of these is a command too.
const RUNNERS: &[&str] = &[
    "!", ".", "{", "bash", "builtin", "busybox", "command", "dash", "do", "doas", "elif", "else", "env", "eval",
    "exec", "if", "nice", "nohup", "setsid", "sh", "source", "sudo", "then", "time", "timeout", "until", "watch",
    "while", "xargs", "zsh",
];

#[derive(Default)]
pub(crate) struct Variables(BTreeMap<Vec<u8>, Vec<u8>>);

impl Variables {
    /// Says whether the value may be masked. One that could be a command may not be, unless it can be remembered.
    pub(crate) fn assign(&mut self, name: &[u8], value: &[u8]) -> bool {
        self.0.remove(name);
        if looks_random(value) {
            return true;
        }
        let has_room = self.0.len() < MAX_VARIABLES;
        if has_room {
            self.0.insert(name.to_vec(), value[..value.len().min(MAX_VALUE)].to_vec());
        }
        has_room
    }

    /// Reads the name after a `$`, and returns its masked value if it is run as a command. `before` ends at the `$`.
    pub(crate) fn run(&self, cursor: &mut Cursor, before: &[u8]) -> Read<Option<&[u8]>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        cursor.hold();
        let has_braces = cursor.skip(b'{')?;
        let name = cursor.take(2 * MAX_NAME, |byte| byte.is_ascii_alphanumeric() || byte == b'_')?;
        let value = self.0.get(name).filter(|_| is_command_next(before));
        if has_braces && value.is_some() {
            cursor.skip(b'}')?;
        }
        Ok(value.map(Vec::as_slice))
    }
}

/// Says whether the word that `before` ends in, or is about to start, is a command.
fn is_command_next(before: &[u8]) -> bool {
    let starts_command = |at: &usize| match before[..*at] {
        [.., b'\\', b'\n'] | [.., b'\\', b'\r', b'\n'] => false,
        [.., last, b'('] => !last.is_ascii_alphanumeric(),
        [.., last] => b"\n;&|`".contains(&last),
        [] => false,
    };
    let start = (0..=before.len()).rev().find(starts_command).unwrap_or(0);
    let command: Vec<u8> = before[start..].iter().copied().filter(|byte| !is_quote(*byte)).collect();
    let mut words = command.rsplit(u8::is_ascii_whitespace);
    let is_value = words.next().is_some_and(|own| own.contains(&b'=') || own.contains(&b'(') || own.starts_with(b"-"));
    !is_value && words.all(precedes_command)
}

fn precedes_command(word: &[u8]) -> bool {
    let program = word.rsplit(|byte| *byte == b'/').next().unwrap_or(word);
    let is_option = word.first().is_none_or(|first| *first == b'-' || first.is_ascii_digit());
    is_option || word.contains(&b'=') || RUNNERS.iter().any(|runner| runner.as_bytes() == program)
}
