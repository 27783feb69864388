//! What becomes of the trail once it is stored: checkpoints, sinks and retention. `docs/export.md` is its manual.
//!
//! Each runs in a task of its own, and holds no connection to the database while it waits for a sink. All that they
//! know is in the database, so a process may be killed at any moment. Of several control planes, one at a time has each.

mod datadog;
mod lag;
mod retention;
mod s3;
mod settings;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use limen_trail::{Bucket, HEARTBEAT};
use limen_tunnel::Backoff;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use self::datadog::Datadog;
pub(crate) use self::lag::Lag;
use self::lag::Watched;
use self::s3::{S3, Segments};
pub(crate) use self::settings::ExportArgs;
use crate::audit::{self, Cursor, Event, HOST, Reader};
use crate::cluster::Cluster;
use crate::sessions::Recordings;
use crate::{Result, plainly};

/// How long a sink that has everything waits, which also gathers events into fewer requests.
const IDLE: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(15);

pub(crate) struct Pipeline {
    pub(crate) bucket: Option<Bucket>,
    datadog: Option<Datadog>,
    checkpoint_interval: Duration,
    retention: Option<Duration>,
}

trait Sink: Send + 'static {
    const KIND: &str;
    const CARGO: &str = "events";

    /// Names its cursor, and holds no secret.
    fn url(&self) -> String;

    /// Sends one batch, and then moves its cursor. Says whether to go on at once.
    fn send(&mut self, cluster: &Cluster) -> impl Future<Output = anyhow::Result<bool>> + Send;
}

impl Pipeline {
    /// Asks nothing of any sink, so that one which is down cannot keep the control plane from starting.
    /// `tasks` holds each batch while it is sent, since one that is cut short is sent again.
    pub(crate) async fn start(
        self,
        cluster: &Arc<Cluster>,
        recordings: &Recordings,
        tasks: &TaskTracker,
    ) -> Result<Lag> {
        let (_, outbox) = cluster.outbox().await?;
        let mut sinks = Vec::new();
        if let Some(bucket) = self.bucket {
            if outbox.abandoned.contains(&bucket.url().to_string()) {
                return Err(tonic::Status::failed_precondition(format!(
                    "`{}` may hold events that were lost in a recovery, and stays as it is; \
                     give --audit-s3-url a new prefix",
                    bucket.url()
                )));
            }
            recordings.export_to(&bucket).await?;
            let events = S3 { bucket: bucket.clone(), recordings: recordings.clone(), reader: Reader::default() };
            let watched = spawn(tasks, cluster, events).await?;
            let segments = Segments { bucket, recordings: recordings.clone(), retry_at: Instant::now() };
            keep_sending(tasks, cluster.clone(), segments, watched.failures.clone());
            sinks.push(watched);
        }
        if let Some(datadog) = self.datadog {
            sinks.push(spawn(tasks, cluster, datadog).await?);
        }
        for url in outbox.sinks.keys().filter(|url| sinks.iter().all(|sink| sink.url != **url)) {
            tracing::warn!(
                url,
                "no flag names this sink, and retention waits for it; if it is gone, run `forget-sink`"
            );
        }
        let (signer, interval) = (cluster.clone(), self.checkpoint_interval);
        tokio::spawn(async move {
            loop {
                sleep(interval).await;
                if let Err(status) = audit::sign(&signer, interval).await {
                    tracing::error!(error = status.message(), "cannot sign a checkpoint");
                }
            }
        });
        if let Some(retention) = self.retention {
            tokio::spawn(retention::run(cluster.clone(), recordings.clone(), retention, retention.min(HEARTBEAT)));
        }
        Ok(Lag { cluster: cluster.clone(), recordings: recordings.clone(), sinks })
    }
}

async fn spawn<S: Sink>(tasks: &TaskTracker, cluster: &Arc<Cluster>, sink: S) -> Result<Watched> {
    let (url, failures) = (sink.url(), Arc::new(AtomicU64::new(0)));
    add(cluster, S::KIND, &url).await?;
    keep_sending(tasks, cluster.clone(), sink, failures.clone());
    Ok(Watched { kind: S::KIND, url, failures })
}

/// A process that fails lets go of the duty, in case another can reach the sink.
fn keep_sending<S: Sink>(tasks: &TaskTracker, cluster: Arc<Cluster>, mut sink: S, failures: Arc<AtomicU64>) {
    let duty = format!("{} to {}", S::CARGO, sink.url());
    let tasks = tasks.clone();
    tokio::spawn(async move {
        let (mut backoff, mut failing) = (Backoff::up_to(MAX_BACKOFF), false);
        while !cluster.stopping.is_cancelled() {
            let sending = async {
                while !cluster.stopping.is_cancelled() {
                    let sent = tasks.track_future(sink.send(&cluster)).await?;
                    if std::mem::take(&mut failing) {
                        tracing::info!(sink = S::KIND, "the export works again");
                    }
                    backoff.reset();
                    if !sent {
                        sleep(IDLE).await;
                    }
                }
                anyhow::Ok(())
            };
            if let Some(Err(error)) = cluster.alone(&duty, sending).await {
                failing = true;
                failures.fetch_add(1, Ordering::Relaxed);
                tracing::warn!(sink = S::KIND, error = format!("{error:#}"), "export failed; retrying");
                backoff.wait().await;
            }
        }
    });
}

/// A new sink gets all that the database still has, and the trail says where that begins.
async fn add(cluster: &Cluster, kind: &str, url: &str) -> Result<()> {
    let mut change = cluster.begin().await?;
    let outbox = change.outbox();
    if outbox.sinks.contains_key(url) {
        return Ok(());
    }
    let sent = outbox.pruned.seq;
    outbox.sinks.insert(url.to_owned(), Cursor { sent, sending: None });
    change.audit(Event::new("audit.sink_add").with("sink", kind).with("url", url).with("first_seq", sent + 1));
    change.commit().await
}

/// Retention no longer waits for this sink.
pub(crate) async fn forget(cluster: &Cluster, url: &str) -> anyhow::Result<()> {
    let mut change = cluster.begin().await.map_err(plainly)?;
    let sent = change.outbox().cursor(url).map_err(plainly)?.sent;
    change.outbox().sinks.remove(url);
    change.audit(Event::new("audit.sink_forget").with("by", HOST).with("url", url).with("last_seq", sent));
    change.commit().await.map_err(plainly)?;
    eprintln!("forgot {url}, which has the events up to {sent}");
    Ok(())
}
