//! What a session showed its user, as asciicast v2. One recording holds all of a session's channels.
//!
//! Nothing here does I/O or reads a clock: lines gather until they are taken.

use std::borrow::Cow;
use std::time::Duration;
use std::{fmt, mem};

use serde_json::json;

/// How much is kept of a channel without a terminal, which may be carrying a whole disk.
const MAX_PLAIN_OUTPUT: usize = 1024 * 1024;
/// How much of a command goes into the marker at its start.
pub(crate) const MAX_MARKER: usize = 200;
/// The header needs a size, even if the first channel has no terminal.
const DEFAULT_SIZE: Size = Size { columns: 80, rows: 24 };

pub(crate) struct Recording {
    /// In seconds since the Unix epoch.
    began: u64,
    elapsed: Duration,
    lines: Vec<u8>,
    /// The size that a player has at this point. `None` until the header is written.
    size: Option<Size>,
    /// The channel that the last line was about.
    current: Option<u32>,
}

/// One channel's place in a recording.
pub(crate) struct Track {
    channel: u32,
    screen: Screen,
    /// For each stream, the start of a character whose end has not arrived.
    unfinished: [Vec<u8>; 2],
}

enum Screen {
    Terminal(Size),
    Plain { room: usize },
    Cut,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Size {
    columns: u16,
    rows: u16,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Stream {
    Output,
    Errors,
}

impl Recording {
    pub(crate) fn new(began: u64) -> Self {
        Self { began, elapsed: Duration::ZERO, lines: Vec::new(), size: None, current: None }
    }

    /// Sets the time of the lines that follow.
    pub(crate) fn advance(&mut self, elapsed: Duration) {
        self.elapsed = elapsed;
    }

    /// The whole lines written since the last call.
    pub(crate) fn take(&mut self) -> Vec<u8> {
        mem::take(&mut self.lines)
    }

    /// Marks the start of a channel that runs `what`.
    pub(crate) fn start(&mut self, channel: u32, what: &str, terminal: Option<Size>) -> Track {
        if self.size.is_none() {
            let Size { columns, rows } = *self.size.insert(terminal.unwrap_or(DEFAULT_SIZE));
            let header = json!({ "version": 2, "width": columns, "height": rows, "timestamp": self.began });
            self.lines.extend(format!("{header}\n").as_bytes());
        }
        self.current = Some(channel);
        self.line('m', &format!("channel {channel}: {what}"));
        let screen = terminal.map_or(Screen::Plain { room: MAX_PLAIN_OUTPUT }, Screen::Terminal);
        let track = Track { channel, screen, unfinished: Default::default() };
        self.turn_to(&track);
        track
    }

    pub(crate) fn output(&mut self, track: &mut Track, stream: Stream, bytes: &[u8]) {
        let kept = match &mut track.screen {
            Screen::Terminal(_) => bytes,
            Screen::Plain { room } => {
                let kept = &bytes[..bytes.len().min(*room)];
                *room -= kept.len();
                kept
            }
            Screen::Cut => return,
        };
        let unfinished = &mut track.unfinished[stream as usize];
        let text = if unfinished.is_empty() { Cow::Borrowed(kept) } else { [&unfinished[..], kept].concat().into() };
        let (whole, rest) = text.split_at(end_of_last_character(&text));
        *unfinished = rest.to_vec();
        self.show(track, whole);
        if kept.len() < bytes.len() {
            self.finish(track);
            self.turn_to(track);
            self.line('m', &format!("channel {}: output past 1 MiB is not recorded", track.channel));
            track.screen = Screen::Cut;
        }
    }

    pub(crate) fn resize(&mut self, track: &mut Track, size: Size) {
        if let Screen::Terminal(old) = &mut track.screen {
            *old = size;
            self.turn_to(track);
        }
    }

    /// Writes out what was being held back, since no more will come.
    pub(crate) fn finish(&mut self, track: &mut Track) {
        for unfinished in mem::take(&mut track.unfinished) {
            self.show(track, &unfinished);
        }
    }

    fn show(&mut self, track: &Track, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.turn_to(track);
            self.line('o', &String::from_utf8_lossy(bytes));
        }
    }

    fn turn_to(&mut self, track: &Track) {
        if self.current.replace(track.channel) != Some(track.channel) {
            self.line('m', &format!("channel {}", track.channel));
        }
        if let Screen::Terminal(size) = track.screen
            && self.size.replace(size) != Some(size)
        {
            self.line('r', &size.to_string());
        }
    }

    fn line(&mut self, code: char, text: &str) {
        let seconds = self.elapsed.as_micros() as f64 / 1e6;
        // Numbers and strings always serialise, and a vector always takes them.
        let _ = serde_json::to_writer(&mut self.lines, &(seconds, code, text));
        self.lines.push(b'\n');
    }
}

impl Size {
    /// A client may claim any size, and a player would try to allocate it. Zero means that the client does not know.
    pub(crate) fn new(columns: u32, rows: u32) -> Self {
        let fit = |claimed: u32, default| if claimed == 0 { default } else { claimed.min(1000) as u16 };
        Self { columns: fit(columns, DEFAULT_SIZE.columns), rows: fit(rows, DEFAULT_SIZE.rows) }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.columns, self.rows)
    }
}

