//! Desks and jobs in the database.
//!
//! A job is believed only with its tag, so no edit makes one up or gives it to another worker. Deleting a row, or
//! putting an old one back, only moves a renewal that the release asks for. An offer needs no tag: a worker repeats its
//! own in every request, and only that one gets it a job.

use std::collections::BTreeMap;
use std::mem::take;

use jiff::Timestamp;
use limen_identity::{Component, Role};
use limen_schemas::wire::Offer;
use prost::Message;
use tonic::Status;

use super::desk::Desk;
use super::job::{Entry, Job};
use crate::audit::Event;
use crate::cluster::{Change, Sealer};
use crate::store::{Db, Statement, sql};
use crate::{Result, internal, quoted};

/// The latest entries that a timeline keeps.
const TIMELINE: usize = 64;

/// The latest jobs that are kept besides the current ones: of one certificate on one worker, and in all.
const HISTORY_EACH: u64 = 10;
const HISTORY: u64 = 10_000;

const JOBS: &str = "SELECT record, tag FROM jobs ";
const WORKERS: &str = "SELECT c.id, c.name, c.grant_name, c.expires_ms, c.revoked_ms, o.offer FROM ";
type WorkerRow = (String, String, String, i64, Option<i64>, Option<Vec<u8>>);

impl Desk {
    /// The desk of a worker that is calling. Its grant is the one in its certificate, which no edit can change.
    pub(super) async fn of(db: &mut Db, sealer: &Sealer, worker: &Component) -> Result<Self> {
        Ok(Self { worker: worker.clone(), expires: Some(Timestamp::MAX), ..Self::by_id(db, sealer, &worker.id).await? })
    }

    pub(super) async fn by_id(db: &mut Db, sealer: &Sealer, id: &str) -> Result<Self> {
        let select = sql!(WORKERS, id).then("components c LEFT JOIN offers o ON o.worker = c.id WHERE c.id = $1");
        let desk = db.one(select).await?.map_or_else(|| Self::forgotten(id), Self::from_row);
        let jobs = jobs(db, sealer, sql!(JOBS, id).then("WHERE worker = $1 AND is_current = 1 ORDER BY id")).await?;
        Ok(Self { jobs: jobs.into_iter().filter(|job| job.current && job.worker_id == id).collect(), ..desk })
    }

    /// Those that have an offer or a job.
    pub(super) async fn all(db: &mut Db, sealer: &Sealer) -> Result<Vec<Self>> {
        let rows = db.all(sql!(WORKERS).then("offers o JOIN components c ON c.id = o.worker")).await?;
        let mut desks: BTreeMap<_, _> =
            rows.into_iter().map(Self::from_row).map(|it| (it.worker.id.clone(), it)).collect();
        for job in current(db, sealer, None).await? {
            desks.entry(job.worker_id.clone()).or_insert_with_key(|id| Self::forgotten(id)).jobs.push(job);
        }
        Ok(desks.into_values().collect())
    }

    /// Those of all workers that are not revoked, by name, without their jobs.
    pub(super) async fn offers(db: &mut Db) -> Result<Vec<Self>> {
        let select = sql!(WORKERS).then("components c LEFT JOIN offers o ON o.worker = c.id ");
        let rows =
            db.all(select.then("WHERE c.kind = 'worker' AND c.revoked_ms IS NULL ORDER BY c.name, c.id")).await?;
        Ok(rows.into_iter().map(Self::from_row).collect())
    }

    pub(super) async fn save(&mut self, change: &mut Change<'_>) -> Result<()> {
        if take(&mut self.offer_changed) {
            save_offer(change, &self.worker, &self.offer).await?;
        }
        for job in &mut self.jobs {
            job.save(change).await?;
        }
        Ok(())
    }

    fn from_row((id, name, grant, expires_ms, revoked_ms, offer): WorkerRow) -> Self {
        Self {
            worker: Component { role: Role::Worker, id, name, grant },
            expires: Timestamp::from_millisecond(expires_ms).ok().filter(|_| revoked_ms.is_none()),
            offer: Offer::decode(&offer.unwrap_or_default()[..]).unwrap_or_default(),
            offer_changed: false,
            jobs: Vec::new(),
        }
    }

    fn forgotten(id: &str) -> Self {
        Self { expires: None, ..Self::from_row((id.to_owned(), String::new(), String::new(), 0, None, None)) }
    }
}

async fn save_offer(change: &mut Change<'_>, worker: &Component, offer: &Offer) -> Result<()> {
    change.db.run(sql!("DELETE FROM offers WHERE worker = $1", &worker.id)).await?;
    if *offer != Offer::default() {
        change.db.run(sql!("INSERT INTO offers VALUES ($1, $2)", &worker.id, offer.encode_to_vec())).await?;
    }
    let Offer { certificate_targets, commands, dns_providers } = offer.clone();
    let event = Event::new("job.offer").with("worker", &*worker.name).with("worker_id", &*worker.id);
    let event = event.with("certificate_targets", certificate_targets).with("commands", commands);
    change.audit(event.with("dns_providers", dns_providers));
    Ok(())
}

