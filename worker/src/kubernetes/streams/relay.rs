//! Carries an upgraded connection both ways, each frame only after what it causes is on record.
//!
//! A direction reads nothing more until it has written what it holds, so the ends hold each other back.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::BytesMut;
use limen_schemas::wire::{Cause, Reason};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::{Side, Tap};
use crate::spool::Journal;

const READ_SIZE: usize = 64 << 10;
/// How long a user who is being cut off has to take the reason.
const GOODBYE_DEADLINE: Duration = Duration::from_secs(2);
/// How long a slow reader has for output that is already on its way when the cluster is done.
const DRAIN_DEADLINE: Duration = Duration::from_secs(60);

struct Relay<'a> {
    tap: Mutex<Tap>,
    journal: &'a Journal,
    began: Instant,
}

/// Relays until either end is done or `revoked` says why to stop, which a program's user is then told.
pub(crate) async fn relay(
    tap: Tap,
    user: impl AsyncRead + AsyncWrite,
    cluster: impl AsyncRead + AsyncWrite,
    journal: &Journal,
    revoked: impl Future<Output = Reason>,
) -> Reason {
    let relay = Relay { tap: Mutex::new(tap), journal, began: Instant::now() };
    let (mut from_user, mut to_user) = tokio::io::split(user);
    // On record, and not yet sent.
    let mut output = BytesMut::new();
    // Once this block has dropped the cluster's end, no more input can arrive there.
    let reason = {
        let (mut from_cluster, mut to_cluster) = tokio::io::split(cluster);
        let both_ways = async {
            tokio::select! {
                Err(reason) = relay.upward(&mut from_user, &mut to_cluster) => reason,
                Err(reason) = relay.downward(&mut from_cluster, &mut to_user, &mut output) => reason,
            }
        };
        tokio::select! {
            biased;
            reason = revoked => reason,
            reason = both_ways => reason,
        }
    };
    let goodbye = relay.tap().end(&format!("limen: {reason}"));
    // The session has its reason already, and nothing that is lost here was sent.
    let _ = relay.commit();
    let deadline = if reason.cause() == Cause::Closed {
        DRAIN_DEADLINE
    } else {
        output.extend(goodbye);
        GOODBYE_DEADLINE
    };
    let hang_up = async {
        to_user.write_all(&output).await?;
        to_user.shutdown().await?;
        // Closing with input unread would reset the connection, and could take the last output with it.
        tokio::io::copy(&mut from_user, &mut tokio::io::sink()).await
    };
    let _ = timeout(deadline, hang_up).await;
    reason
}

impl Relay<'_> {
    async fn upward(
        &self,
        user: &mut (impl AsyncRead + Unpin),
        cluster: &mut (impl AsyncWrite + Unpin),
    ) -> Result<(), Reason> {
        let mut input = BytesMut::new();
        loop {
            let mut frames = self.receive(Side::User, user, &mut input).await?;
            self.journal.count(frames.len() as u64, 0);
            // A program may exit without reading its input. Its output is still to come, and then the other way ends.
            let _ = send(cluster, &mut frames).await;
        }
    }

    async fn downward(
        &self,
        cluster: &mut (impl AsyncRead + Unpin),
        user: &mut (impl AsyncWrite + Unpin),
        frames: &mut BytesMut,
    ) -> Result<(), Reason> {
        let mut input = BytesMut::new();
        loop {
            *frames = self.receive(Side::Cluster, cluster, &mut input).await?;
            self.journal.count(0, frames.len() as u64);
            send(user, frames).await.map_err(|error| self.lost(Side::User, &error))?;
        }
    }

    /// Reads once, and gives the frames that this made whole.
    async fn receive(
        &self,
        from: Side,
        stream: &mut (impl AsyncRead + Unpin),
        input: &mut BytesMut,
    ) -> Result<BytesMut, Reason> {
        // A tunnel's stream is not a socket, and would never make a busy task yield.
        tokio::task::coop::consume_budget().await;
        input.reserve(READ_SIZE);
        if stream.take(READ_SIZE as u64).read_buf(input).await.map_err(|error| self.lost(from, &error))? == 0 {
            return Err(closed(from));
        }
        let frames = {
            let mut tap = self.tap();
            tap.notes.recording.advance(self.began.elapsed());
            tap.read(from, input).map_err(|violation| {
                Reason::new(Cause::ProtocolError, format!("the worker cannot follow what {from} sent: {violation}"))
            })?
        };
        self.commit()?;
        Ok(frames)
    }

    fn commit(&self) -> Result<(), Reason> {
        let notes = &mut self.tap().notes;
        let lines = notes.recording.take();
        if lines.is_empty() { self.journal.check() } else { self.journal.record(&lines) }?;
        notes.events.drain(..).try_for_each(|event| self.journal.event(event))
    }

    /// Once a program is done, either end may just drop its connection.
    fn lost(&self, side: Side, error: &io::Error) -> Reason {
        if self.tap().follower.is_done() || error.kind() == io::ErrorKind::UnexpectedEof {
            return closed(side);
        }
        Reason::new(Cause::Interrupted, format!("the connection to {side} was lost")).with_detail(error)
    }

    fn tap(&self) -> MutexGuard<'_, Tap> {
        self.tap.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// If this is cancelled, `frames` holds exactly what was not written.
async fn send(to: &mut (impl AsyncWrite + Unpin), frames: &mut BytesMut) -> io::Result<()> {
    to.write_all_buf(frames).await?;
    to.flush().await
}

fn closed(by: Side) -> Reason {
    Reason::new(Cause::Closed, format!("{by} closed the connection"))
}
