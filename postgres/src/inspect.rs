//! What a client's messages ask the server to run.

use std::collections::HashMap;

use bytes::{Buf, BytesMut};
use limen_schemas::wire::postgres_query::Action;
use limen_schemas::wire::{PostgresQuery, Reason};

use crate::{Head, Messages, NAME_BYTES, malformed, redact, string};

/// Limen's own message, from the CLI to the worker: cancel this connection's query. It needs no key and no routing,
/// since it travels in the session that it is about.
pub const CANCEL: [u8; 5] = *b"!\0\0\0\x04";

const TEXT_BYTES: usize = 16 * 1024;

/// An Execute repeats so much of its statement, or a few bytes from a client would buy many of the trail.
const REPEATED_BYTES: usize = 1024;

/// A longer name would push the text that follows it out of the message's head.
const MAX_NAME_BYTES: usize = 255;

/// So many statements are remembered, and so many portals. An Execute of one that was forgotten has only its name.
const REMEMBERED: usize = 1024;

const BATCH_QUERIES: usize = 128;

/// Follows one client's messages.
pub struct Inspector {
    messages: Messages,
    prepared: Prepared,
}

/// What the latest Parse or Bind of each name would have an Execute run.
#[derive(Default)]
struct Prepared {
    statements: HashMap<Vec<u8>, PostgresQuery>,
    portals: HashMap<Vec<u8>, PostgresQuery>,
}

/// To be acted on in the order of its fields.
#[derive(Default)]
pub struct Batch {
    /// Without their times.
    pub queries: Vec<PostgresQuery>,
    /// For the server.
    pub bytes: BytesMut,
    pub cancel: bool,
    /// The client has said goodbye.
    pub last: bool,
}

impl Default for Inspector {
    fn default() -> Self {
        Self { messages: Messages::from_client(), prepared: Prepared::default() }
    }
}

impl Inspector {
    /// Where to read the client's bytes into.
    pub fn space(&mut self) -> &mut BytesMut {
        self.messages.space()
    }

    /// More of what was read, until that is used up.
    pub fn batch(&mut self) -> Result<Option<Batch>, Reason> {
        let mut batch = Batch::default();
        while !(batch.cancel || batch.last || batch.queries.len() == BATCH_QUERIES)
            && let Some(head) = self.messages.head()?
        {
            (batch.cancel, batch.last) = (head.tag == CANCEL[0], head.tag == b'X');
            batch.queries.extend(self.prepared.follow(head)?);
        }
        batch.bytes = self.messages.take();
        if batch.cancel {
            batch.bytes.truncate(batch.bytes.len() - CANCEL.len());
        }
        Ok((batch.cancel || !batch.bytes.is_empty()).then_some(batch))
    }
}

impl Prepared {
    fn follow(&mut self, Head { tag, mut body }: Head) -> Result<Option<PostgresQuery>, Reason> {
        Ok(match tag {
            b'Q' => Some(statement(Action::Query, b"", body)),
            b'P' => {
                let name = name(&mut body)?;
                let parsed = statement(Action::Parse, name, body);
                let text = &parsed.text[..parsed.text.floor_char_boundary(REPEATED_BYTES)];
                let truncated = text.len() < parsed.text.len();
                let run = PostgresQuery { text: text.to_owned(), truncated, ..named(Action::Execute, name) };
                remember(&mut self.statements, name, run);
                Some(parsed)
            }
            b'B' => {
                let (portal, statement) = (name(&mut body)?, name(&mut body)?);
                remember(&mut self.portals, portal, recall(&self.statements, statement));
                None
            }
            b'E' => Some(recall(&self.portals, name(&mut body)?)),
            b'F' => {
                let function = body.try_get_u32().map_err(|_| malformed("a function call names no function"))?;
                Some(named(Action::Call, function.to_string().as_bytes()))
            }
            b'C' => {
                let closed = if body.try_get_u8() == Ok(b'S') { &mut self.statements } else { &mut self.portals };
                closed.remove(name(&mut body)?);
                None
            }
            _ => None,
        })
    }
}

/// As much of a statement's or a portal's name as the server goes by.
fn name<'a>(body: &mut &'a [u8]) -> Result<&'a [u8], Reason> {
    let name = string(body).filter(|name| name.len() <= MAX_NAME_BYTES);
    let name = name.ok_or_else(|| malformed(format_args!("a name does not end within {MAX_NAME_BYTES} bytes")))?;
    Ok(&name[..name.len().min(NAME_BYTES)])
}

fn named(action: Action, name: &[u8]) -> PostgresQuery {
    PostgresQuery { action: action.into(), name: String::from_utf8_lossy(name).into(), ..PostgresQuery::default() }
}

fn statement(action: Action, name: &[u8], body: &[u8]) -> PostgresQuery {
    let whole = string(&mut &*body);
    let mut text = String::from_utf8_lossy(&redact::passwords(whole.unwrap_or(body))).into_owned();
    let truncated = whole.is_none() || text.len() > TEXT_BYTES;
    text.truncate(text.floor_char_boundary(TEXT_BYTES));
    PostgresQuery { text, truncated, ..named(action, name) }
}

fn remember(known: &mut HashMap<Vec<u8>, PostgresQuery>, name: &[u8], run: PostgresQuery) {
    if known.len() == REMEMBERED && !known.contains_key(name) {
        known.clear();
    }
    known.insert(name.to_owned(), run);
}

