//! Keeping writes that can wait from queueing, in any number, ahead of a lock or a session.

use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tonic::Status;

use crate::Result;

const PATIENCE: Duration = Duration::from_millis(2500);

/// Lets a few calls of one kind at the database at once. Their callers all try again.
pub(crate) struct Turns(Semaphore);

impl Turns {
    pub(crate) fn new(at_once: usize) -> Self {
        Self(Semaphore::new(at_once))
    }

    pub(crate) async fn take(&self) -> Result<SemaphorePermit<'_>> {
        let turn = timeout(PATIENCE, self.0.acquire()).await.ok().and_then(Result::ok);
        turn.ok_or_else(|| Status::unavailable("the control plane is busy"))
    }
}
