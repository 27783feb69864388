//! Who a browser is. It holds a key, and the database holds the key's hash beside the login, sealed.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Fingerprint, LoginId, random_id};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::visit::Asked;
use crate::api::Call;
use crate::cluster::{Change, Cluster};
use crate::people::voids;
use crate::store::sql;
use crate::{Result, internal, people};

/// The prefix keeps other hosts of the same domain from setting it.
pub(super) const COOKIE: &str = "__Host-limen";

pub(super) const TICKET_LIFETIME: Duration = Duration::from_mins(1);

/// The most browsers that one person may have signed in.
const MAX_PER_PERSON: u64 = 32;

#[derive(Deserialize, Serialize)]
pub(super) struct Login {
    pub(super) address: String,
    pub(super) idp_groups: Vec<String>,
    pub(super) expires: Timestamp,
    /// The login that it came from: the one that asked for the link, or else its own.
    pub(super) id: LoginId,
    /// Its own place among logins, so that it can be signed out alone.
    pub(super) number: u64,
}

/// A secret that this cluster made. Its tag lets a guess be refused without asking the database.
pub(super) struct Key {
    purpose: Purpose,
    pub(super) secret: String,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Cookie,
    /// Good for one cookie.
    Ticket,
}

/// The call of the person whose browser showed `key`, if they are signed in and not locked.
pub(super) async fn call(proxy: &Call, asked: &Asked, key: &Key) -> Result<Call> {
    let over = || Status::unauthenticated("you were signed out, or your login ended");
    let select = sql!("SELECT sealed FROM console_logins WHERE id = $1", key.id());
    let (sealed,): (Vec<u8>,) = proxy.cluster.read().await?.one(select).await?.ok_or_else(over)?;
    let Login { address, idp_groups, expires, id, number } = key.open(&proxy.cluster, &sealed).ok_or_else(over)?;
    let call = proxy.visitor(asked.client, people::identity(&address, idp_groups)?, id, expires).await?;
    if voids::is_signed_out(&call.cluster.ledger(), &address, number) { Err(over()) } else { Ok(call) }
}

impl Login {
    pub(super) async fn store(&self, change: &mut Change<'_>, purpose: Purpose) -> Result<Key> {
        let (id, sealer) = (random_id::<32>(), &change.cluster.sealer);
        let key = Key { purpose, secret: format!("{id}.{}", hex::encode(sealer.tag(&[purpose.name(), &id]))) };
        let sealed = sealer.seal(&[purpose.name(), &key.id()], &serde_json::to_vec(self).map_err(internal)?)?;
        let until = match purpose {
            Purpose::Cookie => self.expires,
            Purpose::Ticket => change.now + TICKET_LIFETIME,
        };
        change.db.run(sql!("DELETE FROM console_logins WHERE expires_ms < $1", change.now)).await?;
        let trim = "DELETE FROM console_logins WHERE user_name = $1
             AND id NOT IN (SELECT id FROM console_logins WHERE user_name = $1 ORDER BY expires_ms DESC LIMIT $2)";
        change.db.run(sql!(trim, &self.address, MAX_PER_PERSON - 1)).await?;
        let insert = "INSERT INTO console_logins (id, user_name, expires_ms, sealed) VALUES ($1, $2, $3, $4)";
        change.db.run(sql!(insert, key.id(), &self.address, until, sealed)).await?;
        people::note_expiry(&mut change.db, self.expires).await?;
        Ok(key)
    }
}

impl Key {
    pub(super) fn shown(cluster: &Cluster, asked: &Asked) -> Option<Self> {
        Self::verify(cluster, Purpose::Cookie, asked.cookie(COOKIE)?)
    }

    pub(super) fn verify(cluster: &Cluster, purpose: Purpose, secret: &str) -> Option<Self> {
        let (id, tag) = secret.split_once('.')?;
        let made = cluster.sealer.made(&hex::decode(tag).ok()?, &[purpose.name(), id]);
        made.then(|| Self { purpose, secret: secret.to_owned() })
    }

    /// Ends the login, and returns it if it was still good.
    pub(super) async fn spend(&self, change: &mut Change<'_>) -> Result<Option<Login>> {
        let delete = "DELETE FROM console_logins WHERE id = $1 AND expires_ms > $2 RETURNING sealed";
        let row: Option<(Vec<u8>,)> = change.db.one(sql!(delete, self.id(), change.now)).await?;
        let Some(login) = row.and_then(|(sealed,)| self.open(change.cluster, &sealed)) else { return Ok(None) };
        let Login { address, id, number, .. } = &login;
        let is_void = voids::check(&change.ledger, change.live.policy(), address, *id, change.now).is_err();
        if is_void || voids::is_signed_out(&change.ledger, address, *number) {
            return Ok(None);
        }
        // Otherwise putting the row back would bring the login back.
        voids::sign_browser_out(change, address, *number).await?;
        Ok(Some(login))
    }

    pub(super) fn form_token(&self) -> String {
        Fingerprint::of(format!("form {}", self.secret).as_bytes()).to_string()
    }

    fn id(&self) -> String {
        Fingerprint::of(self.secret.as_bytes()).to_string()
    }

    fn open(&self, cluster: &Cluster, sealed: &[u8]) -> Option<Login> {
        let login = serde_json::from_slice(&cluster.sealer.unseal(&[self.purpose.name(), &self.id()], sealed)?).ok();
        login.filter(|login: &Login| login.expires > Timestamp::now())
    }
}

impl Purpose {
    fn name(self) -> &'static str {
        match self {
            Self::Cookie => "console cookie",
            Self::Ticket => "console ticket",
        }
    }
}
