//! The database, SQLite or PostgreSQL, with a deadline on every use of it.

mod origin;
mod postgres;
mod schema;
mod statement;
mod tls;
mod turns;

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use limen_identity::files;
use sqlx::any::{AnyConnectOptions, AnyPoolOptions, AnyRow};
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgConnectOptions;
use sqlx::{Any, AnyConnection, AnyPool, ConnectOptions, Connection, Executor, FromRow, SqlSafeStr};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Status;

pub(crate) use self::postgres::News;
pub(crate) use self::schema::{LOCK_SCHEMA, check_schema};
pub(crate) use self::statement::{Statement, Value, sql, storable};
pub(crate) use self::turns::Turns;
use crate::Result;

/// For getting a connection, and again for all that is then done with it.
const DEADLINE: Duration = Duration::from_millis(2500);

/// For copying or migrating a database of any size.
const LONG_DEADLINE: Duration = Duration::from_hours(12);

const READERS: u32 = 8;

/// How many rows one statement writes or names.
pub(crate) const BATCH: usize = 128;

/// A cache of 8 MiB holds all that a full transaction touches.
const SQLITE_SETTINGS: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA cache_size = -8192;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 4096";

/// The timeouts keep a process that hangs while it holds the root row from stopping all the others: the server
/// drops it before their own deadlines pass.
const POSTGRES_SETTINGS: &str = "
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '2s';
    SET tcp_user_timeout = '5s';
    SET tcp_keepalives_idle = 10;
    SET tcp_keepalives_interval = 2;
    SET lock_timeout = '5s'";

pub(crate) struct Store {
    readers: AnyPool,
    /// Writes take turns in the database anyway. Queueing for one connection is fairer and faster than waiting there.
    writer: AnyPool,
    /// The server, if it is PostgreSQL.
    shared: Option<PgConnectOptions>,
}

/// A connection. Dropping it undoes a transaction that has not committed.
pub(crate) struct Db {
    connection: Option<PoolConnection<Any>>,
    deadline: Instant,
    in_transaction: bool,
    awaiting_answer: bool,
}

impl Store {
    /// Unless it `may_create` them, a database without Limen's tables is left as it is, and gives nothing.
    ///
    /// `url` may hold a password, so no error repeats it.
    pub(crate) async fn open(dir: &Path, url: Option<&str>, may_create: bool) -> anyhow::Result<Option<Self>> {
        sqlx::any::install_default_drivers();
        let (url, settings) = match url.map(|url| (url, url.split_once(':').unwrap_or_default())) {
            None => (sqlite_url(&dir.join("limen.db"), may_create)?, SQLITE_SETTINGS),
            Some((_, ("sqlite", rest))) => {
                let path = rest.strip_prefix("//").unwrap_or(rest).split('?').next().unwrap_or_default();
                (sqlite_url(path.as_ref(), may_create)?, SQLITE_SETTINGS)
            }
            Some((url, ("postgres" | "postgresql", _))) => (Some(url.to_owned()), POSTGRES_SETTINGS),
            Some(_) => bail!("the database URL must start with `postgres://` or `sqlite:`"),
        };
        let Some(url) = url else { return Ok(None) };
        let malformed =
            |_| anyhow!("the database URL is malformed; percent-encode any `/`, `?` or `#` in its password");
        let mut options = url.parse::<AnyConnectOptions>().map_err(malformed)?.disable_statement_logging();
        let is_shared = url.starts_with("postgres");
        if is_shared {
            tls::verify_by_default(&mut options).map_err(malformed)?;
        }
        if !(has_tables(&options, is_shared).await? || may_create) {
            return Ok(None);
        }
        let pool = |size| {
            AnyPoolOptions::new()
                .max_connections(size)
                .test_before_acquire(is_shared)
                .after_connect(move |connection, _| {
                    Box::pin(async move { connection.execute(settings).await.map(drop) })
                })
                .connect_lazy_with(options.clone())
        };
        let shared = is_shared.then(|| PgConnectOptions::try_from(&options));
        let shared = shared.transpose().map_err(malformed)?.map(ConnectOptions::disable_statement_logging);
        Ok(Some(Self { readers: pool(READERS), writer: pool(1), shared }))
    }

    pub(crate) async fn read(&self) -> Result<Db> {
        Db::acquire(&self.readers).await
    }