/// SQL's `PREPARE` and `DECLARE` make statements and portals too.
fn recall(known: &HashMap<Vec<u8>, PostgresQuery>, name: &[u8]) -> PostgresQuery {
    known.get(name).cloned().unwrap_or_else(|| named(Action::Execute, name))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::message;

    /// The queries, the bytes for the server, and how many of those came before each cancel.
    fn inspect<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> (Vec<PostgresQuery>, Vec<u8>, Vec<usize>) {
        let (mut inspector, mut queries, mut sent, mut cancels) = (Inspector::default(), vec![], vec![], vec![]);
        for chunk in chunks {
            inspector.space().extend_from_slice(chunk);
            while let Some(batch) = inspector.batch().unwrap() {
                queries.extend(batch.queries);
                sent.extend(batch.bytes);
                cancels.extend(batch.cancel.then_some(sent.len()));
            }
        }
        (queries, sent, cancels)
    }

    fn audited(messages: &[(u8, &[u8])]) -> Vec<String> {
        let wire: Vec<_> = messages.iter().map(|(tag, body)| message(*tag, body)).collect();
        let line = |it: &PostgresQuery| format!("{:?} {} {:.20} {}", it.action(), it.name, it.text, it.truncated);
        inspect(wire.iter().map(Vec::as_slice)).0.iter().map(line).collect()
    }

    #[test]
    fn an_execute_has_the_text_that_its_portal_was_bound_to() {
        let found = audited(&[
            (b'P', b"s\0select $1\0\0\0"),
            (b'B', b"p\0s\0\0\0\0\x01\0\0\0\x06secret\0\0"),
            (b'C', b"Ss\0"),
            (b'P', b"s\0select \xff\0\0\0"),
            (b'E', b"p\0\0\0\0\0"),
            (b'E', b"cursor\0\0\0\0\0"),
            (b'F', b"\0\0\x03\xbbsecret"),
        ]);
        let expected =
            ["Parse s select $1", "Parse s select \u{fffd}", "Execute s select $1", "Execute cursor ", "Call 955 "];
        assert_eq!(found, expected.map(|line| format!("{line} false")));
    }

    #[test]
    fn names_that_the_server_takes_for_one_are_one() {
        let (long, longer) = ("n".repeat(63), "n".repeat(70));
        let (parse, bind) = (format!("{longer}\0delete\0\0\0"), format!("\0{long}x\0"));
        let found = audited(&[(b'P', parse.as_bytes()), (b'B', bind.as_bytes()), (b'E', b"\0")]);
        assert_eq!(found[1], format!("Execute {long} delete false"));
    }

    #[test]
    fn a_long_name_cannot_push_a_statement_out_of_sight() {
        let mut inspector = Inspector::default();
        inspector.space().extend(message(b'P', format!("{}\0delete\0\0\0", "n".repeat(20_000)).as_bytes()));
        assert!(inspector.batch().err().unwrap().message.contains("does not end within 255 bytes"));
    }

    #[test]
    fn a_text_is_whole_or_marked() {
        for (length, cut) in [(TEXT_BYTES, false), (TEXT_BYTES + 1, true), (5_000_000, true)] {
            let found = inspect([&*message(b'Q', &[&vec![b'x'; length][..], b"\0"].concat())]).0;
            assert_eq!((found[0].text.len(), found[0].truncated), (TEXT_BYTES, cut));
        }
    }

    #[test]
    fn no_byte_of_a_query_passes_before_it_is_reported() {
        let query = message(b'Q', b"select 1\0");
        assert_eq!(inspect([&query[..query.len() - 1]]), (vec![], vec![], vec![]));
    }

    fn any_message() -> impl Strategy<Value = Vec<u8>> {
        let parts = (prop::sample::select(&b"QPBEFSd!"[..]), "[ab]?", "[ab]?", "(password|[ '$e\\\\é*/-]){0,12}", 0..8);
        parts.prop_map(|(tag, first, second, text, size)| {
            let text = text + &"x".repeat(if size == 0 { 20_000 } else { 4 });
            match tag {
                b'!' => CANCEL.to_vec(),
                b'Q' => message(tag, format!("{text}\0").as_bytes()),
                b'P' => message(tag, format!("{first}\0{text}\0\0\0").as_bytes()),
                b'E' | b'S' => message(tag, format!("{first}\0").as_bytes()),
                _ => message(tag, format!("{first}\0{second}\0{text}").as_bytes()),
            }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_chunking_gives_the_same_queries_and_bytes(
            messages in vec(any_message(), 0..16),
            sizes in vec(prop_oneof![1..8usize, 1..30_000usize], 1..8),
        ) {
            let (wire, mut sizes) = (messages.concat(), sizes.iter().cycle());
            let mut rest = &wire[..];
            let chunks = std::iter::from_fn(|| rest.split_off(..rest.len().min(*sizes.next()?)).filter(|it| !it.is_empty()));
            let chunked = inspect(chunks);
            prop_assert!(chunked == inspect(messages.iter().map(Vec::as_slice)));
            prop_assert!(chunked.1 == messages.into_iter().filter(|it| *it != CANCEL).flatten().collect::<Vec<_>>());
        }
    }
}
