//! What a worker may do while it runs a job: get a certificate from the service CA, and say how it is going.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Fingerprint, expiry};
use limen_schemas::wire::{IssueReply, IssueRequest, JobProgress, JobStep};
use tonic::{Code, Status};

use super::Settings;
use super::desk::{Desk, terms};
use super::job::{self, Job};
use crate::api::Call;
use crate::audit::{Event, Source};
use crate::cluster::Change;
use crate::{Result, internal, quoted};

/// For one attempt. More than one certificate is for a worker that did not get the answer.
const MAX_ISSUED: u32 = 4;
const MAX_STEPS: u32 = u32::BITS;

const MAX_NAME_BYTES: usize = 64;
const MAX_DETAIL_BYTES: usize = 2048;

/// The names come from the signed release and the grant from the caller's certificate: no row has a say in either.
pub(crate) async fn issue(call: &Call, settings: Settings, request: &IssueRequest) -> Result<IssueReply> {
    let (worker, mut change) = (call.component()?, call.begin().await?);
    let (live, now) = (change.live.clone(), change.now);
    let mut job = own_job(&mut change, worker, &request.job).await?;
    let refuse = |why: &str| Err(Status::failed_precondition(format!("the job {} {why}", quoted(&request.job))));
    if job.status != job::Status::Running || job.is_due(now) {
        return refuse("is not running");
    }
    let grant = live.check_component(worker).map_err(|reason| Status::permission_denied(reason.message))?;
    let table = live.policy().rulebook().certificates.get(&job.certificate);
    let Some(table) = table.filter(|table| grant.satisfies(&table.via) && terms(&live, table) == job.terms) else {
        return refuse("is for a certificate that has since been changed or removed");
    };
    if table.acme.is_some() {
        return refuse("is for a certificate that comes by ACME, and not from the service CA");
    }
    if job.issued >= MAX_ISSUED {
        return refuse(&format!("has had {MAX_ISSUED} certificates in this attempt, which is the limit"));
    }

    let ca = &live.keys.service.signer;
    let leaf = ca.issue_server(&call.cluster.name, &table.dns_names, &request.public_key, now, settings.service_ttl);
    let leaf = leaf.map_err(|error| Status::invalid_argument(format!("the public key is not usable: {error}")))?;
    let (fingerprint, expires) = (Fingerprint::of(&leaf).to_string(), expiry(&leaf).map_err(internal)?);
    (job.issued, job.authority) = (job.issued + 1, Some(ca.fingerprint().to_string()));
    job.note("signed", Some(format!("by the service CA: {fingerprint}")), now);
    job.save(&mut change).await?;
    let event =
        job.event("job.issue").with("dns_names", table.dns_names.clone()).with("serial", live.manifest().serial);
    change.audit(event.with("fingerprint", fingerprint).with_time("expires", expires));
    change.commit().await?;
    Ok(IssueReply { chain: vec![leaf.to_vec().into(), ca.certificate().to_vec().into()] })
}

pub(crate) async fn progress(call: &Call, settings: Settings, report: &JobProgress) -> Result<()> {
    let step = Step::read(report)?;
    let taken = take_step(call, settings, report, &step).await;
    let is_stray = taken.as_ref().is_err_and(|error| matches!(error.code(), Code::NotFound | Code::FailedPrecondition));
    match step {
        Step::Rejected { reason } if is_stray => audit_stray(call, report, reason).await,
        _ => taken,
    }
}

/// A rejection that no attempt is waiting for: the job was forged or replayed, or the answer is late.
async fn audit_stray(call: &Call, report: &JobProgress, reason: String) -> Result<()> {
    let worker = call.component()?;
    let event = Event::new("job.rejected")
        .with("job", cut(&report.job, MAX_NAME_BYTES))
        .with("attempt", report.attempt)
        .with("worker", &*worker.name)
        .with("worker_id", &*worker.id)
        .with("rejection_reason", reason)
        .with("detail", cut(&report.detail, MAX_DETAIL_BYTES))
        .with("stray", true);
    call.cluster.store_refusal(Source::Known, event).await
}

