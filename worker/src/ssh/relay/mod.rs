//! Passes connection messages between the two legs, each only after what it causes is on record.
//!
//! Windows run from end to end, so the ends hold each other back and there is no queue for any channel here. Nothing
//! ever waits on one stream alone: a side that stops reading stops only the messages bound for it.

#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};

use limen_schemas::wire::event::Kind;
use limen_schemas::wire::{Cause, Reason};
use tokio::time::Instant;

use super::inspect::{Inspector, Side, Verdict};
use super::leg::{Fault, Leg};
use crate::spool::Journal;

/// With this much waiting to go out on one leg, the other is not read.
const MAX_BACKLOG: usize = 128 * 1024;
const SIDES: [Side; 2] = [Side::User, Side::Target];

/// What the relay needs of a [`Journal`].
pub(super) trait Store {
    fn event(&self, kind: Kind) -> Result<(), Reason>;
    fn record(&self, lines: &[u8]) -> Result<(), Reason>;
    fn count(&self, bytes_in: u64, bytes_out: u64);
}

struct Relay<'a, S> {
    legs: [&'a mut Leg; 2],
    /// Whether each leg has been emptied of whole messages, and so may be read.
    is_dry: [bool; 2],
    /// The bytes of the messages from each side.
    bytes: [u64; 2],
    inspector: Inspector,
    store: &'a S,
    began: Instant,
}

/// Relays until the session ends, and then tells the user why.
pub(super) async fn run(
    mut user: Leg,
    mut target: Leg,
    inspector: Inspector,
    store: &impl Store,
    revoked: impl Future<Output = Reason>,
) -> Reason {
    let legs = [&mut user, &mut target];
    let mut relay = Relay { legs, is_dry: [false; 2], bytes: [0; 2], inspector, store, began: Instant::now() };
    let mut revoked = pin!(revoked);
    let reason = loop {
        tokio::select! {
            biased;
            reason = &mut revoked => break reason,
            turn = relay.turn() => if let Err(reason) = turn { break reason },
        }
    };
    relay.inspector.finish();
    // The session has its reason already, and all that can be lost here is part of one character.
    let _ = relay.commit();
    store.count(relay.bytes[Side::User as usize], relay.bytes[Side::Target as usize]);
    let shared = relay.inspector.shared_channels();
    // A user who finished may have input still on its way. Once access is taken away, none of it may arrive.
    let target = (reason.cause() == Cause::Closed).then_some(target);
    let close_target = async {
        if let Some(target) = target {
            target.hang_up(&reason.message).await;
        }
    };
    let tell_user = async {
        user.announce(&shared, &reason.message).await;
        user.hang_up(&reason.message).await;
    };
    tokio::join!(close_target, tell_user);
    reason
}

impl<S: Store> Relay<'_, S> {
    async fn turn(&mut self) -> Result<(), Reason> {
        self.inspector.notes.recording.advance(self.began.elapsed());
        for from in SIDES {
            self.drain(from)?;
        }
        for side in SIDES {
            // With both legs changing keys, each would wait to be read until the other had finished.
            if self.leg(side).transport.is_rekey_due() && !self.leg(side.other()).transport.is_exchanging() {
                self.leg(side).transport.rekey().map_err(|error| Fault::from(error).reason(side))?;
            }
        }
        // A tunnel's stream is not a socket, and would never make a busy task yield.
        tokio::task::coop::consume_budget().await;
        poll_fn(|cx| self.poll_progress(cx)).await
    }

    /// Whether a message from this side would have somewhere to go.
    fn has_room(&mut self, from: Side) -> bool {
        let onward = &self.leg(from.other()).transport;
        !onward.is_exchanging() && onward.output().len() < MAX_BACKLOG
    }

    fn drain(&mut self, from: Side) -> Result<(), Reason> {
        while !self.is_dry[from as usize] && self.has_room(from) {
            match self.leg(from).transport.receive().map_err(|error| Fault::from(error).reason(from))? {
                Some(message) => self.pass(from, &message)?,
                None => self.is_dry[from as usize] = true,
            }
        }
        Ok(())
    }

    fn pass(&mut self, from: Side, message: &[u8]) -> Result<(), Reason> {
        self.bytes[from as usize] += message.len() as u64;
        let verdict = self.inspector.inspect(from, message).map_err(|violation| {
            Reason::new(Cause::ProtocolError, format!("the worker cannot follow what {from} sent: {violation}"))
        })?;
        self.commit()?;
        let (to, message): (Side, &[u8]) = match &verdict {
            Verdict::Pass => (from.other(), message),
            Verdict::Replace(other) => (from.other(), other),
            Verdict::Answer(answer) => (from, answer),
            Verdict::Drop => return Ok(()),
        };
        self.leg(to).transport.send(message).map_err(|error| Fault::from(error).reason(to))
    }

    fn commit(&mut self) -> Result<(), Reason> {
        let notes = &mut self.inspector.notes;
        let lines = notes.recording.take();
        notes.events.drain(..).try_for_each(|event| self.store.event(event))?;
        if lines.is_empty() { Ok(()) } else { self.store.record(&lines) }
    }

    /// Ready once there is reason for another turn.
    fn poll_progress(&mut self, cx: &mut Context) -> Poll<Result<(), Reason>> {
        let mut progress = false;
        for side in SIDES {
            progress |= self.leg(side).poll_write(cx).map_err(|fault| self.lost(side, fault))?.is_ready();
        }
        for side in SIDES {
            if !self.has_room(side) {
                continue;
            }
            if self.is_dry[side as usize]
                && self.leg(side).poll_read(cx).map_err(|fault| self.lost(side, fault))?.is_ready()
            {
                self.is_dry[side as usize] = false;
            }
            progress |= !self.is_dry[side as usize];
        }
        if progress { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// When it is done, `ssh` kills its ProxyCommand, often before its goodbye has been passed on.
    fn lost(&self, side: Side, fault: Fault) -> Reason {
        let reason = fault.reason(side);
        if reason.cause() == Cause::Interrupted && self.inspector.is_done() {
            Fault::Closed.reason(side)
        } else {
            reason
        }
    }

    fn leg(&mut self, side: Side) -> &mut Leg {
        self.legs[side as usize]
    }
}

impl Store for Journal {
    fn event(&self, kind: Kind) -> Result<(), Reason> {
        Journal::event(self, kind)
    }

    fn record(&self, lines: &[u8]) -> Result<(), Reason> {
        Journal::record(self, lines)
    }

    fn count(&self, bytes_in: u64, bytes_out: u64) {
        Journal::count(self, bytes_in, bytes_out);
    }
}
