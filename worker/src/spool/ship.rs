//! Shipping one session's segments to the control plane, in order, while it runs.

use std::sync::Arc;
use std::time::Duration;

use limen_schemas::wire::Segment;
use limen_schemas::wire::event::Kind;
use limen_schemas::wire::sessions_client::SessionsClient;
use limen_tunnel::{Backoff, control};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::journal::Pages;
use super::{Spool, segment};

/// A running session's record is never further behind than this, while the control plane is up.
const FLUSH: Duration = Duration::from_secs(1);

/// For one segment, on a slow link too.
const DEADLINE: Duration = Duration::from_secs(30);

pub(super) async fn session(spool: &Spool, session: &str, pages: &Arc<Pages>) {
    for index in pages.first.. {
        while !pages.is_closed(index) {
            if timeout(FLUSH, pages.closed.notified()).await.is_err() {
                pages.flush();
            }
        }
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        while let Err(error) = send(spool, session, pages, index).await {
            match error.downcast_ref::<Status>().map(Status::code) {
                // The session never started, so all that its segment holds is an end.
                Some(Code::NotFound) if index == 0 && pages.ending(index).is_some() => break,
                Some(Code::NotFound | Code::PermissionDenied | Code::InvalidArgument | Code::FailedPrecondition)
                | None => {
                    return tracing::error!(
                        session,
                        error = format!("{error:#}"),
                        "cannot ship; it stays in the spool"
                    );
                }
                Some(_) => backoff.wait().await,
            }
        }
        if let Err(error) = pages.remove(index) {
            tracing::error!(session, %error, "cannot remove a shipped segment");
        }
        if pages.ending(index).is_some() {
            return;
        }
    }
}

async fn send(spool: &Spool, session: &str, pages: &Arc<Pages>, index: u64) -> anyhow::Result<()> {
    let _turn = spool.shipping.acquire().await?;
    let (session, pages) = (session.to_owned(), pages.clone());
    let segment = tokio::task::spawn_blocking(move || pack(session, &pages, index)).await??;
    control::within(DEADLINE, SessionsClient::new(spool.member.control()).ship(segment)).await?;
    Ok(())
}

fn pack(session: String, pages: &Pages, index: u64) -> std::io::Result<Segment> {
    let (mut events, lines) = segment::read(&pages.read(index)?);
    if !events.iter().any(|event| matches!(event.kind, Some(Kind::SessionEnd(_)))) {
        events.extend(pages.ending(index));
    }
    let recording = if lines.is_empty() { lines } else { zstd::bulk::compress(&lines, 1)? };
    Ok(Segment { session, index, events, recording: recording.into() })
}
