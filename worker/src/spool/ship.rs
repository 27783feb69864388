//! Shipping one session's segments to the control plane, in order, while it runs.

use std::sync::Arc;
use std::time::Duration;

use limen_schemas::wire::event::Kind;
use limen_schemas::wire::sessions_client::SessionsClient;
use limen_schemas::wire::{Event, Segment};
use limen_tunnel::{Backoff, control};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::journal::Segments;
use super::{Spool, segment};

/// A running session's record is never further behind than this, while the control plane is up.
const FLUSH: Duration = Duration::from_secs(1);

/// For one segment, on a slow link too.
const DEADLINE: Duration = Duration::from_secs(30);

/// Bound what is in memory on its way to the control plane: 8 full segments, or 64 small ones, so that the ends of short
/// sessions keep up with their starts.
pub(super) const TURNS: usize = 64;
const FULL_TURNS: u32 = 8;
const TURN_BYTES: u64 = 64 * 1024;

/// Returns when the session's end has been shipped, or with the control plane's refusal to take any more.
pub(super) async fn session(spool: &Spool, session: &str, segments: &Arc<Segments>) -> Result<(), Status> {
    for index in segments.first.. {
        while !segments.is_closed(index) {
            if timeout(FLUSH, segments.closed.notified()).await.is_err() {
                segments.flush();
            }
        }
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        let turns = segments.size(index).map_or(FULL_TURNS, turns_for);
        let in_turn = || async move {
            let _turns = spool.shipping.acquire_many(turns).await;
            // Boxed, so that the thousands of sessions that may be waiting for a turn are small.
            Box::pin(send(spool, session, segments, index, turns == 1)).await
        };
        while let Err(status) = in_turn().await {
            match status.code() {
                Code::NotFound | Code::PermissionDenied | Code::InvalidArgument | Code::FailedPrecondition => {
                    return Err(status);
                }
                _ => backoff.wait().await,
            }
        }
        if let Err(error) = segments.remove(index) {
            tracing::error!(session, %error, "cannot remove a shipped segment");
        }
        if segments.ending(index).is_some() {
            break;
        }
    }
    Ok(())
}

fn turns_for(bytes: u64) -> u32 {
    bytes.div_ceil(TURN_BYTES).clamp(1, FULL_TURNS.into()) as u32
}

async fn send(
    spool: &Spool,
    session: &str,
    segments: &Arc<Segments>,
    index: u64,
    is_small: bool,
) -> Result<(), Status> {
    let (id, segments) = (session.to_owned(), segments.clone());
    let packing = move || pack(id, &segments, index);
    // A thread for each small segment would cost more than packing it.
    let packed = if is_small { Ok(packing()) } else { tokio::task::spawn_blocking(packing).await };
    let segment = packed.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| {
        tracing::error!(session, index, %error, "cannot read the spool; retrying");
        Status::unavailable(error.to_string())
    })?;
    let nothing_happened = index == 0 && segment.recording.is_empty() && segment.events.iter().all(is_end);
    match control::within(DEADLINE, SessionsClient::new(spool.member.control()).ship(segment)).await {
        // It never started.
        Err(status) if status.code() == Code::NotFound && nothing_happened => Ok(()),
        shipped => shipped.map(drop),
    }
}

fn is_end(event: &Event) -> bool {
    matches!(event.kind, Some(Kind::SessionEnd(_)))
}

fn pack(session: String, segments: &Segments, index: u64) -> std::io::Result<Segment> {
    let (mut events, lines) = segment::read(&segments.read(index)?);
    if !events.iter().any(is_end) {
        events.extend(segments.ending(index));
    }
    let recording = if lines.is_empty() { lines } else { zstd::bulk::compress(&lines, 1)? };
    Ok(Segment { session, index, events, recording: recording.into() })
}
