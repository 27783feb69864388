//! The cluster in the database, and this process's verified copy of what it decides with.

mod change;
mod envelope;
mod found;
pub(crate) mod history;
mod keys;
mod kms;
mod live;
pub(crate) mod releases;
mod root;
mod seal;

use std::cmp::Ordering;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use limen_snapshot::Release;
use limen_trail::Head;
use tokio::sync::{Mutex, watch};
use tonic::Status;

pub(crate) use self::change::Change;
use self::envelope::{Envelope, SealingKey};
use self::found::FirstRelease;
use self::keys::Keys;
pub(crate) use self::kms::KmsKey;
pub(crate) use self::live::Live;
use self::root::Root;
pub(crate) use self::seal::Sealer;
use crate::args::Storage;
use crate::audit::{Outbox, Refusals};
use crate::store::{Db, Store, sql};
use crate::{Result, plainly};

/// How often to start over because another process has moved the cluster on meanwhile.
const ATTEMPTS: usize = 8;

const NO_CLUSTER: &str = "the database holds no cluster yet. In the policy repository run \
    `limen compile --first --out first.release` and `limen sign first.release --key KEY`, \
    then start limen-control-plane with `--first-release first.release`";

/// In the data folder, from the first time that its cluster is served.
pub(crate) const CA_FILE: &str = "cluster-ca.pem";

pub(crate) struct Cluster {
    pub(crate) name: String,
    pub(crate) sealer: Sealer,
    pub(crate) refusals: Refusals,
    first_release: String,
    store: Store,
    /// Only ever a copy: each call and each change compares it with the root row first.
    live: watch::Sender<Arc<Live>>,
    appended: watch::Sender<()>,
    /// Saves a crowd of calls from each loading the same release.
    catching_up: Mutex<()>,
}

impl Cluster {
    /// An empty database becomes the cluster of `first_release`.
    pub(crate) async fn open(storage: &Storage, first_release: Option<&Path>) -> anyhow::Result<Arc<Self>> {
        let (dir, offered) = (storage.dir()?, first_release.map(FirstRelease::read).transpose()?);
        let store = Store::open(dir, storage.database_url()?.as_deref()).await?;
        let key = SealingKey::new(dir, storage.kms_key.as_ref());
        let identify = async || {
            let select = sql!("SELECT name, first_release FROM cluster");
            store.read().await?.one::<(String, String)>(select).await
        };
        if identify().await.map_err(plainly)?.is_none() {
            // Otherwise forgetting a flag would quietly make a second cluster, which no component trusts.
            ensure!(
                !dir.join(CA_FILE).exists(),
                "`{}` is the folder of a cluster that this database does not hold; pass its --database-url, \
                 or for a new cluster use a new folder",
                dir.display()
            );
            offered.as_ref().context(NO_CLUSTER)?.found(&store, &key).await?;
        }
        let (name, first_release) = identify().await.map_err(plainly)?.context(NO_CLUSTER)?;
        ensure!(
            offered.is_none_or(|offered| offered.digest() == first_release),
            "--first-release is not the first release of `{name}`, the cluster that the database holds; \
             leave the flag out, or use an empty database"
        );
        let envelope = Envelope::read(&mut store.read().await.map_err(plainly)?).await?;
        let sealer = Sealer::new(&key.open(&name, &envelope).await?, &name, &first_release)?;
        key.warn_of_leftover(dir);
        let live = watch::Sender::new(load(&store, &sealer, &first_release, None).await.map_err(plainly)?);
        let (refusals, appended, catching_up) = Default::default();
        Ok(Arc::new(Self { name, sealer, refusals, first_release, store, live, appended, catching_up }))
    }

    pub(crate) async fn read(&self) -> Result<Db> {
        self.store.read().await
    }

    /// The cluster as the database has it now.
    pub(crate) async fn confirm(&self) -> Result<Arc<Live>> {
        let root = Root::read(&mut self.read().await?, &self.sealer).await?;
        let live = self.live();
        if live.state.order() == root.order() { Ok(live) } else { Ok(self.begin().await?.live) }
    }

    pub(crate) async fn begin(&self) -> Result<Change<'_>> {
        for _ in 0..ATTEMPTS {
            let mut db = self.store.begin().await?;
            let root = Root::lock(&mut db, &self.sealer).await?;
            let live = self.live();
            match root.order().cmp(&live.state.order()) {
                Ordering::Equal => return Ok(Change::new(self, db, root, live)),
                Ordering::Less => {
                    return Err(Status::data_loss("the database has gone back in time: was it restored?"));
                }
                Ordering::Greater => drop(db),
            }
            let _alone = self.catching_up.lock().await;
            if self.live().state.order() < root.order() {
                let held = Some(live.release.clone());
                self.announce(load(&self.store, &self.sealer, &self.first_release, held).await?);
            }
        }
        Err(busy())
    }

    /// The cluster as this process last saw it.
    pub(crate) fn live(&self) -> Arc<Live> {
        self.live.borrow().clone()
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Arc<Live>> {
        self.live.subscribe()
    }

    pub(crate) async fn audit_head(&self) -> Result<Head> {
        Ok(Root::read(&mut self.read().await?, &self.sealer).await?.audit)
    }

    /// The trail's head and its outbox, as of one moment.
    pub(crate) async fn outbox(&self) -> Result<(Head, Outbox)> {
        let root = Root::read(&mut self.read().await?, &self.sealer).await?;
        Ok((root.audit, root.outbox))
    }

    /// Changes when this process adds to the audit trail.
    pub(crate) fn watch_audit(&self) -> watch::Receiver<()> {
        self.appended.subscribe()
    }

    fn announce(&self, next: Arc<Live>) {
        self.live.send_if_modified(|live| {
            let newer = next.state.order() > live.state.order();
            if newer {
                *live = next;
            }
            newer
        });
    }
}

/// Loads the cluster, trusting nothing that is not sealed, tagged or signed.
async fn load(store: &Store, sealer: &Sealer, first: &str, mut held: Option<Arc<Release>>) -> Result<Arc<Live>> {
    for _ in 0..ATTEMPTS {
        let mut db = store.begin().await?;
        let root = Root::lock(&mut db, sealer).await?;
        if let Some(release) = held.clone().filter(|held| held.head().digest().to_string() == root.release) {
            let keys = Arc::new(Keys::load(&mut db, sealer).await?);
            return Live::load(&mut db, sealer, &root, keys, release).await;
        }
        // Releases never change once stored, and a large one takes too long to keep other writers waiting.
        drop(db);
        held = Some(releases::load(&mut store.read().await?, first, &root, held).await?);
    }
    Err(busy())
}

fn busy() -> Status {
    Status::unavailable("other processes keep changing the cluster; try again")
}
