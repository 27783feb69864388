//! Taking a session's events and recording from its worker, a segment at a time.

use limen_identity::Component;
use limen_schemas::wire::event::Kind;
use limen_schemas::wire::{self, Segment};
use tonic::Status;

use super::archive::Place;
use super::batch::Batch;
use super::omitted;
use super::recordings::{self, Filed};
use super::writer::Write;
use super::{Recordings, Session, check_id};
use crate::Result;
use crate::api::Call;
use crate::audit::Event;
use crate::cluster::Change;

const MAX_EVENTS: usize = 1024;

/// A well-formed segment.
pub(crate) struct Shipment {
    session: String,
    index: u64,
    events: Vec<wire::Event>,
    filed: Option<Filed>,
    after_gap: bool,
    damaged: bool,
}

impl Shipment {
    pub(crate) async fn new(call: &Call, recordings: &Recordings, segment: Segment) -> Result<Self> {
        let Segment { session, index, events, recording, after_gap, damaged } = segment;
        check_id(&session)?;
        check_events(&events)?;
        let mut shipment = Self { session, index, events, filed: None, after_gap, damaged };
        // Large frames are stored ahead of the transaction, and only those that it is going to list.
        if recordings::is_large(&recording) {
            let found =
                Session::by_id(&mut call.cluster.read().await?, &call.cluster.sealer, &shipment.session).await?;
            if index < shipment.its_session(found.as_ref(), call.component()?)?.recorded.segments {
                return Ok(shipment);
            }
        }
        shipment.filed = recordings.file(&shipment.session, index, recording).await?;
        Ok(shipment)
    }

    pub(super) fn session(&self) -> &str {
        &self.session
    }

    /// Its session, which either awaits this segment or has it already.
    fn its_session<'a>(&self, found: Option<&'a Session>, worker: &Component) -> Result<&'a Session> {
        let Self { session: id, index, .. } = self;
        let session = found.filter(|found| found.worker == worker.id);
        let session = session.ok_or_else(|| Status::not_found(format!("session {id} never started on {worker}")))?;
        let next = session.recorded.segments;
        if *index > next && !((session.may_skip || self.after_gap) && *index <= u32::MAX.into()) {
            let message = format!("segment {index} of session {id} is out of order: {next} comes next");
            return Err(Status::failed_precondition(message));
        }
        Ok(session)
    }
}

impl Write for Shipment {
    type Done = ();

    fn events(&self) -> usize {
        self.events.len()
    }

    async fn apply(&mut self, call: &Call, batch: &mut Batch<'_>) -> Result<()> {
        let (worker, index) = (call.component()?, self.index);
        let mut session = self.its_session(batch.session(&self.session), worker)?.clone();
        let (mut during, mut end) = (Vec::with_capacity(self.events.len()), None);
        for reported in &self.events {
            let event = Event::reported(worker, reported, session.started)?;
            if event.is_masked() {
                session.omitted.add(omitted::SECRET);
            }
            if let Some(Kind::SessionEnd(ended)) = &reported.kind {
                batch.change.ledger.kills.remove(&session.id);
                event.words("omitted").for_each(|word| session.omitted.add(word));
                end.get_or_insert((ended.reason.clone().unwrap_or_default().cause(), event.with_own_id()));
            } else {
                during.push(session.attribute(event));
            }
        }

        let (change, next) = (&mut batch.change, session.recorded.segments);
        if index < next {
            // A spool that has lost its last segment puts the end into one that was shipped without it.
            if let Some((cause, event)) = end.filter(|_| session.ended_ms.is_none()) {
                mark_gap(change, &mut session, next, 1);
                session.end(change, cause, event);
                batch.update(session);
            }
            return Ok(());
        }
        if index > next || self.damaged {
            session.may_skip = false;
            mark_gap(change, &mut session, next, index - next + u64::from(self.damaged));
        }
        session.recorded.segments = index + 1;
        during.into_iter().for_each(|event| change.audit(event));
        if let Some(Filed { segment, bytes, pending }) = self.filed.take() {
            if let Some(insert) = pending {
                change.db.run(insert).await?;
            }
            let list = segment.list(change, Place::Database);
            change.db.run(list).await?;
            session.recorded.add(index, segment.sha256, bytes);
            if session.ended_ms.is_some() {
                change.audit(session.recorded.describe(session.attribute(Event::new("recording.extend"))));
            }
        }
        if let Some((cause, event)) = end {
            session.end(change, cause, event);
        }
        batch.update(session);
        Ok(())
    }
}

/// Notes that `segments` from `first` on were lost, wholly or in part.
fn mark_gap(change: &mut Change<'_>, session: &mut Session, first: u64, segments: u64) {
    session.omitted.add(omitted::GAP);
    change
        .audit(session.attribute(Event::new("recording.gap")).with("first_segment", first).with("segments", segments));
}

fn check_events(events: &[wire::Event]) -> Result<()> {
    if events.len() > MAX_EVENTS {
        return Err(Status::invalid_argument(format!("a segment may hold {MAX_EVENTS} events at most")));
    }
    events.iter().try_for_each(|event| match event.kind {
        Some(Kind::SessionDenied(_)) => {
            Err(Status::invalid_argument("`session.denied` is not an event of a session that started"))
        }
        Some(Kind::ComponentRepin(_)) => {
            Err(Status::invalid_argument("`component.repin` is not an event of a session"))
        }
        _ => Ok(()),
    })
}
