//! Becoming a member, and being cut off, in whichever way a component joins.
//!
//! A component that is *cut off* is treated as revoked, until it joins again with a proof that its grant takes.

use limen_identity::Component;
use limen_schemas::wire::{Cause, Reason};
use limen_snapshot::{Join, Policy};
use tonic::Status;

use super::revocation::{Severance, put_revocation, readmit, sever};
use super::{Record, SELECT};
use crate::Result;
use crate::audit::Event;
use crate::cluster::Change;
use crate::store::sql;

/// Gives a new component its name, which no other of its kind may have: a responder revokes it by that name.
///
/// It takes over from an absent namesake of its own grant, as it must when a host has lost its data folder.
pub(super) async fn take_name(change: &mut Change<'_>, joiner: &Component) -> Result<()> {
    let standing = namesakes(change, joiner).await?.into_iter().filter(|it| !it.is_revoked_for_good());
    let (ours, theirs): (Vec<_>, Vec<_>) = standing.partition(|it| it.component.grant == joiner.grant);
    if ours.is_empty() && !theirs.is_empty() {
        return Err(Status::permission_denied(format!(
            "the name `{}` belongs to a {} of another grant; pass another --name, or revoke that one",
            joiner.name, joiner.role
        )));
    }
    // The joiner tries again: only time tells a host that is gone from one that is reconnecting.
    if ours.iter().any(|it| it.recent) {
        return Err(Status::already_exists(format!(
            "{joiner} is connected with another key, or was moments ago; if that is another host, give this one its own --name"
        )));
    }
    for Record { component, .. } in ours {
        put_revocation(change, &component.id, Severance::Replaced, change.now).await?;
        change.audit(Event::new("component.replace").about(&component).with("replaced_by", &*joiner.id));
        let why = Reason::new(Cause::ComponentRevoked, format!("{component} was replaced by a new key"));
        sever(change, &component, &why).await?;
    }
    Ok(())
}

/// The others of its kind that have its name, and were not replaced.
pub(super) async fn namesakes(change: &mut Change<'_>, of: &Component) -> Result<Vec<Record>> {
    let select = sql!(SELECT, &of.name, of.role.to_string(), &of.id);
    Record::select(&mut change.db, select.then("WHERE name = $1 AND kind = $2 AND id <> $3 AND replaced = 0")).await
}

/// Notes that `joiner`, whose row exists, has shown a good proof. If it was cut off, it is no longer.
pub(super) async fn admit(change: &mut Change<'_>, joiner: &Component) -> Result<()> {
    let update = "UPDATE components SET revoked_ms = NULL, cut_off = 0, seen_ms = $2 WHERE id = $1";
    change.db.run(sql!(update, &joiner.id, change.now)).await?;
    readmit(change, &joiner.id);
    Ok(())
}

pub(super) async fn cut_off(change: &mut Change<'_>, member: &Component) -> Result<()> {
    if change.ledger.revocations.get(&member.id).is_some() {
        return Ok(());
    }
    put_revocation(change, &member.id, Severance::CutOff, change.now).await?;
    change.audit(Event::new("component.cut_off").about(member));
    let why = why_cut_off(member, change.live.policy()).unwrap_or_default();
    sever(change, member, &Reason::new(Cause::ComponentRevoked, why)).await
}

/// What `member` is told if it is cut off. There is nothing to tell if it joined in a way that only a revocation ends.
pub(super) fn why_cut_off(member: &Component, policy: &Policy) -> Option<String> {
    match policy.grant(&member.grant)?.join {
        Join::Fleet { .. } => Some(format!("{member} is cut off: it holds no valid token of its fleet")),
        Join::Oidc { .. } | Join::AwsIam { .. } => {
            Some(format!("{member} is cut off: grant `{}` no longer admits what it joined with", member.grant))
        }
        Join::Token { .. } | Join::Static => None,
    }
}
