//! The cluster in the database, and this process's verified copy of what it decides with.

mod change;
mod envelope;
mod first_release;
pub(crate) mod history;
mod key;
mod keys;
mod kms;
mod live;
pub(crate) mod releases;
mod replicas;
mod ring;
mod root;
mod seal;

use std::cmp::Ordering;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use limen_snapshot::Release;
use limen_trail::Head;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub(crate) use self::change::Change;
use self::envelope::{Envelope, SealingKey};
use self::first_release::FirstRelease;
pub(crate) use self::key::Key;
use self::keys::Keys;
pub(crate) use self::kms::KmsKey;
pub(crate) use self::live::{Live, horizon};
use self::replicas::Confirmation;
pub(crate) use self::ring::{MAX_LINEAGE, Progress, Ring};
use self::root::Root;
pub(crate) use self::seal::Sealer;
use crate::Result;
use crate::args::Storage;
use crate::audit::{Outbox, Refusals};
use crate::components::standing::Inquiries;
use crate::ledger::Ledger;
use crate::store::{Db, Store, sql};

/// How often to start over because another process has moved the cluster on meanwhile.
const ATTEMPTS: usize = 8;

const NO_CLUSTER: &str = "the database holds no cluster yet. In the policy repository run \
    `limen compile --first --out first.release` and `limen sign first.release --key KEY`, \
    then start limen-control-plane with `--first-release first.release`";

const NOT_MIGRATED: &str = "the database is from an earlier version of Limen, whose control plane may still be using it; \
    restart the control plane first, which migrates it";

const GONE_BACK: &str =
    "the database has gone back in time; if it was restored, stop this and run `limen-control-plane recover`";

/// In the data folder, from the first time that its cluster is served.
pub(crate) const CA_FILE: &str = "cluster-ca.pem";

/// What to do with a database from an earlier version. Installing a package restarts nothing, so a command that migrated
/// it would stop the control planes that are still running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfOlder {
    Migrate,
    Refuse,
}

pub(crate) struct Cluster {
    pub(crate) name: String,
    pub(crate) sealer: Sealer,
    pub(crate) refusals: Refusals,
    pub(crate) inquiries: Inquiries,
    /// Cancelled when this process begins to drain.
    pub(crate) stopping: CancellationToken,
    first_release: String,
    store: Store,
    /// Only ever a copy: each call and each change compares it with the root row first.
    live: watch::Sender<Arc<Live>>,
    /// This is compared with the root row in the same way.
    ledger: watch::Sender<Ledger>,
    appended: watch::Sender<()>,
    /// Saves a crowd of calls from each loading the same release.
    catching_up: Mutex<()>,
    confirmation: Confirmation,
}

impl Cluster {
    /// An empty database becomes the cluster of `first_release`.
    pub(crate) async fn open(
        storage: &Storage,
        first_release: Option<&Path>,
        older: IfOlder,
    ) -> anyhow::Result<Arc<Self>> {
        let (dir, offered) = (storage.dir()?, first_release.map(FirstRelease::read).transpose()?);
        limen_identity::files::check_format(dir)?;
        // Otherwise forgetting a flag would quietly make a second cluster, which no component trusts.
        let has_served = dir.join(CA_FILE).exists();
        let founding = offered.as_ref().filter(|_| !has_served);
        let no_cluster = || match has_served {
            true => anyhow!(
                "`{}` is the folder of a cluster that this database does not hold; pass its --database-url, \
                 or for a new cluster use a new folder",
                dir.display()
            ),
            false => anyhow!(NO_CLUSTER),
        };
        let store = Store::open(dir, storage.database_url()?.as_deref(), founding.is_some()).await?;
        let store = store.ok_or_else(no_cluster)?;
        ensure!(older == IfOlder::Migrate || !store.is_outdated().await?, NOT_MIGRATED);
        store.migrate().await?;
        let key = SealingKey::new(dir, storage.kms_key.as_ref());
        let identify = async || {
            let select = sql!("SELECT name, first_release FROM cluster");
            store.read().await?.one::<(String, String)>(select).await
        };
        if identify().await?.is_none() {
            founding.ok_or_else(no_cluster)?.found(&store, &key).await?;
        }
        let (name, first_release) = identify().await?.context(NO_CLUSTER)?;
        ensure!(
            offered.is_none_or(|offered| offered.digest() == first_release),
            "--first-release is not the first release of `{name}`, the cluster that the database holds; \
             leave the flag out, or use an empty database"
        );
        let envelope = Envelope::read(&mut store.read().await?).await?;
        let sealer = Sealer::new(&key.open(&name, &envelope).await?, &name, &first_release)?;
        key.warn_of_leftover(dir);
        Root::anchor_ledger(store.begin().await?, &sealer).await?;
        let (live, ledger) = load(&store, &sealer, &first_release, None).await?;
        let (refusals, inquiries, stopping, appended, catching_up, confirmation) = Default::default();
        Ok(Arc::new(Self {
            name,
            sealer,
            refusals,
            inquiries,
            stopping,
            first_release,
            store,
            live: watch::Sender::new(live),
            ledger: watch::Sender::new(ledger),
            appended,
            catching_up,
            confirmation,
        }))
    }

