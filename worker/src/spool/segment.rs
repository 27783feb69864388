//! A segment on disk: records of a kind byte, a four-byte length and a body.

use bytes::{Buf, BufMut};
use limen_schemas::wire::event::Kind;
use limen_schemas::wire::{Event, PostgresQueries, PostgresQuery};
use prost::Message;

const EVENT: u8 = 1;
const RECORDING: u8 = 2;
const QUERIES: u8 = 3;

/// Queries that follow each other become one event, of so much at most.
const STRETCH_QUERIES: usize = 256;
const STRETCH_BYTES: usize = 32 * 1024;

pub(super) fn event(event: &Event) -> Vec<u8> {
    record(EVENT, &event.encode_to_vec())
}

pub(super) fn recording(lines: &[u8]) -> Vec<u8> {
    record(RECORDING, lines)
}

pub(super) fn queries(queries: &PostgresQueries) -> Vec<u8> {
    record(QUERIES, &queries.encode_to_vec())
}

fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    let mut record = Vec::with_capacity(5 + body.len());
    record.put_u8(kind);
    record.put_u32(body.len() as u32);
    record.put_slice(body);
    record
}

/// The events and the recording in a segment, up to any record that a crash left unfinished.
pub(super) fn read(mut bytes: &[u8]) -> (Vec<Event>, Vec<u8>) {
    let (mut events, mut recording, mut room) = (Vec::new(), Vec::with_capacity(bytes.len()), 0);
    while let (Ok(kind), Ok(length)) = (bytes.try_get_u8(), bytes.try_get_u32())
        && let Some(body) = bytes.split_off(..length as usize)
    {
        match kind {
            RECORDING => recording.extend_from_slice(body),
            EVENT if let Ok(event) = Event::decode(body) => events.push(event),
            QUERIES if let Ok(read) = PostgresQueries::decode(body) => {
                read.queries.into_iter().for_each(|query| gather(&mut events, &mut room, query));
            }
            _ => break,
        }
    }
    (events, recording)
}

/// `room` is the bytes that the last event can still take. Ids may be new at each reading, since the control plane
/// takes a segment only once.
fn gather(events: &mut Vec<Event>, room: &mut usize, query: PostgresQuery) {
    let (bytes, time_ms) = (query.encoded_len(), query.time_ms);
    match events.last_mut().and_then(|event| event.kind.as_mut()) {
        Some(Kind::PostgresQueries(last)) if last.queries.len() < STRETCH_QUERIES && bytes <= *room => {
            last.queries.push(query);
        }
        _ => {
            let kind = Kind::PostgresQueries(PostgresQueries { queries: vec![query] });
            events.push(Event { time_ms, ..limen_tunnel::event(kind) });
            *room = STRETCH_BYTES;
        }
    }
    *room = room.saturating_sub(bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queries_share_events_of_bounded_size_and_keep_their_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let query = |time_ms| {
            let text = "x".repeat(if rng.u8(..) == 0 { 16 << 10 } else { rng.usize(..80) });
            PostgresQuery { time_ms, text, ..PostgresQuery::default() }
        };
        let written: Vec<_> = (0..5000).map(query).collect();
        let records = written.chunks(3).flat_map(|batch| queries(&PostgresQueries { queries: batch.to_vec() }));
        let (events, mut found) = (read(&records.collect::<Vec<_>>()).0, Vec::new());
        assert!(events.len() < 50);
        for event in events {
            let Some(Kind::PostgresQueries(PostgresQueries { queries })) = event.kind else { panic!("{event:?}") };
            assert!(queries.len() <= STRETCH_QUERIES && event.time_ms == queries[0].time_ms);
            assert!(queries.iter().map(Message::encoded_len).sum::<usize>() <= STRETCH_BYTES);
            found.extend(queries);
        }
        assert!(found == written);
    }

    #[test]
    fn a_segment_cut_at_any_byte_gives_the_whole_records_before_the_cut() {
        let exec = Event { id: "1".into(), ..Event::default() };
        let records = [recording(b"one\n"), event(&exec), recording(b"two\n")];
        let whole = records.concat();
        for cut in 0..=whole.len() {
            let kept = (1..=3).filter(|&count| records[..count].concat().len() <= cut).count();
            let (events, recording) = read(&whole[..cut]);
            assert_eq!(events, if kept >= 2 { vec![exec.clone()] } else { vec![] }, "cut at {cut}");
            assert_eq!(recording, [&b""[..], b"one\n", b"one\n", b"one\ntwo\n"][kept], "cut at {cut}");
        }
    }
}