/// Where `text` stops being whole characters, or bytes that no continuation could make into one.
fn end_of_last_character(text: &[u8]) -> usize {
    let is_unfinished = |&start: &usize| {
        str::from_utf8(&text[start..]).is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (text.len().saturating_sub(3)..text.len()).find(is_unfinished).unwrap_or(text.len())
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The text of each line with this code.
    pub(crate) fn texts(lines: &[u8], code: char) -> Vec<String> {
        let events = str::from_utf8(lines).unwrap().lines().filter(|line| line.starts_with('['));
        let events = events.map(|line| serde_json::from_str::<(f64, char, String)>(line).unwrap());
        events.filter(|event| event.1 == code).map(|event| event.2).collect()
    }

    #[test]
    fn channels_take_turns_each_at_its_own_size() {
        let mut recording = Recording::new(1_700_000_000);
        let mut shell = recording.start(0, "shell", Some(Size::new(120, 0)));
        recording.advance(Duration::from_millis(1500));
        let mut top = recording.start(1, "top", Some(Size::new(u32::MAX, 50)));
        recording.output(&mut shell, Stream::Output, b"\x1b[1m$ ");
        recording.resize(&mut shell, Size::new(100, 30));
        recording.output(&mut top, Stream::Errors, b"\"x\"\n");
        let expected = r#"{"version":2,"width":120,"height":24,"timestamp":1700000000}
[0.0,"m","channel 0: shell"]
[1.5,"m","channel 1: top"]
[1.5,"r","1000x50"]
[1.5,"m","channel 0"]
[1.5,"r","120x24"]
[1.5,"o","\u001b[1m$ "]
[1.5,"r","100x30"]
[1.5,"m","channel 1"]
[1.5,"r","1000x50"]
[1.5,"o","\"x\"\n"]
"#;
        assert_eq!(String::from_utf8(recording.take()).unwrap(), expected);
    }

    #[test]
    fn only_output_without_a_terminal_is_cut() {
        let record = |terminal, length| {
            let mut recording = Recording::new(0);
            let mut track = recording.start(0, "cat", terminal);
            vec![b'x'; length].chunks(30_000).for_each(|chunk| recording.output(&mut track, Stream::Output, chunk));
            let lines = recording.take();
            (texts(&lines, 'o').concat().len(), texts(&lines, 'm').split_off(1))
        };
        let (limit, mark) = (MAX_PLAIN_OUTPUT, "channel 0: output past 1 MiB is not recorded".to_owned());
        assert_eq!(record(None, limit), (limit, vec![]));
        assert_eq!(record(None, limit + 100_000), (limit, vec![mark]));
        assert_eq!(record(Some(DEFAULT_SIZE), limit + 1), (limit + 1, vec![]));
    }

    #[test]
    fn one_stream_does_not_break_anothers_character() {
        let mut recording = Recording::new(0);
        let mut track = recording.start(0, "make", None);
        for (stream, bytes) in [(Stream::Output, b"\xc3"), (Stream::Errors, b"!"), (Stream::Output, b"\xa9")] {
            recording.output(&mut track, stream, bytes);
        }
        assert_eq!(texts(&recording.take(), 'o'), ["!", "é"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn splitting_output_never_changes_its_text(
            pieces in vec(prop_oneof![any::<char>().prop_map(|c| c.to_string().into_bytes()), vec(any::<u8>(), 1)], 0..40),
            step in 1..7usize,
        ) {
            let (bytes, mut recording) = (pieces.concat(), Recording::new(0));
            let mut track = recording.start(0, "shell", Some(DEFAULT_SIZE));
            bytes.chunks(step).for_each(|chunk| recording.output(&mut track, Stream::Output, chunk));
            recording.finish(&mut track);
            prop_assert_eq!(texts(&recording.take(), 'o').concat(), String::from_utf8_lossy(&bytes));
        }
    }
}