    /// For one statement that writes without the root row. On SQLite it takes its turn like any other write.
    pub(crate) async fn aside(&self) -> Result<Db> {
        Db::acquire(if self.is_shared() { &self.readers } else { &self.writer }).await
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// A transaction, whose first statement must write: SQLite does not make a reader wait to become a writer.
    pub(crate) async fn begin(&self) -> Result<Db> {
        let mut db = Db::acquire(&self.writer).await?;
        db.in_transaction = true;
        db.script("BEGIN").await?;
        Ok(db)
    }
}

/// Makes the file first, because SQLite would let everyone read it. Its journals take the same mode.
fn sqlite_url(path: &Path, may_create: bool) -> anyhow::Result<Option<String>> {
    if !path.try_exists().map_err(files::FileError::at("read", path))? {
        if !may_create {
            return Ok(None);
        }
        files::write_once(path, [])?;
    }
    let escaped: String = form_urlencoded::byte_serialize(path.as_os_str().as_encoded_bytes()).collect();
    Ok(Some(format!("sqlite:{}", escaped.replace('+', "%20"))))
}

/// Connects once by itself, since a pool would retry, and then report only that it timed out.
async fn has_tables(options: &AnyConnectOptions, is_shared: bool) -> anyhow::Result<bool> {
    let select = match is_shared {
        true => "SELECT 1 WHERE to_regclass('schema_version') IS NOT NULL",
        false => "SELECT 1 FROM sqlite_master WHERE name = 'schema_version'",
    };
    let look = async {
        let mut connection = options.connect().await?;
        let found = connection.fetch_optional(select).await?;
        connection.close().await.map(|()| found.is_some())
    };
    match timeout(2 * DEADLINE, look).await {
        Ok(Ok(found)) => Ok(found),
        Ok(Err(error)) if let Some(advice) = tls::advice(&error) => {
            bail!("cannot open the database: {error}; {advice}")
        }
        Ok(Err(error)) => bail!("cannot open the database: {error}"),
        Err(_) => bail!("cannot open the database: it does not answer"),
    }
}

impl Db {
    async fn acquire(pool: &AnyPool) -> Result<Self> {
        let connection = timeout(DEADLINE, pool.acquire()).await.map_err(unavailable)?.map_err(unavailable)?;
        let deadline = Instant::now() + DEADLINE;
        Ok(Self { connection: Some(connection), deadline, in_transaction: false, awaiting_answer: false })
    }

    /// Returns how many rows it changed.
    pub(crate) async fn run(&mut self, statement: Statement) -> Result<u64> {
        let answer = timeout_at(self.deadline, statement.into_query().execute(self.ask()?)).await;
        Ok(self.answered(answer)?.rows_affected())
    }

    pub(crate) async fn all<T: for<'r> FromRow<'r, AnyRow>>(&mut self, statement: Statement) -> Result<Vec<T>> {
        let answer = timeout_at(self.deadline, statement.into_query().fetch_all(self.ask()?)).await;
        self.answered(answer)?.iter().map(|row| T::from_row(row).map_err(unavailable)).collect()
    }

    pub(crate) async fn one<T: for<'r> FromRow<'r, AnyRow>>(&mut self, statement: Statement) -> Result<Option<T>> {
        Ok(self.all(statement).await?.pop())
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        self.commit_with(None).await
    }

    /// Only PostgreSQL takes `news`.
    pub(crate) async fn commit_with(&mut self, news: Option<News>) -> Result<()> {
        self.script(news.map_or("COMMIT", News::and_commit)).await?;
        self.in_transaction = false;
        Ok(())
    }

    /// Starts the deadline again, for each step of work whose size has no small bound.
    pub(crate) fn prolong(&mut self) {
        self.deadline = Instant::now() + DEADLINE;
    }

    fn prolong_for_all_rows(&mut self) {
        self.deadline = Instant::now() + LONG_DEADLINE;
    }

    async fn script(&mut self, script: impl SqlSafeStr) -> Result<()> {
        let answer = timeout_at(self.deadline, self.ask()?.execute(script.into_sql_str())).await;
        self.answered(answer).map(drop)
    }

    fn ask(&mut self) -> Result<&mut AnyConnection> {
        self.awaiting_answer = true;
        self.connection.as_deref_mut().ok_or_else(|| unavailable("the connection is closed"))
    }

    fn answered<T>(&mut self, answer: Result<sqlx::Result<T>, impl Display>) -> Result<T> {
        let answer = answer.map_err(unavailable)?.map_err(unavailable)?;
        self.awaiting_answer = false;
        Ok(answer)
    }
}

/// A connection that hangs would hold its place in the pool for ever. Closing one rolls back too.
impl Drop for Db {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        if self.awaiting_answer {
            drop(connection.detach());
        } else if self.in_transaction {
            let deadline = Instant::now() + DEADLINE;
            let mut db = Self { connection: Some(connection), deadline, in_transaction: false, awaiting_answer: true };
            tokio::spawn(async move { db.script("ROLLBACK").await });
        } else {
            // The pool pings a connection that it gets back, and left to itself would wait for the answer.
            tokio::spawn(timeout(DEADLINE, connection.return_to_pool()));
        }
    }
}

/// The cause goes only to the log, since the caller may be a stranger.
fn unavailable(cause: impl Display) -> Status {
    tracing::warn!(error = cause.to_string(), "the database failed");
    Status::unavailable("the control plane's database is unavailable; the control plane's log has the cause")
}