impl Job {
    pub(super) async fn by_id(db: &mut Db, sealer: &Sealer, id: &str) -> Result<Self> {
        let missing = || Status::not_found(format!("there is no job {}; see `limen admin jobs --all`", quoted(id)));
        let row = db.one(sql!(JOBS, id).then("WHERE id = $1")).await?.ok_or_else(missing)?;
        open(sealer, row).filter(|job| job.id == id).ok_or_else(|| {
            Status::failed_precondition(format!(
                "the job {} does not match its tag: the database was altered",
                quoted(id)
            ))
        })
    }

    pub(super) async fn timeline(&self, db: &mut Db) -> Result<Vec<Entry>> {
        let row = db.one::<(String,)>(sql!("SELECT timeline FROM jobs WHERE id = $1", &self.id)).await?;
        Ok(row.and_then(|(json,)| serde_json::from_str(&json).ok()).unwrap_or_default())
    }

    pub(super) async fn save(&mut self, change: &mut Change<'_>) -> Result<()> {
        let unsaved = take(&mut self.unsaved);
        if unsaved.entries.is_empty() {
            return Ok(());
        }
        change.db.prolong();
        let mut timeline = self.timeline(&mut change.db).await?;
        if timeline.is_empty() {
            // A row that fails its tag is on no desk, and so could be retired by none.
            let retire = "UPDATE jobs SET is_current = 0, wake_ms = NULL WHERE worker = $1 AND certificate = $2";
            change.db.run(sql!(retire, &self.worker_id, &self.certificate)).await?;
        }
        timeline.extend(unsaved.entries);
        let timeline = serde_json::to_string(&timeline[timeline.len().saturating_sub(TIMELINE)..]).map_err(internal)?;
        let record = serde_json::to_string(self).map_err(internal)?;
        let upsert = sql!(
            "INSERT INTO jobs VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (id) DO UPDATE
             SET is_current = $5, wake_ms = $6, record = $7, tag = $8, timeline = $9",
            &self.id,
            &self.certificate,
            &self.worker_id,
            self.created_ms,
            i64::from(self.current),
            self.next_ms.filter(|_| !self.is_waiting()),
            &record,
            change.cluster.sealer.tag(&["job", &record]),
            timeline,
        );
        change.db.run(upsert).await?;
        unsaved.events.into_iter().for_each(|event| change.audit(event));
        if self.current { Ok(()) } else { self.prune(&mut change.db).await }
    }

    async fn prune(&self, db: &mut Db) -> Result<()> {
        let own = "DELETE FROM jobs WHERE worker = $1 AND certificate = $2 AND is_current = 0 AND id NOT IN (SELECT id
             FROM jobs WHERE worker = $1 AND certificate = $2 AND is_current = 0 ORDER BY created_ms DESC LIMIT $3)";
        db.run(sql!(own, &self.worker_id, &self.certificate, HISTORY_EACH)).await?;
        let all = "DELETE FROM jobs WHERE is_current = 0 AND created_ms <= (SELECT created_ms
             FROM jobs WHERE is_current = 0 ORDER BY created_ms DESC LIMIT 1 OFFSET $1)";
        db.run(sql!(all, HISTORY)).await.map(drop)
    }
}

pub(super) async fn current(db: &mut Db, sealer: &Sealer, certificate: Option<&str>) -> Result<Vec<Job>> {
    let select = sql!(JOBS).then("WHERE is_current = 1").when(" AND certificate = ?", certificate);
    Ok(jobs(db, sealer, select).await?.into_iter().filter(|job| job.current).collect())
}

/// Newest first.
pub(super) async fn history(db: &mut Db, sealer: &Sealer, certificate: Option<&str>) -> Result<Vec<Job>> {
    let select = sql!(JOBS).then("WHERE is_current = 0").when(" AND certificate = ?", certificate);
    jobs(db, sealer, select.then(" ORDER BY created_ms DESC, id")).await
}

/// Whether an attempt has timed out, or a certificate is due, and no desk has been settled since.
pub(super) async fn any_overdue(db: &mut Db, now: Timestamp) -> Result<bool> {
    Ok(db.one::<(String,)>(sql!("SELECT id FROM jobs WHERE wake_ms <= $1 LIMIT 1", now)).await?.is_some())
}

async fn jobs(db: &mut Db, sealer: &Sealer, select: Statement) -> Result<Vec<Job>> {
    db.prolong();
    Ok(db.all(select).await?.into_iter().filter_map(|row| open(sealer, row)).collect())
}

fn open(sealer: &Sealer, (record, tag): (String, Vec<u8>)) -> Option<Job> {
    sealer.made(&tag, &["job", &record]).then(|| serde_json::from_str(&record).ok())?
}