async fn take_step(call: &Call, settings: Settings, report: &JobProgress, step: &Step) -> Result<()> {
    let (worker, mut change) = (call.component()?, call.begin().await?);
    let (mut job, now) = (own_job(&mut change, worker, &report.job).await?, change.now);
    let (same_attempt, bit) = (job.attempt == report.attempt, 1 << report.index);
    let is_repeat = same_attempt && job.reported & bit != 0;
    let is_new_rejection = matches!(step, Step::Rejected { reason } if job.rejection_reason.as_ref() != Some(reason));
    if is_repeat && !is_new_rejection {
        return Ok(());
    }
    if is_repeat || !same_attempt || job.status != job::Status::Running {
        let (attempt, id) = (report.attempt, quoted(&report.job));
        return Err(Status::failed_precondition(format!("attempt {attempt} of the job {id} is not running")));
    }
    job.reported |= bit;
    step.apply(&mut job, cut(&report.detail, MAX_DETAIL_BYTES), settings.job_retry, settings.job_timeout, now);
    job.save(&mut change).await?;
    if job.status != job::Status::Running {
        // A release that came meanwhile has left this job alone.
        let mut desk = Desk::of(&mut change.db, &call.cluster.sealer, worker).await?;
        desk.settle(&change.live, settings, now);
        desk.save(&mut change).await?;
    }
    change.commit().await
}

/// To a worker, another's job and a missing one look the same.
async fn own_job(change: &mut Change<'_>, worker: &Component, id: &str) -> Result<Job> {
    match Job::by_id(&mut change.db, &change.cluster.sealer, id).await {
        Ok(job) if job.worker_id == worker.id => Ok(job),
        Err(status) if status.code() != Code::NotFound => Err(status),
        _ => Err(Status::not_found(format!("{worker} has no job {}", quoted(id)))),
    }
}

/// A well-formed report.
enum Step {
    Passed(String),
    Succeeded { fingerprint: Fingerprint, expires: Timestamp },
    Failed,
    Rejected { reason: String },
}

impl Step {
    fn read(report: &JobProgress) -> Result<Self> {
        if report.index >= MAX_STEPS {
            return Err(Status::invalid_argument(format!("an attempt may report {MAX_STEPS} steps at most")));
        }
        Ok(match report.step() {
            JobStep::Unspecified => {
                return Err(Status::invalid_argument("the step is unknown; upgrade the control plane"));
            }
            JobStep::Succeeded => {
                let unreadable = |error| Status::invalid_argument(format!("what the job deployed is {error}"));
                let expires = expiry(&report.certificate).map_err(unreadable)?;
                Self::Succeeded { fingerprint: Fingerprint::of(&report.certificate), expires }
            }
            JobStep::Failed => Self::Failed,
            JobStep::Rejected if report.rejection_reason.is_empty() => {
                return Err(Status::invalid_argument("a rejection must have a reason"));
            }
            JobStep::Rejected => Self::Rejected { reason: cut(&report.rejection_reason, MAX_NAME_BYTES) },
            step => Self::Passed(step.to_string()),
        })
    }

    fn apply(&self, job: &mut Job, detail: String, retry: Duration, timeout: Duration, now: Timestamp) {
        match self {
            Self::Passed(step) => job.advance(step, Some(detail).filter(|text| !text.is_empty()), timeout, now),
            // It would be due at once, and so would each job after it.
            Self::Succeeded { expires, .. } if *expires <= now => {
                job.fail(format!("the certificate that was deployed expired at {expires}"), retry, now);
            }
            Self::Succeeded { fingerprint, expires } => job.succeed(fingerprint.to_string(), *expires, now),
            Self::Failed => job.fail(detail, retry, now),
            Self::Rejected { reason } => job.reject(reason.clone(), detail, now),
        }
    }
}

/// A worker's text is kept as it came, up to `limit`. Whatever shows it escapes it.
fn cut(text: &str, limit: usize) -> String {
    if text.len() <= limit { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(limit)]) }
}
