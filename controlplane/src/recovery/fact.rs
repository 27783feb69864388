//! What an exported event did to the tables, and doing that again. Nothing here audits: the event itself goes back.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::Component;
use limen_trail::Line;
use serde::Deserialize;

use crate::authorities::Turned;
use crate::cluster::Change;
use crate::cluster::releases::Published;
use crate::components::fleets::{self, Fleet};
use crate::components::{Severance, put_revocation};
use crate::ledger::{Binding, HostKeyPin};
use crate::login::accounts::UNBOUND;
use crate::people::voids;
use crate::sessions::revive::{self, Ended, Recording, Started};
use crate::store::{Statement, sql};
use crate::workload::bots;
use crate::{Result, components, internal, people, sessions};

#[derive(Deserialize)]
#[serde(tag = "type")]
pub(super) enum Fact {
    #[serde(rename = "release.publish")]
    Publish(Published),
    #[serde(rename = "cluster.recover")]
    Recover { epoch: u64, url: Option<String> },
    #[serde(rename = "audit.checkpoint")]
    Checkpoint,

    #[serde(rename = "user.lock")]
    Lock { user: String, reason: String, until: Option<Timestamp> },
    #[serde(rename = "user.unlock")]
    Unlock { user: String },
    #[serde(rename = "user.login", alias = "console.login")]
    Login { user: String, login: Option<i64>, expires: Timestamp, issuer: Option<String>, subject: Option<String> },
    #[serde(rename = "user.unbind")]
    Unbind { user: String },
    #[serde(rename = "login.void")]
    Void { user: String, login: Option<u64> },
    #[serde(rename = "login.shorten")]
    Shorten { login_ttl_seconds: u64 },

    #[serde(rename = "token.create")]
    CreateToken(Token),
    #[serde(rename = "token.rotate", alias = "token.revoke")]
    EndToken { token_name: String },
    #[serde(rename = "worker.enroll", alias = "proxy.enroll")]
    Enroll(Enrolled),
    #[serde(rename = "component.renew")]
    Renew { component: String, expires: Timestamp },
    #[serde(rename = "component.revoke")]
    Revoke { component: String },
    #[serde(rename = "component.replace")]
    Replace { component: String },
    #[serde(rename = "component.cut_off")]
    CutOff { component: String },

    #[serde(rename = "ca.create")]
    CreateCa { purpose: String, grant: String },
    #[serde(rename = "ca.rotate")]
    RotateCa(Turned),
    #[serde(rename = "ca.destroy")]
    DestroyCa { purpose: String, grant: String },
    #[serde(rename = "host_key.pin")]
    Pin { resource: String, address: String, grant: Option<String>, public_key: String },
    #[serde(rename = "host_key.forget")]
    Unpin { resource: String, address: String },

    #[serde(rename = "session.start")]
    Start(Started),
    #[serde(rename = "session.kill")]
    Kill { session: String, reason: String },
    #[serde(rename = "session.end")]
    End(Ended),
    #[serde(rename = "recording.extend")]
    Extend(Recording),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
pub(super) struct Token {
    token_name: String,
    token_type: String,
    kind: String,
    grant: String,
    dns_names: Vec<String>,
    by: String,
    expires: Timestamp,
}

#[derive(Deserialize)]
pub(super) struct Enrolled {
    component: String,
    name: String,
    kind: String,
    grant: String,
    key: String,
    #[serde(default)]
    dns_names: Vec<String>,
    expires: Timestamp,
    token_name: Option<String>,
    workload: Option<String>,
}

impl Fact {
    pub(super) async fn apply(self, change: &mut Change<'_>, line: &Line) -> Result<()> {
        match &self {
            Self::Recover { epoch, url } => {
                if url.is_none() {
                    components::assume_renewals(&mut change.db, line.time, Timestamp::UNIX_EPOCH).await?;
                }
                change.epoch = change.epoch.max(*epoch);
                change.restate();
            }
            Self::Checkpoint => (change.outbox().signed_seq, change.outbox().signed_at) = (line.seq, line.time),
            // The trail holds no token, so the new one is lost. The one that the backup has must not outlive it.
            Self::CreateToken(Token { token_name, .. }) | Self::EndToken { token_name } => {
                fleets::lose(change, token_name).await?;
            }
            Self::CreateCa { purpose, grant } => eprintln!(
                "warning: the `{purpose}` authority of grant `{grant}` was made after the backup, and is lost; \
                 give its targets a new one, from `limen admin ca export {purpose} --grant {grant}`"
            ),
            Self::Lock { user, reason, until } => _ = people::put_lock(change, user, reason, *until, line.time).await?,
            Self::Unlock { user } => change.ledger.locks.remove(user),
            Self::Login { user, login, expires, issuer, subject } => {
                // Whatever voids this login later must come after it in number too.
                change.next_login(login.and_then(|login| Timestamp::from_millisecond(login).ok()).unwrap_or_default());
                people::note_expiry(&mut change.db, *expires).await?;
                if let Some(grant) = user.strip_prefix("bot:") {
                    bots::note_login(&mut change.db, grant, *expires).await?;
                }
                if let Some((issuer, subject)) = issuer.clone().zip(subject.clone()) {
                    change.ledger.accounts.put(Binding { address: user.clone(), issuer, subject });
                }
            }
            Self::Unbind { user } => {
                change.ledger.accounts.remove(user);
                voids::void_all(change, user, UNBOUND, line.time).await?;
            }
            Self::Void { user, login: Some(login) } => voids::void_one(change, user, *login).await?,
            Self::Void { user, login: None } => {
                voids::void_all(change, user, "your login was ended", line.time).await?
            }
            Self::Shorten { login_ttl_seconds } => {
                voids::shorten(change, Duration::from_secs(*login_ttl_seconds), line.time).await?;
            }
            Self::Revoke { component } => put_revocation(change, component, Severance::Revoked, line.time).await?,
            Self::Replace { component } => put_revocation(change, component, Severance::Replaced, line.time).await?,
            Self::CutOff { component } => put_revocation(change, component, Severance::CutOff, line.time).await?,
            Self::Pin { resource, address, grant, public_key } => {
                let [resource, address, public_key] = [resource, address, public_key].map(String::clone);
                change.ledger.host_keys.put(HostKeyPin { address, resource, grant_name: grant.clone(), public_key });
            }
            Self::Unpin { resource, address } => {
                change.ledger.host_keys.remove_where(|pin| (&pin.resource, &pin.address) == (resource, address));
            }
            Self::Kill { session, reason } => {
                sessions::put_kills(change, std::slice::from_ref(session), None, reason).await?;
            }
            Self::DestroyCa { purpose, grant } => {
                change.db.run(sql!("DELETE FROM authorities WHERE purpose = $1", format!("{purpose}:{grant}"))).await?;
                change.outdate_rings().await?;
            }
            Self::RotateCa(turned) => turned.repeat(change).await?,
            Self::Enroll(enrolled) => enrolled.admit(change).await?,
            Self::Start(started) => revive::start(change, started, line.time).await?,
            Self::End(ended) => revive::end(change, ended, line.time).await?,
            Self::Extend(recording) => recording.restore(change).await?,
            _ => {}
        }
        for statement in self.statements(line.time) {
            change.db.run(statement).await?;
        }
        Ok(())
    }

