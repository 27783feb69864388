//! The one way to write to the database.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use limen_snapshot::Release;
use limen_trail::Head;

use super::Cluster;
use super::keys::Keys;
use super::live::{Live, Runtime};
use super::root::Root;
use crate::Result;
use crate::audit::{self, Event, Outbox};
use crate::ledger::{Anchor, Ledger};
use crate::store::{Db, News};

/// A transaction that has the cluster to itself. It happens with its audit events, or not at all.
pub(crate) struct Change<'a> {
    pub(crate) db: Db,
    /// The cluster as this change found it.
    pub(crate) live: Arc<Live>,
    /// What is put here or removed is written by the commit.
    pub(crate) ledger: Ledger,
    pub(crate) now: Timestamp,
    pub(crate) cluster: &'a Cluster,
    /// Only a recovery raises it.
    pub(crate) epoch: u64,
    /// What fleet tokens are sealed to. Whoever raises it must seal them all again.
    pub(crate) fleet_seq: u64,
    /// The same for the authorities.
    pub(super) keys_seq: u64,
    /// The id of the proxy whose word it is that a browser asked for this change, and the browser's address.
    pub(crate) console: Option<(String, Option<IpAddr>)>,
    root: Root,
    outbox: Outbox,
    anchor: Anchor,
    events: Vec<Event>,
    /// The release of the next state, if there is to be one.
    next: Option<Arc<Release>>,
}

impl<'a> Change<'a> {
    pub(super) fn new(cluster: &'a Cluster, db: Db, root: Root, live: Arc<Live>, ledger: Ledger) -> Self {
        let (fleet_seq, outbox) = (root.fleet_seq, root.outbox.clone());
        Self {
            db,
            live,
            ledger,
            now: Timestamp::now(),
            cluster,
            epoch: root.epoch,
            fleet_seq,
            keys_seq: root.keys_seq,
            console: None,
            anchor: root.ledger.clone(),
            root,
            outbox,
            events: Vec::new(),
            next: None,
        }
    }

    pub(crate) fn audit(&mut self, event: Event) {
        self.events.push(match &self.console {
            Some((proxy, client)) => {
                event.with("console_proxy_id", &**proxy).with("console_client", client.map(|ip| ip.to_string()))
            }
            None => event,
        });
    }

    /// The event that this change's first will follow.
    pub(crate) fn audit_head(&self) -> &Head {
        &self.root.audit
    }

    pub(crate) fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    /// A number above that of every login so far, as of `time`.
    pub(crate) fn next_login(&mut self, time: Timestamp) -> u64 {
        self.anchor.next_login(time)
    }

    /// Writes again each of the ledger's tables that someone has edited, and returns their names.
    pub(super) async fn repair_ledger(&mut self) -> Result<Vec<String>> {
        let sealer = &self.cluster.sealer;
        let altered = Ledger::read_unchecked(&mut self.db, sealer, 0).await?.differences(&self.anchor, sealer);
        for table in &altered {
            self.ledger.repair(&mut self.db, table).await?;
            self.audit(Event::new("database.repair").with("table", &**table));
        }
        Ok(altered)
    }

    /// Has the commit sign and push a new state.
    pub(crate) fn restate(&mut self) {
        self.next.get_or_insert_with(|| self.live.release.clone());
    }

    /// The same, if the tables or the time now make for a different one. Says whether they do.
    pub(crate) async fn restate_if_outdated(&mut self) -> Result<bool> {
        let outdated = Runtime::load(&mut self.db, &self.ledger, self.live.policy()).await? != self.live.runtime;
        if outdated {
            self.restate();
        }
        Ok(outdated)
    }

    pub(super) fn make_live(&mut self, release: Arc<Release>) {
        self.next = Some(release);
    }

    pub(crate) async fn commit(self) -> Result<()> {
        let Self { mut db, live, mut ledger, cluster, root: found, outbox, anchor, events, next, .. } = self;
        let Self { epoch, fleet_seq, keys_seq, .. } = self;
        let mut root = Root { epoch, fleet_seq, keys_seq, outbox, ledger: anchor, ..found.clone() };
        ledger.store(&mut db, &cluster.sealer, &mut root.ledger).await?;
        let milestones: Vec<_> = events.iter().filter_map(Event::milestone).collect();
        audit::append(&mut db, &mut root.audit, events).await?;
        let mut restated = None;
        if let Some(release) = next {
            root.state_seq += 1;
            (root.serial, root.release) = (release.head().manifest().serial, release.head().digest().to_string());
            let mut keys = live.keys.clone();
            if keys_seq != found.keys_seq {
                keys = Arc::new(Keys::load(&mut db, &cluster.sealer, keys_seq).await?);
            }
            restated = Some(Live::load(&mut db, &cluster.sealer, &root, keys, release, &ledger).await?);
        }
        if root != found {
            root.write(&mut db, &cluster.sealer).await?;
        }
        let decides_anew = restated.is_some() || root.ledger.version != found.ledger.version;
        let news = decides_anew.then_some(News::State).or((root.audit != found.audit).then_some(News::Audit));
        db.commit_with(news.filter(|_| cluster.is_shared())).await?;
        for (event, session) in milestones {
            tracing::info!(session, event, "audited");
        }
        cluster.adopt(ledger);
        if let Some(live) = restated {
            cluster.announce(live);
        }
        if root.audit != found.audit {
            cluster.appended.send_replace(());
        }
        Ok(())
    }
}
