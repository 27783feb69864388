//! What a component says of sessions: each start, end and refusal in its log and metrics, and refusals in the audit
//! trail too. What happens within a session goes through the worker's spool instead.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use limen_identity::random_id;
use limen_schemas::wire::component_client::ComponentClient;
use limen_schemas::wire::event::Kind;
use limen_schemas::wire::{AuditRequest, Cause, Event, Reason, SessionDenied};
use tokio::sync::{mpsc, oneshot};
use tonic::Code;

use crate::admission::Request;
use crate::backoff::Backoff;
use crate::budget::Budget;
use crate::control;
use crate::member::Member;
use crate::metrics::Page;

/// Refusals held while the control plane is away. Later ones reach only the log.
const QUEUE: usize = 4096;
const BATCH: usize = 256;

/// How long a refusal waits for its event to be stored, so that whoever is refused normally finds it there.
const PATIENCE: Duration = Duration::from_millis(500);

/// Each user's refusals are audited so many at once, and then one a second: one user cannot crowd out another's.
const BURST: u32 = 500;
const MAX_BUDGETS: usize = 10_000;

pub struct Auditor {
    queue: mpsc::Sender<(Event, oneshot::Sender<()>)>,
    budgets: Mutex<HashMap<String, Budget>>,
    starts: AtomicU64,
    ends: Tally,
    refusals: Tally,
}

#[derive(Default)]
struct Tally(Mutex<BTreeMap<Cause, u64>>);

/// An event that happened just now.
pub fn event(kind: Kind) -> Event {
    Event { id: random_id::<16>(), time_ms: Timestamp::now().as_millisecond(), kind: Some(kind) }
}

impl Auditor {
    pub fn spawn(member: Arc<Member>) -> Self {
        let (sender, mut queue) = mpsc::channel(QUEUE);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while queue.recv_many(&mut batch, BATCH).await > 0 {
                let (events, _waiting): (_, Vec<_>) = batch.drain(..).unzip();
                deliver(&member, AuditRequest { events }).await;
            }
        });
        let (budgets, starts, ends, refusals) = Default::default();
        Self { queue: sender, budgets, starts, ends, refusals }
    }

    pub fn started(&self, request: &Request) {
        let Request { session, user, resource, host, principal, .. } = request;
        self.starts.fetch_add(1, Ordering::Relaxed);
        tracing::info!(session, user = user.to_string(), resource, host, principal, "session started");
    }

    pub fn ended(&self, request: &Request, reason: &Reason) {
        let what = if reason.cause() == Cause::LocalPolicy { "rejected running session" } else { "session ended" };
        let rejection_reason = Some(reason.rejection_reason.as_str()).filter(|code| !code.is_empty());
        self.ends.add(reason.cause());
        tracing::info!(
            session = request.session, cause = %reason.cause(), rejection_reason, reason = reason.message,
            detail = reason.detail, "{what}"
        );
    }

    pub fn measure(&self, page: &mut Page) {
        page.counter("limen_sessions_started_total", "Sessions that started here.")
            .value(self.starts.load(Ordering::Relaxed));
        self.ends.measure(page.counter("limen_sessions_ended_total", "Sessions that ended here."));
        self.refusals.measure(page.counter("limen_sessions_refused_total", "Sessions that were refused here."));
    }

    /// Logs and audits that `request` was refused.
    pub async fn denied(&self, request: &Request, client_address: &str, reason: &Reason) {
        let Request { session, user, resource, host, principal, .. } = request;
        let rejection_reason = Some(reason.rejection_reason.as_str()).filter(|code| !code.is_empty());
        self.refusals.add(reason.cause());
        tracing::warn!(
            session, user = user.to_string(), resource, host, principal, cause = %reason.cause(), rejection_reason,
            reason = reason.message, detail = reason.detail, "rejected session"
        );
        let Some(skipped) = self.spend(user.to_string()) else { return };
        let denied = SessionDenied {
            user: user.to_string(),
            resource: resource.clone(),
            principal: principal.clone(),
            client_address: client_address.to_owned(),
            reason: Some(reason.clone()),
            skipped,
            host: host.clone(),
        };
        let (waiting, stored) = oneshot::channel();
        if self.queue.try_send((event(Kind::SessionDenied(denied)), waiting)).is_err() {
            tracing::error!(session, "{QUEUE} refusals already await the control plane; this one is not audited");
        }
        let _ = tokio::time::timeout(PATIENCE, stored).await;
    }

    fn spend(&self, user: String) -> Option<u64> {
        let (mut budgets, now) = (self.budgets.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        if budgets.len() >= MAX_BUDGETS {
            let mut room = 0..MAX_BUDGETS / 2;
            budgets.retain(|_, budget| !budget.is_whole(now) && room.next().is_some());
        }
        budgets.entry(user).or_insert_with(|| Budget::new(BURST, Duration::from_secs(1), now)).spend(now)
    }
}

impl Tally {
    fn add(&self, cause: Cause) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(cause).or_default() += 1;
    }

    fn measure(&self, page: &mut Page) {
        for (cause, count) in &*self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            page.sample(&[("cause", &cause.to_string())], count);
        }
    }
}

async fn deliver(member: &Member, request: AuditRequest) {
    let mut backoff = Backoff::up_to(Duration::from_secs(5));
    while let Err(status) = control::call(ComponentClient::new(member.control()).audit(request.clone())).await {
        if matches!(status.code(), Code::InvalidArgument | Code::PermissionDenied) {
            return tracing::error!(error = control::describe(&status), "the control plane refused audit events");
        }
        backoff.wait().await;
    }
}
