//! What follows a failure, a silence or a rejection, and the bounds on what is kept.

use tonic::Code;

use super::*;
use crate::plane::{OWNER, assert_refused, eventually};

on_both_databases!(
    a_job_fails_after_five_attempts_until_it_is_rerun,
    an_attempt_ends_when_its_worker_restarts_or_falls_silent,
    a_rejection_is_kept_everywhere_and_waits_for_a_change,
    the_rejection_of_a_replayed_or_forged_job_is_audited_and_leaves_the_real_one_alone,
    a_bad_report_is_refused_and_what_is_kept_is_bounded,
);

async fn a_job_fails_after_five_attempts_until_it_is_rerun(plane: Plane) {
    let (plane, db) = plane.with_orders(&["--job-retry", "20ms"]).await;
    let mut ids = Vec::new();
    for attempt in 1..=5 {
        let job = db.take().await;
        assert_eq!(job.attempt, attempt);
        let failure = JobProgress { detail: format!("failure {attempt}"), ..step(&job, 0, JobStep::Failed) };
        for _ in 0..2 {
            db.send(failure.clone()).await.unwrap();
        }
        ids.push(job.id);
    }
    ids.dedup();
    let [id] = &ids[..] else { panic!("a retry made a new job") };
    let failed = plane.job(id).await;
    assert_eq!((&*failed.status, failed.detail()), ("failed", "failure 5"));
    assert_eq!(failed.next_ms() - failed.updated_ms(), 86_400_000);
    assert_eq!(plane.audited("job.failed", "retrying").await, [true, true, true, true, false]);
    let waits = failed.timeline[2..].chunks_exact(2).map(|pair| pair[1].time_ms - pair[0].time_ms);
    assert!(waits.zip([20, 40, 80, 160]).all(|(wait, least)| wait >= least), "{failed:?}");

    let (again, rerun) = tokio::join!(db.take(), plane.rerun(id));
    rerun.unwrap();
    assert_eq!((&again.id, again.attempt), (id, 6));
    let late = JobProgress { attempt: 5, ..step(&again, 1, JobStep::Failed) };
    assert_refused(db.send(late).await, Code::FailedPrecondition, "attempt 5 of the job");
    db.send(step(&again, 0, JobStep::Failed)).await.unwrap();
    assert_eq!(plane.job(id).await.status, "retrying");
    assert_eq!(plane.audited("job.rerun", "by").await, [OWNER]);
}

async fn an_attempt_ends_when_its_worker_restarts_or_falls_silent(plane: Plane) {
    let (mut plane, db) = plane.with_orders(&[]).await;
    let (lost, job) = (db.take().await, db.take().await);
    assert_eq!((&lost.id, job.attempt), (&job.id, 2));
    assert_refused(db.send(step(&lost, 0, JobStep::Accepted)).await, Code::FailedPrecondition, "is not running");

    // An attempt outlives the control plane that began it.
    plane.start(&["--job-timeout", "1s"]).await.unwrap();
    eventually(async || db.send(step(&job, 0, JobStep::Accepted)).await.ok()).await;
    let status = async || plane.certificates().show_job(JobRequest { job: job.id.clone() }).await.ok();
    eventually(async || status().await.filter(|job| job.get_ref().status == "retrying")).await;
    let details = ["the worker was restarted, or never got the job", "the worker said nothing for 1s"];
    assert_eq!(plane.audited("job.failed", "detail").await, details);
    assert_refused(db.issue(&job).await, Code::FailedPrecondition, "is not running");
    assert_refused(db.send(step(&job, 1, JobStep::Deployed)).await, Code::FailedPrecondition, "is not running");
}

async fn a_rejection_is_kept_everywhere_and_waits_for_a_change(plane: Plane) {
    let (mut plane, mut db) = plane.with_orders(&["--job-retry", "1ms"]).await;
    let (reason, detail) = ("path_not_allowlisted", "`/tls\0\x1b[2J\u{202e}` is not in `allowed_paths`");
    let reject = |job: &Job| JobProgress {
        rejection_reason: reason.into(),
        detail: detail.into(),
        ..step(job, 0, JobStep::Rejected)
    };
    let first = db.take().await;
    db.send(reject(&first)).await.unwrap();
    let (listed, shown) = (plane.jobs(false).await.remove(0), plane.job(&first.id).await);
    let (entry, event) = (shown.timeline.last().unwrap(), &plane.events("job.rejected").await[0]);
    assert_eq!((&*listed.status, listed.next_ms, &*entry.step), ("rejected", None, "rejected"));
    assert_eq!(
        [listed.rejection_reason(), entry.rejection_reason(), event["rejection_reason"].as_str().unwrap()],
        [reason; 3]
    );
    assert_eq!([listed.detail(), entry.detail(), event["detail"].as_str().unwrap()], [detail; 3]);

    let (rerun, _) = tokio::join!(db.take(), plane.rerun(&first.id));
    db.send(reject(&rerun)).await.unwrap();
    assert_eq!(steps(&plane.job(&first.id).await), "queued dispatched rejected rerun dispatched rejected");

    db.offer.commands.push("another".into());
    let offered = db.take().await;
    db.send(reject(&offered)).await.unwrap();
    plane.apply(&with(&ORDERS.replace("/tls/", "/ssl/"))).await;
    let changed = db.take().await;
    let all: Vec<_> = plane.jobs(true).await.into_iter().map(|job| (job.id, job.status)).collect();
    assert_eq!(all, [(changed.id, "running".into()), (offered.id, "rejected".into()), (first.id, "rejected".into())]);
}

