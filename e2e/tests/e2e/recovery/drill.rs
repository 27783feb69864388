//! Backing a cluster up, losing its database and recovering it, by the page's own commands.

use std::fs;
use std::process::Command;

use limen_e2e::{Cluster, Database, Minio, Options, Postgres, Process, Run, Runbook, Signal, allow, eventually};

use super::{PAGE, on_host, path};

pub(super) const RECOVER_FIRST: &str = "run `limen-control-plane recover` first";

const FLEET: &str = "[grant.web-fleet]\nkind = 'worker'\njoin = 'fleet'\nlabels = { pool = 'fleet' }\n";
pub(super) const TEMPORARY: &str =
    "[grant.temporary]\nkind = 'worker'\njoin = 'token'\nlabels = { pool = 'temporary' }\n";

/// A cluster with an export, and the page with that cluster's paths in it.
pub(super) struct Drill {
    pub(super) cluster: Cluster,
    pub(super) book: Runbook,
    pub(super) minio: Minio,
    pub(super) url: String,
    pub(super) postgres: Option<Postgres>,
}

impl Drill {
    pub(super) fn start(bucket: &str, postgres: Option<Postgres>) -> Self {
        Self::with_settings(bucket, postgres, Vec::new())
    }

    pub(super) fn with_settings(
        bucket: &str,
        postgres: Option<Postgres>,
        mut control_plane: Vec<(&'static str, String)>,
    ) -> Self {
        let (minio, url) = (Minio::start(), format!("s3://{bucket}/limen"));
        control_plane.extend(minio.env());
        control_plane
            .extend([("LIMEN_AUDIT_S3_URL", url.clone()), ("LIMEN_AUDIT_CHECKPOINT_INTERVAL", "200ms".into())]);
        control_plane.extend(postgres.iter().map(|postgres| ("LIMEN_DATABASE_URL", postgres.url())));
        let cluster = Cluster::start(Options {
            policy: ["alice", "bob", "carol"].map(|it| allow(it, &format!("{it}@example.com"))).concat() + FLEET,
            files: vec![("policy/temporary.toml".into(), TEMPORARY.into())],
            control_plane,
            ..Options::default()
        });
        let mut book = Runbook::read(PAGE);
        for folder in ["backup", "safe"] {
            fs::create_dir(cluster.path(folder)).unwrap();
            book.replace(&format!(" /{folder}/"), format!(" {}/", path(&cluster, folder)));
        }
        fs::write(cluster.path("audit.pem"), cluster.admin(&["ca", "export", "audit"]).ok()).unwrap();
        Self { cluster, book, minio, url, postgres }
    }

    fn database(&self) -> &str {
        if self.postgres.is_some() { "PostgreSQL" } else { "SQLite" }
    }

    pub(super) fn back_up(&self) {
        on_host(&self.cluster, &self.book, "Back up", 0).ok();
        on_host(&self.cluster, &self.book, &format!("Back up {}", self.database()), 0).ok();
    }

    pub(super) fn lose_and_restore(&mut self) {
        self.cluster.control_plane.stop(Signal::KILL);
        fs::remove_dir_all(self.cluster.path("control-plane")).unwrap();
        if let Some(postgres) = &self.postgres {
            let wipe = "DROP SCHEMA public CASCADE; CREATE SCHEMA public";
            Database::client("psql", postgres.port).args(["-c", wipe, &postgres.url()]).ok();
        }
        on_host(&self.cluster, &self.book, "Restore", 0).ok();
        on_host(&self.cluster, &self.book, &format!("Restore {}", self.database()), 0).ok();
    }

    /// Recovers and starts the control plane. Returns what the operator was told.
    pub(super) fn recover(&mut self) -> String {
        let ran = on_host(&self.cluster, &self.book, "Recover", 0).run();
        assert!(ran.status.success(), "{ran}");
        self.cluster.control_plane = self.cluster.start_control_plane();
        ran.stderr
    }

    /// Applies a release and waits for it, so that the proxy and the worker no longer go by a state from before.
    pub(super) fn moves_on(&self) {
        self.cluster.apply(&[]);
        let serial = self.cluster.admin(&["releases", "--format", "json"]).json()[0]["serial"].clone();
        for name in ["proxy", "worker"] {
            eventually(name, || self.cluster.component(name).filter(|it| it["serial"] == serial));
        }
    }

    pub(super) fn serve(&self) -> Command {
        let mut command = self.cluster.serve();
        command.env("LIMEN_AUDIT_S3_URL", &self.url);
        command
    }

    pub(super) fn start_member(&self) -> Process {
        let token = self.cluster.path("web-fleet.token");
        let mut member = self.cluster.spawn("member", self.cluster.worker("member").arg("--token-file").arg(token));
        member.logs("tunnel open");
        self.cluster.awaits_worker("member");
        member
    }

    pub(super) fn verify(&self) -> Command {
        let mut verify = self.cluster.admin(&["audit", "verify", "--s3-url", &self.url, "--key"]);
        verify.arg(self.cluster.path("audit.pem")).envs(self.minio.env());
        verify
    }

    /// The trail so far, once the bucket has all of it.
    pub(super) fn exported(&self) -> String {
        let trail = self.cluster.admin(&["audit"]).ok();
        let through = trail.lines().count().to_string();
        eventually("the export", || self.verify().args(["--through", &through]).run().status.success().then_some(()));
        trail
    }
}