    pub(crate) async fn read(&self) -> Result<Db> {
        self.store.read().await
    }

    /// See [`Store::aside`].
    pub(crate) async fn aside(&self) -> Result<Db> {
        self.store.aside().await
    }

    pub(crate) async fn begin(&self) -> Result<Change<'_>> {
        for _ in 0..ATTEMPTS {
            let mut db = self.store.begin().await?;
            let root = Root::lock(&mut db, &self.sealer).await?;
            let (live, held) = (self.live(), self.ledger());
            let ledger = match root.ledger.version.cmp(&held.version()) {
                Ordering::Equal => held,
                Ordering::Less => return Err(Status::data_loss(GONE_BACK)),
                Ordering::Greater => self.adopt(Ledger::load(&mut db, &self.sealer, &root.ledger, Some(held)).await?),
            };
            match root.order().cmp(&live.state.order()) {
                Ordering::Equal => return Ok(Change::new(self, db, root, live, ledger)),
                Ordering::Less => return Err(Status::data_loss(GONE_BACK)),
                // The usual case: another control plane has stored a lock, which should wait for the row only once.
                Ordering::Greater if live.release.head().digest().to_string() == root.release => {
                    let live = reload(&mut db, &self.sealer, &root, live.release.clone(), &ledger).await?;
                    self.announce(live.clone());
                    return Ok(Change::new(self, db, root, live, ledger));
                }
                Ordering::Greater => drop(db),
            }
            let _alone = self.catching_up.lock().await;
            if self.live().state.order() < root.order() {
                let held = Some((live.release.clone(), ledger));
                let (live, ledger) = load(&self.store, &self.sealer, &self.first_release, held).await?;
                self.adopt(ledger);
                self.announce(live);
            }
        }
        Err(busy())
    }

    /// The cluster as this process last saw it.
    pub(crate) fn live(&self) -> Arc<Live> {
        self.live.borrow().clone()
    }

    /// The ledger as this process last saw it.
    pub(crate) fn ledger(&self) -> Ledger {
        self.ledger.borrow().clone()
    }

    /// Undoes every edit that someone has made to the ledger's tables, and returns the names of those tables.
    pub(crate) async fn repair_ledger(&self) -> Result<Vec<String>> {
        // Large tables are read without the root row, and again with it only if they seem to differ.
        let mut db = self.read().await?;
        let anchor = Root::read(&mut db, &self.sealer).await?.ledger;
        if Ledger::read_unchecked(&mut db, &self.sealer, 0).await?.differences(&anchor, &self.sealer).is_empty() {
            return Ok(Vec::new());
        }
        drop(db);
        let mut change = self.begin().await?;
        let altered = change.repair_ledger().await?;
        change.commit().await?;
        for table in &altered {
            tracing::error!(table, "someone edited this table of the database; the edit had no effect, and was undone");
        }
        Ok(altered)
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

    /// Changes when this process adds to the audit trail, or hears that another has.
    pub(crate) fn watch_audit(&self) -> watch::Receiver<()> {
        self.appended.subscribe()
    }

    /// Keeps `next` unless a newer ledger is held already, and returns it.
    fn adopt(&self, next: Ledger) -> Ledger {
        self.ledger.send_if_modified(|held| {
            let newer = next.version() > held.version();
            if newer {
                held.clone_from(&next);
            }
            newer
        });
        next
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
async fn load(
    store: &Store,
    sealer: &Sealer,
    first: &str,
    held: Option<(Arc<Release>, Ledger)>,
) -> Result<(Arc<Live>, Ledger)> {
    let (mut release, ledger) = held.unzip();
    for _ in 0..ATTEMPTS {
        let mut db = store.begin().await?;
        let root = Root::lock(&mut db, sealer).await?;
        if let Some(release) = release.clone().filter(|held| held.head().digest().to_string() == root.release) {
            let ledger = Ledger::load(&mut db, sealer, &root.ledger, ledger).await?;
            return Ok((reload(&mut db, sealer, &root, release, &ledger).await?, ledger));
        }
        // Releases never change once stored, and a large one takes too long to keep other writers waiting.
        drop(db);
        release = Some(releases::load(&mut store.read().await?, first, &root, release).await?);
    }
    Err(busy())
}

async fn reload(
    db: &mut Db,
    sealer: &Sealer,
    root: &Root,
    release: Arc<Release>,
    ledger: &Ledger,
) -> Result<Arc<Live>> {
    let keys = Arc::new(Keys::load(db, sealer, root.keys_seq).await?);
    Live::load(db, sealer, root, keys, release, ledger).await
}

fn busy() -> Status {
    Status::unavailable("other processes keep changing the cluster; try again")
}
