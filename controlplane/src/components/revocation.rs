//! Cutting components off, and forgetting those that are long gone.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Role};
use limen_schemas::wire::{Cause, Reason, RevokeRequest};
use tonic::Status;

use super::{MEMBER, Record, SELECT, ids, tokens};
use crate::args::MAX_COMPONENT_TTL;
use crate::audit::Event;
use crate::cluster::Change;
use crate::store::{Db, sql};
use crate::{Result, people, quoted, sessions};

/// How long a component that can no longer renew may still join again as itself, and how many are forgotten at once.
const REMEMBERED: Duration = Duration::from_hours(30 * 24);
const FORGOTTEN_AT_ONCE: u64 = 1000;

/// Revoking twice changes nothing.
pub(crate) async fn revoke(mut change: Change<'_>, request: &RevokeRequest, by: &str) -> Result<()> {
    let (wanted, reason) = (&request.component, people::reason(&request.reason)?);
    // A component picks its own name, and must not be able to hide another by taking its id for one.
    let found = match Record::by_id(&mut change.db, wanted).await? {
        Some(record) => vec![record],
        None => Record::select(&mut change.db, sql!(SELECT).when("WHERE name = ?", Some(wanted))).await?,
    };
    let standing: Vec<_> = found.iter().filter(|record| !record.is_revoked_for_good()).map(|r| &r.component).collect();
    match standing[..] {
        [] if found.is_empty() => {
            Err(Status::not_found(format!("there is no component {}; see `limen admin components`", quoted(wanted))))
        }
        [] => Ok(()),
        [component] => {
            revoke_one(&mut change, component, by, reason).await?;
            change.commit().await
        }
        _ => {
            let ids: Vec<_> = standing.iter().take(10).map(|component| component.id.as_str()).collect();
            let (count, name, ids) = (standing.len(), quoted(wanted), ids.join(", "));
            Err(Status::failed_precondition(format!("{count} components are named {name}; give an id: {ids}")))
        }
    }
}

/// Revokes all that joined through `grant`, and all that still could.
pub(crate) async fn retire(change: &mut Change<'_>, grant: &str, by: &str, reason: &str) -> Result<()> {
    let select = sql!(SELECT).when("WHERE grant_name = ? AND ", Some(grant)).then(MEMBER);
    for record in Record::select(&mut change.db, select).await? {
        change.db.prolong();
        revoke_one(change, &record.component, by, reason).await?;
    }
    tokens::revoke_all(change, grant, by, reason).await
}

async fn revoke_one(change: &mut Change<'_>, component: &Component, by: &str, reason: &str) -> Result<()> {
    change
        .db
        .run(sql!("UPDATE components SET revoked_ms = $2, cut_off = 0 WHERE id = $1", &component.id, change.now))
        .await?;
    change.audit(Event::new("component.revoke").with("by", by).about(component).with("reason", reason));
    let why = Reason::new(Cause::ComponentRevoked, format!("{component} was revoked")).with_detail(reason);
    sever(change, component, &why).await
}

/// Ends all that went through a component which was revoked, cut off or replaced.
pub(super) async fn sever(change: &mut Change<'_>, component: &Component, why: &Reason) -> Result<()> {
    if component.role == Role::Proxy {
        // It may have kept any cookie or ticket that it saw, and those work through every proxy.
        people::sign_browsers_out(&mut change.db).await?;
    }
    change.restate();
    sessions::end_all(change, &component.id, why).await
}

/// Deletes those that are long gone, and says whether there were any. A revocation stays, since it holds against a key,
/// a name or a workload.
pub(crate) async fn forget(change: &mut Change<'_>) -> Result<bool> {
    let delete = "DELETE FROM components WHERE id IN (SELECT id FROM components
         WHERE grant_name = $1 AND expires_ms < $2 AND (revoked_ms IS NULL OR cut_off = 1 OR replaced = 1) LIMIT $3)";
    let (live, mut forgotten) = (change.live.clone(), 0);
    for grant in live.policy().grants() {
        let kept = grant.renew_grace.max(live.lease()).saturating_add(REMEMBERED);
        let horizon = change.now.checked_sub(kept).unwrap_or(Timestamp::MIN);
        change.db.prolong();
        forgotten += change.db.run(sql!(delete, &grant.name, horizon, FORGOTTEN_AT_ONCE - forgotten)).await?;
    }
    Ok(forgotten > 0)
}

/// For a recovery `at` some time: any component that was alive at `alive_at` may hold a certificate that is now unknown,
/// and its revocation must outlast that. This includes those that the recovery itself has just revoked.
pub(crate) async fn assume_renewals(db: &mut Db, at: Timestamp, alive_at: Timestamp) -> Result<()> {
    let update =
        "UPDATE components SET expires_ms = $1 WHERE expires_ms < $1 AND expires_ms > $2 AND (revoked_ms > $3 OR ";
    db.run(sql!(update, at + MAX_COMPONENT_TTL, alive_at, at - MAX_COMPONENT_TTL).then(MEMBER).then(")"))
        .await
        .map(drop)
}

/// The revoked components whose certificates lasted beyond `horizon`.
pub(crate) async fn revoked(db: &mut Db, horizon: Timestamp) -> Result<Vec<String>> {
    ids(db, sql!("SELECT id FROM components WHERE revoked_ms IS NOT NULL AND expires_ms > $1", horizon)).await
}
