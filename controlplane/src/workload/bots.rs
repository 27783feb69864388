//! Bots: logging one in, and voiding its logins when its grant changes.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use limen_identity::User;
use limen_schemas::wire::{BotLoginRequest, Credentials};
use limen_snapshot::{GrantKind, Policy};
use limen_tunnel::ends_logins;

use super::{Attestor, told};
use crate::api::Call;
use crate::audit::{Event, Refusal, Source};
use crate::cluster::Change;
use crate::store::{Db, sql};
use crate::{Result, login, people};

const LOGIN_TTL: Duration = Duration::from_mins(15);

pub(crate) async fn log_in(attestor: &Attestor, call: &Call, request: BotLoginRequest) -> Result<Credentials> {
    let Refusal { told, truth } = match admit(attestor, call, &request).await {
        Ok(credentials) => return Ok(credentials),
        Err(refusal) => refusal,
    };
    if truth.is_some() || told.code() != tonic::Code::Unavailable {
        let bot = User::Bot { grant: request.attestation.unwrap_or_default().grant };
        let event = Event::new("login.refused").with("user", bot.to_string());
        let event = event.with("reason", truth.as_deref().unwrap_or(told.message()));
        call.cluster.refuse(Source::Stranger, call.peer.note(event)).await;
    }
    Err(told)
}

async fn admit(attestor: &Attestor, call: &Call, request: &BotLoginRequest) -> Result<Credentials, Refusal> {
    let keys = login::keys(call, &request.ssh_public_key)?;
    let attestation = request.attestation.as_ref().ok_or_else(|| told("there is no proof"))?;
    let attested = attestor.verify(call, GrantKind::Bot, attestation).await?;
    let (grant, bot) = (&attested.grant, User::Bot { grant: attested.grant.name.clone() });

    let _turn = attestor.logins.take().await?;
    let mut change = call.begin().await?;
    attested.spend(&mut change).await?;
    let ttl = ttl(&mut change, &grant.name).await?;
    let issued = people::certify(&mut change, bot.clone(), &keys, ttl).await?;
    note_login(&mut change.db, &grant.name, issued.tls.expires).await?;

    let event = Event::new("user.login").with("user", bot.to_string());
    change.audit(call.peer.note(attested.describe(event).with_time("expires", issued.tls.expires)));
    let credentials = issued.credentials(&change.live)?;
    change.commit().await?;
    Ok(credentials)
}

/// Void logins are known by their expiry, so a new one must outlast them: but no row may stretch it past its limit.
async fn ttl(change: &mut Change<'_>, grant: &str) -> Result<Duration, Refusal> {
    let void = change.db.one::<(i64,)>(sql!("SELECT void_through_ms FROM bots WHERE grant_name = $1", grant));
    // A certificate's life is counted from the whole second.
    let void_for = void.await?.unwrap_or_default().0.saturating_sub(change.now.as_second() * 1000);
    let shortest = Duration::from_millis(void_for.try_into().unwrap_or(0)) + Duration::from_secs(1);
    let usual = LOGIN_TTL.min(change.live.policy().sessions().login_ttl);
    match shortest.checked_sub(usual + people::LEEWAY) {
        None => Ok(usual.max(shortest)),
        Some(wait) => Err(told(format!(
            "bot:{grant} has void logins that a new one cannot yet outlast; try again in {} s",
            wait.as_secs() + 1
        ))),
    }
}

/// A login names only its grant, so without this one from before a change would get all that the new grant's do.
pub(crate) async fn void_logins(change: &mut Change<'_>, next: &Policy, by: &str) -> Result<()> {
    let live = change.live.clone();
    for grant in live.policy().grants().filter(|grant| ends_logins(next, grant)) {
        let void = "UPDATE bots SET void_through_ms = logins_expire_ms WHERE grant_name = $1 AND logins_expire_ms > $2";
        change.db.prolong();
        if change.db.run(sql!(void, &grant.name, change.now - limen_identity::SKEW)).await? > 0 {
            change.audit(Event::new("login.void").with("user", format!("bot:{}", grant.name)).with("by", by));
        }
    }
    Ok(())
}

/// After a restore, which may have lost both a login and the change that voided it.
pub(crate) async fn void_all(change: &mut Change<'_>) -> Result<()> {
    let live = change.live.clone();
    let latest = change.now + LOGIN_TTL.min(live.policy().sessions().login_ttl);
    for grant in live.policy().grants().filter(|grant| grant.kind == GrantKind::Bot) {
        change.db.prolong();
        note_login(&mut change.db, &grant.name, latest).await?;
    }
    change.db.run(sql!("UPDATE bots SET void_through_ms = logins_expire_ms")).await.map(drop)
}

pub(crate) async fn note_login(db: &mut Db, grant: &str, expires: Timestamp) -> Result<()> {
    let upsert = "INSERT INTO bots VALUES ($1, $2, 0) ON CONFLICT (grant_name) DO UPDATE
         SET logins_expire_ms = $2 WHERE bots.logins_expire_ms < $2";
    db.run(sql!(upsert, grant, expires)).await.map(drop)
}

/// For each grant with void logins that lasted beyond `horizon`, the expiry of the last.
pub(crate) async fn void(db: &mut Db, horizon: Timestamp) -> Result<BTreeMap<String, i64>> {
    let select = sql!("SELECT grant_name, void_through_ms FROM bots WHERE void_through_ms > $1", horizon);
    Ok(db.all::<(String, i64)>(select).await?.into_iter().collect())
}
