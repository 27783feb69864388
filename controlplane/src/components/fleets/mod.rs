//! Fleet tokens: one for each `fleet` grant, named after it, and shared by all its members.
//!
//! A fleet's tokens are numbered, and the numbers never start again. A member's row has the number of the token that
//! it last showed, and it stays a member for as long as that token is good.

pub(crate) mod members;
mod rotate;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Fingerprint, JoinToken};
use limen_schemas::wire::{Token, TokenInfo};
use limen_snapshot::{Grant, Join};
use serde::{Deserialize, Serialize};
use tonic::Status;
use zeroize::Zeroizing;

pub(crate) use self::rotate::{confirm, rotate};
use crate::audit::Event;
use crate::cluster::{Change, Live, Sealer};
use crate::store::{Db, Statement, sql};
use crate::{Result, internal};

pub(crate) const FLEET: &str = "fleet";

const SELECT: &str = "SELECT grant_name, terms, sealed FROM fleet_tokens ";

/// By the name of the grant.
pub(crate) type Fleets = BTreeMap<String, Fleet>;

#[derive(Clone)]
pub(crate) struct Fleet {
    name: String,
    terms: Terms,
    token: JoinToken,
    old_token: Option<JoinToken>,
}

/// Stored in the clear, but the tokens unseal only beside the very text that they were sealed with.
#[derive(Clone, Serialize, Deserialize)]
struct Terms {
    kind: i32,
    dns_names: Vec<String>,
    created_by: String,
    current: Life,
    old: Option<Life>,
    revoked: bool,
    /// How long the fleet's first token was made to last. A rotation's `--duration` holds for that rotation alone.
    #[serde(default)]
    lifetime_ms: Option<u64>,
    /// The last rotation, until whoever asked for it says that they got the answer.
    unconfirmed: Option<Asked>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Asked {
    by: String,
    duration_ms: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Life {
    number: u64,
    made_ms: i64,
    until_ms: i64,
    /// When those who hold it are cut off. With little or no overlap that is later, so that they can take the next.
    held_until_ms: i64,
}

impl Life {
    fn new(number: u64, made: Timestamp, until_ms: i64) -> Self {
        Self { number, made_ms: made.as_millisecond(), until_ms, held_until_ms: until_ms }
    }

    fn length_ms(&self) -> u64 {
        self.until_ms.abs_diff(self.made_ms)
    }

    pub(super) fn works(&self, at: Timestamp) -> bool {
        at.as_millisecond() < self.until_ms
    }

    fn keeps_members(&self, at: Timestamp) -> bool {
        at.as_millisecond() < self.held_until_ms
    }
}

impl Fleet {
    pub(crate) async fn load_all(db: &mut Db, sealer: &Sealer, seq: u64) -> Result<Fleets> {
        Self::select(db, sealer, seq, sql!(SELECT)).await
    }

    async fn load(change: &mut Change<'_>, name: &str) -> Result<Option<Self>> {
        let select = sql!(SELECT).when("WHERE grant_name = ?", Some(name));
        Ok(Self::select(&mut change.db, &change.cluster.sealer, change.fleet_seq, select).await?.remove(name))
    }

    async fn named(change: &mut Change<'_>, name: &str) -> Result<Self> {
        // The name is not repeated: the likeliest mistake is to give the token itself.
        let missing = "no fleet token has that name; see `limen admin token list`, or make one with `token create`";
        Self::load(change, name).await?.filter(|fleet| !fleet.terms.revoked).ok_or_else(|| Status::not_found(missing))
    }

    /// A row that the control plane did not write as it stands is no token.
    async fn select(db: &mut Db, sealer: &Sealer, seq: u64, select: Statement) -> Result<Fleets> {
        let open = |(name, terms, sealed): (String, String, Vec<u8>)| {
            let Some(secrets) = sealer.unseal(&[FLEET, &name, &terms, &seq.to_string()], &sealed) else {
                tracing::error!(grant = name, "a fleet token was altered in the database; create another");
                return None;
            };
            let mut tokens = str::from_utf8(&secrets).ok()?.lines().map(JoinToken::new);
            let (terms, token) = (serde_json::from_str(&terms).ok()?, tokens.next()?);
            Some((name.clone(), Self { name, terms, token, old_token: tokens.next() }))
        };
        Ok(db.all(select).await?.into_iter().filter_map(open).collect())
    }

    /// Seals every fleet's row to a new number, so that an earlier row cannot be put back to revive its token.
    async fn save(&self, change: &mut Change<'_>) -> Result<()> {
        let mut others = Self::load_all(&mut change.db, &change.cluster.sealer, change.fleet_seq).await?;
        others.remove(&self.name);
        change.fleet_seq += 1;
        for fleet in others.values() {
            change.db.prolong();
            fleet.write(change).await?;
        }
        self.write(change).await
    }

    async fn write(&self, change: &mut Change<'_>) -> Result<()> {
        let terms = serde_json::to_string(&self.terms).map_err(internal)?;
        let old = self.old_token.as_ref().map_or("", JoinToken::reveal);
        let secrets = Zeroizing::new([self.token.reveal(), old].join("\n"));
        let seq = change.fleet_seq.to_string();
        let sealed = change.cluster.sealer.seal(&[FLEET, &self.name, &terms, &seq], secrets.as_bytes())?;
        let upsert = "INSERT INTO fleet_tokens (grant_name, terms, sealed) VALUES ($1, $2, $3)
             ON CONFLICT (grant_name) DO UPDATE SET terms = $2, sealed = $3";
        change.db.run(sql!(upsert, &self.name, terms, sealed)).await.map(drop)
    }

    /// The life of the token with this hash, if it is this fleet's newest or the one before.
    pub(super) fn life_of(&self, hash: &str) -> Option<Life> {
        let old = self.old_token.as_ref().zip(self.terms.old);
        let mut tokens = [(&self.token, self.terms.current)].into_iter().chain(old);
        tokens.find(|(token, _)| token.hash().to_string() == hash).map(|(_, life)| life)
    }

    /// The token to push to a member that holds the one with this hash, on a stream that opened at `since`.
    pub(super) fn successor(&self, hash: &str, since: Timestamp, now: Timestamp) -> Option<&JoinToken> {
        let (held, current) = (self.life_of(hash)?, self.terms.current);
        let entitled = held.works(since) && held.keeps_members(now);
        (entitled && held.number < current.number && current.works(now)).then_some(&self.token)
    }

    fn lives(&self) -> impl Iterator<Item = Life> {
        [self.terms.current].into_iter().chain(self.terms.old)
    }

    pub(super) fn is_usable(&self, now: Timestamp) -> bool {
        self.lives().any(|life| life.works(now))
    }

    /// The CA that its newest token names, while that works.
    pub(crate) fn pin(&self, now: Timestamp) -> Option<Fingerprint> {
        self.token.pin().filter(|_| self.terms.current.works(now))
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.terms.revoked
    }

    /// Of the newest token.
    pub(crate) fn number(&self) -> u64 {
        self.terms.current.number
    }

    fn end(&mut self) {
        // Not "now": another control plane's clock may be behind.
        self.terms.current = Life { until_ms: 0, held_until_ms: 0, ..self.terms.current };
        (self.terms.old, self.terms.revoked, self.terms.unconfirmed, self.old_token) = (None, true, None, None);
    }

    pub(super) fn info(&self) -> TokenInfo {
        let Terms { kind, dns_names, created_by, current, old, .. } = self.terms.clone();
        TokenInfo {
            name: self.name.clone(),
            kind,
            grant: self.name.clone(),
            r#type: FLEET.into(),
            dns_names,
            created_by,
            expires_ms: current.until_ms,
            old_valid_until_ms: old.map(|old| old.until_ms),
        }
    }

    fn revealed(&self) -> Token {
        Token { info: Some(self.info()), token: self.token.reveal().to_owned() }
    }

    fn event(&self, kind: &str, by: &str) -> Event {
        Event::new(kind).with("by", by).with("token_name", &*self.name).with("grant", &*self.name)
    }
}

/// Stores the first token of `info`'s grant, or the first since one expired or was revoked.
pub(super) async fn create(change: &mut Change<'_>, info: &TokenInfo) -> Result<JoinToken> {
    let TokenInfo { name, kind, dns_names, created_by, expires_ms, .. } = info.clone();
    let before = Fleet::load(change, &name).await?;
    if before.as_ref().is_some_and(|fleet| fleet.is_usable(change.now)) {
        return Err(Status::failed_precondition(format!(
            "grant `{name}` already has its fleet token; an admin can run `limen admin token reveal {name}` or \
             `limen admin token rotate {name}`"
        )));
    }
    let number = before.map_or(1, |fleet| fleet.terms.current.number + 1);
    let current = Life::new(number, change.now, expires_ms);
    let terms = Terms {
        kind,
        dns_names,
        created_by,
        current,
        old: None,
        revoked: false,
        lifetime_ms: Some(current.length_ms()),
        unconfirmed: None,
    };
    let fleet = Fleet { name, terms, token: generate(&change.live, number), old_token: None };
    fleet.save(change).await?;
    change.restate();
    Ok(fleet.token)
}

pub(crate) async fn reveal(mut change: Change<'_>, name: &str, by: &str) -> Result<Token> {
    let fleet = Fleet::named(&mut change, name).await?;
    if !fleet.terms.current.works(change.now) {
        let message = format!("token `{name}` has expired; run `limen admin token rotate {name}`");
        return Err(Status::failed_precondition(message));
    }
    change.audit(fleet.event("token.reveal", by));
    change.commit().await?;
    Ok(fleet.revealed())
}

/// Ends the token and the one before it, and cuts off every member. Says whether there was one.
pub(super) async fn revoke(change: &mut Change<'_>, name: &str, by: &str, reason: Option<&str>) -> Result<bool> {
    let Some(mut fleet) = Fleet::load(change, name).await?.filter(|fleet| !fleet.terms.revoked) else {
        return Ok(false);
    };
    fleet.end();
    fleet.save(change).await?;
    change.audit(fleet.event("token.revoke", by).with("reason", reason));
    change.restate();
    members::cut_off_retired(change, name, None).await?;
    Ok(true)
}

/// Ends the token that a backup has of a fleet, if `name` is one's, and passes over the number of the one that is lost.
pub(crate) async fn lose(change: &mut Change<'_>, name: &str) -> Result<()> {
    let Some(mut fleet) = Fleet::load(change, name).await? else { return Ok(()) };
    fleet.end();
    fleet.terms.current.number += 1;
    change.restate();
    fleet.save(change).await
}

/// When a token made `now` to last `ttl` expires. `flag` is the one that chose `ttl`.
pub(super) fn expiry(grant: &Grant, flag: &str, ttl: Duration, max_ttl: Duration, now: Timestamp) -> Result<Timestamp> {
    now.checked_add(ttl).ok().filter(|_| !ttl.is_zero() && ttl <= max_ttl).ok_or_else(|| {
        let ([ttl, limit], name) = ([ttl, max_ttl].map(humantime::format_duration), &grant.name);
        Status::invalid_argument(format!(
            "{flag} is `{ttl}`, and must be above zero and within the `max_ttl` of grant `{name}`, {limit}"
        ))
    })
}

pub(super) fn is_fleet(grant: &Grant) -> bool {
    matches!(grant.join, Join::Fleet { .. })
}

fn generate(live: &Live, number: u64) -> JoinToken {
    JoinToken::for_fleet(live.keys.cluster.signer.fingerprint(), number)
}
