//! Open players. Each is audited once, and keeps its place in the recording between requests.
//!
//! A viewing grants nothing: every request is checked afresh. One that has been forgotten, or that another control
//! plane began, is audited again.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::Status;

use super::playback::Playback;
use super::search::Search;
use super::tape::{Stored, Tape};
use crate::api::Call;
use crate::sessions::{Recordings, Session};
use crate::{Result, internal};

const MAX_VIEWINGS: usize = 32;
/// So that nobody can push out everybody else's.
const MAX_EACH: usize = 4;
const MAX_DOWNLOADS: usize = 16;
/// A player that is left open is audited this often.
const LIFETIME: Duration = Duration::from_hours(1);

/// How many requests may emulate at once, for how long each, and how long one waits its turn.
const AT_ONCE: usize = 2;
const WORK: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Viewings {
    /// The one used longest ago is first.
    open: Mutex<VecDeque<Arc<Viewing>>>,
    turns: Arc<Semaphore>,
    downloads: Arc<Semaphore>,
}

pub(super) struct Viewing {
    by: String,
    session: String,
    /// Chosen by the page.
    id: String,
    began: Instant,
    state: Arc<tokio::sync::Mutex<State>>,
}

pub(super) struct State {
    pub(super) playback: Playback,
    /// With its text, and the number of its next page.
    pub(super) search: Option<(String, u64, Search)>,
}

impl Default for Viewings {
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            turns: Semaphore::new(AT_ONCE).into(),
            downloads: Semaphore::new(MAX_DOWNLOADS).into(),
        }
    }
}

impl Viewings {
    /// The caller's viewing `id` of `session`, which is audited if it is new.
    pub(super) async fn join(&self, call: &mut Call, session: &Session, id: &str) -> Result<Arc<Viewing>> {
        let by = call.by();
        let known = {
            let mut open = self.open();
            open.retain(|viewing| viewing.began.elapsed() < LIFETIME);
            let index = open.iter().position(|open| open.by == by && open.session == session.id && open.id == id);
            index.and_then(|index| open.remove(index)).inspect(|viewing| open.push_back(viewing.clone()))
        };
        if let Some(viewing) = known {
            return Ok(viewing);
        }
        let session = Recordings::admit(call, &session.id).await?.id;
        let state = Arc::new(State { playback: Playback::new()?, search: None }.into());
        let viewing = Arc::new(Viewing { by, session, id: id.to_owned(), began: Instant::now(), state });
        let mut open = self.open();
        let theirs: Vec<_> = (0..open.len()).filter(|&index| open[index].by == viewing.by).collect();
        if theirs.len() >= MAX_EACH {
            open.remove(theirs[0]);
        } else if open.len() >= MAX_VIEWINGS {
            open.pop_front();
        }
        open.push_back(viewing.clone());
        Ok(viewing)
    }

    /// Lets `job` at a viewing and its recording, for one request's share of time.
    pub(super) async fn work<T: Send + 'static>(
        &self,
        viewing: &Viewing,
        recordings: Recordings,
        session: Session,
        job: impl FnOnce(&mut State, &mut Tape<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut state = timeout(PATIENCE, viewing.state.clone().lock_owned()).await.map_err(busy)?;
        let runtime = Handle::current();
        self.in_turn(move || {
            let read = |index| runtime.block_on(recordings.segment(&session, index));
            let stored = Stored { segments: session.segments, bytes: session.recorded_bytes };
            job(&mut state, &mut Tape::new(stored, &read, Instant::now() + WORK))
        })
        .await?
    }

    /// Runs `job` off the async threads. It keeps its turn until it is done, even if the caller has gone.
    pub(super) async fn in_turn<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let turn = timeout(PATIENCE, self.turns.clone().acquire_owned()).await.map_err(busy)?.map_err(internal)?;
        let run = move || {
            let _turn = turn;
            job()
        };
        spawn_blocking(run).await.map_err(internal)
    }

    /// Leave for one download, which holds a segment in memory for as long as its reader likes.
    pub(super) fn download(&self) -> Result<OwnedSemaphorePermit> {
        self.downloads.clone().try_acquire_owned().map_err(busy)
    }

    fn open(&self) -> MutexGuard<'_, VecDeque<Arc<Viewing>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn busy<E>(_: E) -> Status {
    Status::resource_exhausted("too many recordings are being read; try again shortly")
}
