//! What control planes that share a PostgreSQL need of it besides transactions: news, and work that only one may do.
//!
//! Nothing is correct only because of these. News that is lost is found by the next sweep, and work that two do at
//! once is done twice.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use sqlx::postgres::{PgConnectOptions, PgConnection, PgListener, PgPoolOptions};
use sqlx::{ConnectOptions, Executor};
use tokio::time::{sleep, timeout};

use super::{DEADLINE, Db, Store, sql};

/// How often a connection shows that its process lives, or asks again for a lock.
const PULSE: Duration = Duration::from_secs(1);

const COMPLAIN_EVERY: Duration = Duration::from_mins(1);

/// Longer than a pulse and its deadline, so a process gives its work up before the server gives it to another.
const DROP_IF_SILENT: &str = "SET idle_session_timeout = '5s'; SET tcp_user_timeout = '5s'";

/// The `application_name` of the connection on which each serving control plane waits for news.
const LISTENER: &str = "limen news";

/// What a commit tells other processes.
#[derive(Clone, Copy)]
pub(crate) enum News {
    /// There is a new state, and perhaps more of the trail.
    State,
    Audit,
}

impl News {
    pub(super) fn and_commit(self) -> &'static str {
        match self {
            Self::State => "NOTIFY limen, 'state'; COMMIT",
            Self::Audit => "NOTIFY limen, 'audit'; COMMIT",
        }
    }
}

impl Store {
    /// Passes on the news of every process. On SQLite there is none, and this returns.
    pub(crate) async fn listen(&self, heard: impl Fn(News)) {
        let Some(server) = &self.shared else { return };
        let mut complaint = Complaint::default();
        loop {
            let Err(error) = listen(server, &heard).await;
            complaint.make("cannot listen to the database, so other control planes' changes come late", &error);
            sleep(PULSE).await;
        }
    }

    /// Waits until no other process has `duty`, and then does `work`. Gives nothing if it lost the duty meanwhile.
    pub(crate) async fn alone<T>(&self, duty: &str, work: impl Future<Output = T>) -> Option<T> {
        let Some(server) = &self.shared else { return Some(work.await) };
        let mut complaint = Complaint::default();
        let mut connection = loop {
            match take(server, duty).await {
                Ok(connection) => break connection,
                Err(error) => complaint.make(&format!("cannot ask the database for the duty `{duty}`"), &error),
            }
            sleep(PULSE).await;
        };
        tracing::info!(duty, "took over");
        tokio::select! {
            // A process that wakes from a pause must find that out before it does any more.
            biased;
            Err(error) = keep(&mut connection) => {
                tracing::warn!(duty, %error, "lost a duty along with its connection to the database");
                None
            }
            done = work => Some(done),
        }
    }
}

impl Db {
    /// Whether any control plane is serving from this database. Only PostgreSQL can tell.
    pub(crate) async fn has_listeners(&mut self) -> crate::Result<bool> {
        let select =
            "SELECT pid::bigint FROM pg_stat_activity WHERE datname = current_database() AND application_name = $1";
        Ok(!self.is_sqlite() && self.one::<(i64,)>(sql!(select, LISTENER)).await?.is_some())
    }
}

/// Calls may work while these connections are refused, as by a server that is too old or full. Then only this tells why
/// nothing is exported.
#[derive(Default)]
struct Complaint(Option<Instant>);

impl Complaint {
    fn make(&mut self, what: &str, error: &anyhow::Error) {
        if self.0.is_none_or(|last| last.elapsed() >= COMPLAIN_EVERY) {
            self.0 = Some(Instant::now());
            tracing::warn!(%error, "{what}");
        }
    }
}

async fn listen(server: &PgConnectOptions, heard: &impl Fn(News)) -> anyhow::Result<Infallible> {
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy_with(server.clone().application_name(LISTENER));
    let mut listener = timeout(DEADLINE, PgListener::connect_with(&pool)).await??;
    listener.eager_reconnect(false);
    timeout(DEADLINE, listener.execute(DROP_IF_SILENT)).await??;
    timeout(DEADLINE, listener.listen("limen")).await??;
    // Whatever happened while nobody listened.
    heard(News::State);
    loop {
        let receive = async {
            while let Some(notification) = listener.try_recv().await? {
                heard(if notification.payload() == "audit" { News::Audit } else { News::State });
            }
            anyhow::Ok(())
        };
        if let Ok(closed) = timeout(PULSE, receive).await {
            closed?;
            anyhow::bail!("the server closed the connection");
        }
        timeout(DEADLINE, listener.execute("SELECT 1")).await??;
    }
}

/// A connection that holds `duty`'s advisory lock until it closes.
async fn take(server: &PgConnectOptions, duty: &str) -> anyhow::Result<PgConnection> {
    let mut connection = timeout(DEADLINE, server.clone().application_name("limen duty").connect()).await??;
    timeout(DEADLINE, connection.execute(DROP_IF_SILENT)).await??;
    loop {
        let ask = sqlx::query_scalar("SELECT pg_try_advisory_lock(hashtextextended($1, 0))").bind(duty);
        if timeout(DEADLINE, ask.fetch_one(&mut connection)).await?? {
            return Ok(connection);
        }
        sleep(PULSE).await;
    }
}

async fn keep(connection: &mut PgConnection) -> anyhow::Result<Infallible> {
    loop {
        let pulse = async {
            sleep(PULSE).await;
            connection.execute("SELECT 1").await
        };
        timeout(PULSE + DEADLINE, pulse).await??;
    }
}
