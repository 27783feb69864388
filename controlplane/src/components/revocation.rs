//! Cutting components off, and forgetting those that are long gone.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Role};
use limen_schemas::wire::{Cause, Reason, RevokeRequest};
use tonic::Status;

use super::{MEMBER, Record, SELECT, tokens};
use crate::args::MAX_COMPONENT_TTL;
use crate::audit::Event;
use crate::cluster::Change;
use crate::ledger::{Ledger, Revocation};
use crate::store::{Db, sql};
use crate::{Result, people, quoted, sessions};

/// How long a component that can no longer renew may still join again as itself, and how many are forgotten at once.
const REMEMBERED: Duration = Duration::from_hours(30 * 24);
const FORGOTTEN_AT_ONCE: u64 = 1000;

/// The ways in which a component leaves the cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Severance {
    Revoked,
    /// It is out only until it joins again with a proof that its grant takes.
    CutOff,
    /// A new key took its name.
    Replaced,
}

impl Severance {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Revoked => "revoked",
            Self::CutOff => "cut_off",
            Self::Replaced => "replaced",
        }
    }
}

pub(crate) async fn revoke(mut change: Change<'_>, request: &RevokeRequest, by: &str) -> Result<()> {
    let (wanted, reason) = (&request.component, people::reason(&request.reason)?);
    // A component picks its own name, and must not be able to hide another by taking its id for one.
    let found = match Record::by_id(&mut change.db, wanted).await? {
        Some(record) => vec![record],
        None => Record::select(&mut change.db, sql!(SELECT).when("WHERE name = ?", Some(wanted))).await?,
    };
    let components = found.iter().map(|record| &record.component);
    let standing: Vec<_> = components.filter(|it| !is_revoked_for_good(&change.ledger, &it.id)).collect();
    match standing[..] {
        [] if found.is_empty() => {
            Err(Status::not_found(format!("there is no component {}; see `limen admin components`", quoted(wanted))))
        }
        [] => Err(Status::failed_precondition(format!("{} was already revoked", found[0].component))),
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
    put_revocation(change, &component.id, Severance::Revoked, change.now).await?;
    change.audit(Event::new("component.revoke").with("by", by).about(component).with("reason", reason));
    let why = Reason::new(Cause::ComponentRevoked, format!("{component} was revoked")).with_detail(reason);
    sever(change, component, &why).await
}

/// Takes a component out of the cluster as of `time`. One that is out for good stays so.
pub(crate) async fn put_revocation(change: &mut Change<'_>, id: &str, how: Severance, time: Timestamp) -> Result<()> {
    if is_revoked_for_good(&change.ledger, id) {
        return Ok(());
    }
    let update = "UPDATE components SET revoked_ms = $2, cut_off = $3, replaced = $4 WHERE id = $1
         RETURNING grant_name, workload";
    let flags = [how == Severance::CutOff, how == Severance::Replaced].map(i64::from);
    let (grant_name, workload) = change.db.one(sql!(update, id, time, flags[0], flags[1])).await?.unwrap_or_default();
    let (component, kind, revoked_ms) = (id.to_owned(), how.name().to_owned(), time.as_millisecond());
    change.ledger.revocations.put(Revocation { component, kind, revoked_ms, grant_name, workload });
    Ok(())
}

/// Lets a member that was cut off back in. It does nothing for one that is out for good.
pub(crate) fn readmit(change: &mut Change<'_>, id: &str) {
    if change.ledger.revocations.get(id).is_some_and(|it| it.kind == Severance::CutOff.name()) {
        change.ledger.revocations.remove(id);
        change.restate();
    }
}

pub(super) fn is_revoked_for_good(ledger: &Ledger, id: &str) -> bool {
    ledger.revocations.get(id).is_some_and(|it| it.kind != Severance::CutOff.name())
}

/// Ends all that went through a component which was revoked, cut off or replaced.
pub(super) async fn sever(change: &mut Change<'_>, component: &Component, why: &Reason) -> Result<()> {
    if component.role == Role::Proxy {
        // It may have kept any cookie or ticket that it saw, and those work through every proxy.
        people::voids::sign_browsers_out(change).await?;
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
    // By then no certificate that they held can be renewed.
    let grace = live.policy().grants().map(|grant| grant.renew_grace).max().unwrap_or_default();
    let horizon =
        change.now.checked_sub(grace.saturating_add(REMEMBERED + MAX_COMPONENT_TTL)).unwrap_or(Timestamp::MIN);
    let is_over = |it: &Revocation| it.kind != Severance::Revoked.name() && it.revoked_ms < horizon.as_millisecond();
    change.ledger.revocations.remove_where(is_over);
    let expired = (change.now - REMEMBERED).as_millisecond();
    change.ledger.spent_tokens.remove_where(|token| token.expires_ms < expired);
    Ok(forgotten > 0)
}

/// For a recovery `at` some time: any component that was alive at `alive_at` may hold a certificate that is now unknown.
/// This includes those that the recovery itself has just revoked.
pub(crate) async fn assume_renewals(db: &mut Db, at: Timestamp, alive_at: Timestamp) -> Result<()> {
    let update =
        "UPDATE components SET expires_ms = $1 WHERE expires_ms < $1 AND expires_ms > $2 AND (revoked_ms > $3 OR ";
    db.run(sql!(update, at + MAX_COMPONENT_TTL, alive_at, at - MAX_COMPONENT_TTL).then(MEMBER).then(")"))
        .await
        .map(drop)
}

/// The ids of the revoked components whose certificates may have lasted beyond `horizon`, in order.
pub(crate) fn revoked(ledger: &Ledger, horizon: Timestamp) -> Vec<String> {
    let since = horizon.checked_sub(MAX_COMPONENT_TTL).unwrap_or(Timestamp::MIN).as_millisecond();
    ledger.revocations.iter().filter(|it| it.revoked_ms > since).map(|it| it.component.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_state_sheds_a_revocation_once_every_certificate_from_before_it_has_expired() {
        let mut ledger = Ledger::default();
        let (component, kind, grant_name) = ("gone".to_owned(), "revoked".to_owned(), "blue".to_owned());
        ledger.revocations.put(Revocation { component, kind, revoked_ms: 1, grant_name, workload: None });
        let last_expiry = Timestamp::UNIX_EPOCH + MAX_COMPONENT_TTL;
        assert_eq!(revoked(&ledger, last_expiry), ["gone"]);
        assert!(revoked(&ledger, last_expiry + Duration::from_secs(1)).is_empty());
    }
}