    fn statements(self, time: Timestamp) -> Vec<Statement> {
        match self {
            Self::CreateToken(token) => token.row().into_iter().collect(),
            Self::EndToken { token_name } => {
                vec![sql!("UPDATE tokens SET revoked_ms = $2 WHERE name = $1", token_name, time)]
            }
            Self::Renew { component, expires } => {
                vec![sql!(
                    "UPDATE components SET expires_ms = $2 WHERE id = $1 AND expires_ms < $2",
                    component,
                    expires
                )]
            }
            _ => Vec::new(),
        }
    }
}

impl Token {
    /// No token has a name for its hash. The row is there for the DNS names of the proxy that spends it.
    fn row(self) -> Option<Statement> {
        let Self { token_name, token_type, kind, grant, dns_names, by, expires } = self;
        let insert = "INSERT INTO tokens (hash, name, kind, grant_name, dns_names, created_by, expires_ms, tag)
             VALUES ($1, $1, $2, $3, $4, $5, $6, $7)";
        (token_type != fleets::FLEET)
            .then(|| sql!(insert, token_name, kind, grant, dns_names.join(" "), by, expires, Vec::new()))
    }
}

impl Enrolled {
    async fn admit(&self, change: &mut Change<'_>) -> Result<()> {
        let Self { component: id, name, kind, grant, key, dns_names, expires, token_name, workload } = self;
        let role = components::role_named(kind).ok_or_else(|| internal("a component is of an unknown kind"))?;
        let component = Component { role, id: id.clone(), name: name.clone(), grant: grant.clone() };
        let tag = change.cluster.sealer.tag(&["component", &components::holder(&component, key)]);
        // Its first report shows which of its fleet's tokens it really holds.
        let number = change.live.fleets.get(grant).map_or(0, Fleet::number);
        // One that was forgotten joins again under a new id.
        change.db.run(sql!("DELETE FROM components WHERE key_hash = $1 AND id <> $2", key, id)).await?;
        let upsert = "INSERT INTO components (id, name, kind, grant_name, key_hash, key_tag, dns_names, certificate,
                 expires_ms, workload, token_number)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT (id) DO UPDATE
             SET dns_names = $7, workload = $10, token_number = $11, revoked_ms = NULL, cut_off = 0,
                 expires_ms = CASE WHEN components.expires_ms > $9 THEN components.expires_ms ELSE $9 END";
        let (names, workload) = (dns_names.join(" "), workload.clone());
        change
            .db
            .run(sql!(upsert, id, name, kind, grant, key, tag, names, Vec::new(), *expires, workload, number))
            .await?;
        components::readmit(change, id);
        // The trail lacks the certificate that a retry would be answered with, so the token is no longer known.
        let spend = sql!("UPDATE tokens SET used_by = $2, hash = name WHERE name = $1", token_name.clone(), id);
        change.db.run(spend).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Their beginnings and ends. They take nothing away, or only what every recovery voids anyway.
    const PASSED_OVER: &str = ".denied .refused ssh. sftp file. ansible. postgres. kubernetes. job. .prune .repin audit.sink_ \
        recording.gap .read token.reveal cluster.backup cluster.reseal console.logout database.repair";

    #[test]
    fn each_type_of_event_is_replayed_or_is_passed_over_on_purpose() {
        let tables = include_str!("../../../docs/audit.md").split("\n\n").filter(|text| text.starts_with("| Type |"));
        let cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
        let kinds: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
        assert!(kinds.contains(&"user.lock"));
        for kind in kinds {
            let ignored = matches!(serde_json::from_value(serde_json::json!({ "type": kind })), Ok(Fact::Other));
            assert_eq!(ignored, PASSED_OVER.split(' ').any(|it| kind.starts_with(it) || kind.ends_with(it)), "{kind}");
        }
    }
}
