//! A database for one test, which the test can edit behind the control plane's back, and take away.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use limen_identity::random_id;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor};
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::watch;

use crate::plane::eventually;

pub(crate) const PASSWORD: &str = "correct-horse-battery";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Backend {
    Sqlite,
    Postgres,
}

pub(crate) struct Database {
    /// For the control plane, which needs none for SQLite.
    pub(crate) url: Option<String>,
    direct: String,
    reachable: watch::Sender<bool>,
}

impl Database {
    pub(crate) async fn new(backend: Backend, data_dir: &Path) -> Self {
        sqlx::any::install_default_drivers();
        let reachable = watch::Sender::new(true);
        if backend == Backend::Sqlite {
            return Self { url: None, direct: format!("sqlite:{}/limen.db", data_dir.display()), reachable };
        }
        let direct = |name: &str| format!("postgres://limen@localhost/{name}?host={}", POSTGRES.0.display());
        let mut server = eventually(async || AnyConnection::connect(&direct("postgres")).await.ok()).await;
        let name = format!("t{}", random_id::<8>());
        server.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("postgres://limen:{PASSWORD}@{}/{name}", listener.local_addr().unwrap());
        tokio::spawn(relay(listener, reachable.subscribe()));
        Self { url: Some(url), direct: direct(&name), reachable }
    }

    pub(crate) async fn edit(&self, script: &str) {
        let mut connection = self.connect().await;
        connection.execute(AssertSqlSafe(script)).await.unwrap();
        connection.close().await.unwrap();
    }

    pub(crate) async fn connect(&self) -> AnyConnection {
        AnyConnection::connect(&self.direct).await.unwrap()
    }

    /// PostgreSQL's packets vanish, and SQLite's file stays locked, until [`Self::recover`].
    pub(crate) async fn hang(&self) -> AnyConnection {
        self.reachable.send_replace(false);
        let mut holder = self.connect().await;
        if self.url.is_none() {
            holder.execute("BEGIN EXCLUSIVE").await.unwrap();
        }
        holder
    }

    pub(crate) async fn recover(&self, holder: AnyConnection) {
        holder.close().await.unwrap();
        self.reachable.send_replace(true);
    }
}

/// A connection that was open during an outage stays open, and silent, for good.
async fn relay(listener: TcpListener, reachable: watch::Receiver<bool>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let mut reachable = reachable.clone();
        tokio::spawn(async move {
            client.set_nodelay(true).unwrap();
            let mut server = UnixStream::connect(POSTGRES.0.join(".s.PGSQL.5432")).await.unwrap();
            tokio::select! {
                biased;
                _ = reachable.wait_for(|reachable| !reachable) => drop(server),
                _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
            }
            std::future::pending::<()>().await;
        });
    }
}

/// One server for all tests. It stops, and its folder goes, when this process closes the script's input by exiting.
static POSTGRES: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    const SCRIPT: &str = r#"
        initdb --no-sync --no-locale --encoding UTF8 --auth trust --username limen data
        postgres -D data -k "$PWD" -c listen_addresses= -c fsync=off -c max_connections=500 &
        read -r _; kill -QUIT $!; wait; rm -rf "$PWD""#;
    let debian = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|v| v.path().join("bin"));
    let path: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap()).chain(debian).collect();
    assert!(path.iter().any(|dir| dir.join("initdb").exists()), "these tests need PostgreSQL; install `postgresql`");

    let dir = tempfile::tempdir().unwrap().keep();
    let mut shell = Command::new("sh");
    shell.args(["-c", SCRIPT]).env("PATH", std::env::join_paths(path).unwrap()).current_dir(&dir).process_group(0);
    if rustix::process::geteuid().is_root() {
        let [user, group] = ["-u", "-g"].map(|which| {
            let id = Command::new("id").args([which, "postgres"]).output().unwrap().stdout;
            String::from_utf8(id)
                .unwrap()
                .trim()
                .parse()
                .expect("PostgreSQL refuses root, and there is no `postgres` user")
        });
        std::os::unix::fs::chown(&dir, Some(user), Some(group)).unwrap();
        shell.uid(user).gid(group);
    }
    (dir, shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
});
