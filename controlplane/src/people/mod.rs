//! Issuing logins, voiding them, and locking users out.

mod known;
mod locks;
pub(crate) mod voids;

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Certificate, Fingerprint, LoginKeys, User};
use limen_schemas::wire::Credentials;
use limen_snapshot::Identity;
use tonic::{Code, Status};

pub(crate) use self::locks::{check_unlocked, forget_lapsed_locks, lock, locks, put_lock, unlock};
use crate::audit::{Event, HOST};
use crate::cluster::{Change, Live};
use crate::store::{Db, sql};
use crate::{Result, internal, usage};

const DEFAULT_LOGIN: Duration = Duration::from_hours(1);

const MAX_REASON_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub(crate) enum LoginTtl {
    Longest,
    Exactly(Duration),
}

/// A login's two certificates.
pub(crate) struct Issued {
    pub(crate) tls: Certificate,
    ssh: ssh_key::Certificate,
    number: u64,
    key: Fingerprint,
}

/// Certifies `keys` as a person's, on the word of whoever runs this on the control plane's host.
pub(crate) async fn log_in(
    mut change: Change<'_>,
    person: Identity,
    keys: &LoginKeys,
    ttl: Option<LoginTtl>,
) -> Result<(Certificate, ssh_key::Certificate)> {
    let Identity::Person { address, idp_groups } = person else {
        return Err(Status::invalid_argument(format!("`{person}` is a bot, and bots log in only through their grant")));
    };
    let limit = change.live.policy().sessions().login_ttl;
    let ttl = match ttl {
        None => DEFAULT_LOGIN.min(limit),
        Some(LoginTtl::Longest) => limit,
        Some(LoginTtl::Exactly(ttl)) => ttl,
    };
    if !(Duration::from_secs(1)..=limit).contains(&ttl) {
        let [ttl, limit] = [ttl, limit].map(humantime::format_duration);
        return Err(Status::invalid_argument(format!(
            "--ttl is `{ttl}`, and must be from 1s to policy's `login_ttl`, {limit}"
        )));
    }

    let user = User::Person { address: address.clone(), idp_groups: idp_groups.clone() };
    let issued = match certify(&mut change, user, keys, ttl).await {
        Err(locked) if locked.code() == Code::PermissionDenied => {
            let message = format!("{}; lift that first, with `limen-control-plane unlock {address}`", locked.message());
            change.audit(Event::new("login.refused").with("user", address).with("by", HOST).with("reason", &*message));
            change.commit().await?;
            return Err(Status::permission_denied(message));
        }
        issued => issued?,
    };
    usage::note_login(&mut change, &address, &idp_groups, issued.summary()).await?;
    let event = Event::new("user.login").with("user", address).with("by", HOST).with("idp_groups", idp_groups);
    change.audit(issued.describe(event));
    change.commit().await?;
    Ok((issued.tls, issued.ssh))
}

/// Every login is issued here. The caller has checked who `user` is, and audits it. Only a lock is `PermissionDenied`.
pub(crate) async fn certify(change: &mut Change<'_>, user: User, keys: &LoginKeys, ttl: Duration) -> Result<Issued> {
    check_unlocked(change, &user.to_string())?;
    if ttl > change.live.policy().sessions().login_ttl {
        return Err(internal("a login would outlast policy's `login_ttl`"));
    }
    let number = change.next_login(change.now);
    let (cas, now, cluster) = (&change.live.keys, change.now, &change.cluster.name);
    let unfit = |error: limen_identity::IssueError| Status::invalid_argument(error.to_string());
    let ssh = cas.ssh_people.signer.issue_user(cluster, &user, number, &keys.ssh, now, ttl).map_err(unfit)?;
    let tls = cas.people.signer.issue_user(cluster, &user, number, &keys.tls, now, ttl).map_err(unfit)?;
    note_expiry(&mut change.db, tls.expires).await?;
    Ok(Issued { tls, ssh, number, key: Fingerprint::of(&keys.tls) })
}

/// Keeps a lock in the state for as long as a login that lasts until `expires` could be used.
pub(crate) async fn note_expiry(db: &mut Db, expires: Timestamp) -> Result<()> {
    db.run(sql!("UPDATE cluster SET logins_expire_ms = $1 WHERE logins_expire_ms < $1", expires)).await.map(drop)
}

/// Of all the logins issued so far.
pub(crate) async fn last_expiry_ms(db: &mut Db) -> Result<i64> {
    Ok(db.one::<(i64,)>(sql!("SELECT logins_expire_ms FROM cluster")).await?.unwrap_or_default().0)
}

/// When every login so far will have expired. The database may not know of them all, after a restore or an edit, so
/// the longest that policy allows counts too.
async fn horizon_ms(change: &mut Change<'_>) -> Result<i64> {
    let possible = change.now.checked_add(change.live.policy().sessions().login_ttl).unwrap_or(Timestamp::MAX);
    Ok(last_expiry_ms(&mut change.db).await?.max(possible.as_millisecond()))
}

impl Issued {
    pub(crate) fn summary(&self) -> usage::NewLogin {
        usage::NewLogin { number: self.number, expires: self.tls.expires, key: Some(self.key) }
    }

    pub(crate) fn describe(&self, event: Event) -> Event {
        event.with("login", self.number).with_time("expires", self.tls.expires)
    }

    pub(crate) fn credentials(&self, live: &Live) -> Result<Credentials> {
        Ok(Credentials {
            certificate: self.tls.der.to_vec().into(),
            ssh_certificate: self.ssh.to_openssh().map_err(internal)?,
            cluster_cas: live.keys.cluster.pem(),
            ssh_host_cas: live.keys.trust.ssh_host_cas.clone(),
        })
    }
}

pub(crate) fn identity(user: &str, idp_groups: Vec<String>) -> Result<Identity> {
    Identity::parse(user, idp_groups).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// A responder's reason travels in every state, and ends up on other people's terminals.
pub(crate) fn reason(text: &str) -> Result<&str> {
    if text.len() > MAX_REASON_BYTES || text.contains(char::is_control) {
        let message =
            format!("a reason must be one line of {MAX_REASON_BYTES} bytes at most, with no control characters");
        return Err(Status::invalid_argument(message));
    }
    Ok(text)
}
