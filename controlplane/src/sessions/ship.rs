//! Taking a session's events and recording from its worker, a segment at a time.

use limen_schemas::wire::event::Kind;
use limen_schemas::wire::{Cause, Segment};
use tonic::Status;

use super::archive::Place;
use super::digest::{Filed, Recorded};
use super::{Recordings, Session, check_id, recordings, revive};
use crate::Result;
use crate::api::{Batches, Call, Write};
use crate::audit::Event;
use crate::cluster::Change;
use crate::store::sql;

const MAX_EVENTS: usize = 1024;

/// A segment that has been checked.
pub(crate) struct Shipment {
    session: Session,
    index: u64,
    filed: Option<Filed>,
    /// With this segment.
    recorded: Recorded,
    during: Vec<Event>,
    end: Option<(Cause, Event)>,
}

pub(crate) async fn ship(
    call: Call,
    recordings: &Recordings,
    batches: &Batches<Shipment>,
    segment: Segment,
) -> Result<()> {
    let (worker, Segment { session: id, index, events, recording }) = (call.component()?, segment);
    check_id(&id)?;
    if events.len() > MAX_EVENTS {
        return Err(Status::invalid_argument(format!("a segment may hold {MAX_EVENTS} events at most")));
    }
    let session = Session::by_id(&mut call.cluster.read().await?, &call.cluster.sealer, &id).await?;
    let session = session.filter(|found| found.worker == worker.id);
    let session = session.ok_or_else(|| Status::not_found(format!("session {id} never started on {worker}")))?;
    if index < session.segments {
        return Ok(());
    }
    if index > session.segments && !revive::skip_to(&call, &session, index).await? {
        let message = format!("segment {index} of session {id} is out of order: {} comes next", session.segments);
        return Err(Status::failed_precondition(message));
    }
    let (mut during, mut end) = (Vec::with_capacity(events.len()), None);
    for reported in &events {
        let event = Event::reported(worker, reported, session.started)?;
        match &reported.kind {
            Some(Kind::SessionDenied(_)) => {
                return Err(Status::invalid_argument("`session.denied` is not an event of a session that started"));
            }
            Some(Kind::ComponentRepin(_)) => {
                return Err(Status::invalid_argument("`component.repin` is not an event of a session"));
            }
            Some(Kind::SessionEnd(ended)) => {
                end.get_or_insert((ended.reason.clone().unwrap_or_default().cause(), event.with_own_id()));
            }
            _ => during.push(session.tag(event)),
        }
    }

    let filed = recordings.file(&id, index, recording).await?;
    let recorded = Recorded::of(&mut call.cluster.read().await?, &call.cluster.sealer, &id).await?.then(filed.as_ref());
    batches.submit(call, Shipment { session, index, filed, recorded, during, end }).await
}

impl Write for Shipment {
    type Done = ();

    async fn apply(self, _: &Call, change: &mut Change<'_>) -> Result<()> {
        let Self { session, index, filed, recorded, during, end } = self;
        let advance = sql!(
            "UPDATE sessions SET segments = segments + 1, recorded_bytes = $3, recording_digest = $4, recording_tag = $5
             WHERE id = $1 AND segments = $2 RETURNING ended_ms",
            &session.id,
            index,
            recorded.bytes,
            &recorded.digest.0,
            recorded.tag(&change.cluster.sealer, &session.id),
        );
        let Some((ended_ms,)) = change.db.one::<(Option<i64>,)>(advance).await? else {
            // A retry overtook this attempt.
            return Ok(());
        };
        during.into_iter().for_each(|event| change.audit(event));
        if let Some(Filed { sha256, pending, .. }) = filed {
            if let Some(insert) = pending {
                change.db.run(insert).await?;
            }
            let list = recordings::Segment { session: session.id.clone(), index, sha256 }.list(change, Place::Database);
            change.db.run(list).await?;
            if ended_ms.is_some() {
                change.audit(recorded.describe(session.tag(Event::new("recording.extend"))));
            }
        }
        match end {
            Some((cause, event)) => session.end(change, cause, event).await,
            None => Ok(()),
        }
    }
}
