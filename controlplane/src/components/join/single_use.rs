//! Joining with a token that works once.

use limen_identity::{Component, JoinToken, Role};
use limen_snapshot::{Grant, Join};

use super::{Basis, Redeemed, Ticket, invalid};
use crate::audit::Refusal;
use crate::cluster::Change;
use crate::components::tokens::{self, role_of};
use crate::components::{Record, kind_of};
use crate::store::sql;

/// None if `token` is not of this type.
pub(super) async fn redeem(
    change: &mut Change<'_>,
    role: Role,
    token: &JoinToken,
    known: Option<&Record>,
) -> Result<Option<Redeemed>, Refusal> {
    let Some(tokens::Stored { info, used_by, revoked, .. }) = tokens::find(change, token).await? else {
        return Ok(None);
    };
    let now = change.now.as_millisecond();
    // Once its certificate has expired it is no retry: a spent token must not be a way around `renew_grace`.
    let retrying =
        known.filter(|known| change.ledger.revocations.get(&known.component.id).is_none() && now < known.expires_ms);
    let fits = |grant: &Grant| role_of(grant) == Some(role) && matches!(grant.join, Join::Token { .. });
    let fault = match used_by {
        _ if info.kind() != kind_of(role) => format!("is for a {}", info.kind()),
        Some(id) if retrying.is_some_and(|known| known.component.id == id) => {
            let row = change.db.one::<(Vec<u8>,)>(sql!("SELECT certificate FROM components WHERE id = $1", id)).await?;
            return Ok(Some(Redeemed::Retry(row.unwrap_or_default().0)));
        }
        Some(id) => format!("was already used, by component {id}"),
        None if revoked => "was revoked".into(),
        None if now >= info.expires_ms => "has expired".into(),
        None if !change.live.policy().grant(&info.grant).is_some_and(fits) => {
            "is for a grant that policy no longer has".into()
        }
        None => {
            let ticket = Ticket { grant: info.grant, dns_names: info.dns_names, basis: Basis::SingleUse(info.name) };
            return Ok(Some(Redeemed::Ticket(ticket)));
        }
    };
    Err(invalid(&format!("token `{}` {fault}", info.name)))
}

pub(super) async fn spend(change: &mut Change<'_>, name: &str, made: &Component) -> crate::Result<()> {
    tokens::note_spent(change, name);
    change.db.run(sql!("UPDATE tokens SET used_by = $2 WHERE name = $1", name, &made.id)).await.map(drop)
}