async fn the_rejection_of_a_replayed_or_forged_job_is_audited_and_leaves_the_real_one_alone(plane: Plane) {
    let (plane, db) = plane.with_orders(&[]).await;
    let reject =
        |job: &Job, reason: &str| JobProgress { rejection_reason: reason.into(), ..step(job, 0, JobStep::Rejected) };
    let (earlier, job) = (db.take().await, db.take().await);
    let forged = Job { id: "made-up".into(), ..job.clone() };
    for (job, reason) in [
        (&job, "path_not_allowlisted"),
        (&job, "path_not_allowlisted"),
        (&job, "job_replayed"),
        (&earlier, "job_replayed"),
        (&forged, "job_not_authentic"),
    ] {
        db.send(reject(job, reason)).await.unwrap();
    }
    let reasons = ["path_not_allowlisted", "job_replayed", "job_replayed", "job_not_authentic"];
    assert_eq!(plane.audited("job.rejected", "rejection_reason").await, reasons);
    assert_eq!(plane.audited("job.rejected", "attempt").await, [2, 2, 1, 2]);
    assert_eq!(plane.job(&job.id).await.rejection_reason(), reasons[0]);
}

async fn a_bad_report_is_refused_and_what_is_kept_is_bounded(plane: Plane) {
    let (plane, mut db) = plane.with_orders(&["--job-retry", "1ms"]).await;
    let job = db.take().await;
    for (report, words) in [
        (step(&job, 32, JobStep::Accepted), "32 steps at most"),
        (JobProgress { step: 99, ..step(&job, 0, JobStep::Accepted) }, "the step is unknown"),
        (step(&job, 0, JobStep::Succeeded), "not a valid X.509 certificate"),
        (step(&job, 0, JobStep::Rejected), "must have a reason"),
    ] {
        assert_refused(db.send(report).await, Code::InvalidArgument, words);
    }
    let other = Host::new(plane.enroll("blue", "other").await);
    assert_refused(other.send(step(&job, 0, JobStep::Failed)).await, Code::NotFound, "has no job");
    assert_eq!(steps(&plane.job(&job.id).await), "queued dispatched");

    let long_ago = jiff::Timestamp::UNIX_EPOCH + std::time::Duration::from_hours(1);
    let certificate = Authority::generate("elsewhere", "old", long_ago).unwrap().certificate().to_vec().into();
    db.send(JobProgress { certificate, ..step(&job, 0, JobStep::Succeeded) }).await.unwrap();
    assert!(plane.job(&job.id).await.detail().starts_with("the certificate that was deployed expired at 1979"));

    for _ in 0..2 {
        let job = db.take().await;
        for index in 0..31 {
            db.send(step(&job, index, JobStep::Reloaded)).await.unwrap();
        }
        db.send(JobProgress { detail: "é".repeat(50_000), ..step(&job, 31, JobStep::Failed) }).await.unwrap();
    }
    let long = plane.job(&job.id).await;
    assert_eq!((long.timeline.len(), long.detail()), (64, &*format!("{}…", "é".repeat(1024))));
    assert_eq!(long.timeline[63].detail, long.detail);

    let mut ids = Vec::new();
    for round in 0..13 {
        db.offer.dns_providers = vec![round.to_string()];
        let job = db.take().await;
        db.send(JobProgress { rejection_reason: "x".repeat(1000), ..step(&job, 0, JobStep::Rejected) }).await.unwrap();
        ids.insert(0, job.id);
    }
    let kept = plane.jobs(true).await;
    assert_eq!(kept.iter().map(|job| job.id.clone()).collect::<Vec<_>>(), ids[..11]);
    assert_eq!(kept[0].rejection_reason(), format!("{}…", "x".repeat(64)));
}
