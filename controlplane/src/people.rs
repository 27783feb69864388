//! Logging people in, and locking them out.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Certificate, LoginKeys, Name, SKEW, User};
use limen_schemas::wire::{Credentials, Lock};
use limen_snapshot::Identity;
use tonic::{Code, Status};

use crate::audit::{Event, HOST};
use crate::cluster::{Change, Live};
use crate::store::{Db, sql};
use crate::{Result, internal, usage};

const DEFAULT_LOGIN: Duration = Duration::from_hours(1);

/// How far a login may outlast its limit, to expire after one that a control plane with a faster clock issued.
pub(crate) const LEEWAY: Duration = SKEW.saturating_add(Duration::from_secs(1));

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
    let Issued { tls, ssh } = match certify(&mut change, user, keys, ttl).await {
        Err(locked) if locked.code() == Code::PermissionDenied => {
            let message = format!("{}; lift that first, with `limen-control-plane unlock {address}`", locked.message());
            change.audit(Event::new("login.refused").with("user", address).with("by", HOST).with("reason", &*message));
            change.commit().await?;
            return Err(Status::permission_denied(message));
        }
        issued => issued?,
    };
    usage::note_login(&mut change, &address, &idp_groups, tls.expires).await?;
    let event = Event::new("user.login").with("user", address).with("by", HOST).with("idp_groups", idp_groups);
    change.audit(event.with_time("expires", tls.expires));
    change.commit().await?;
    Ok((tls, ssh))
}

/// Every login is issued here. The caller has checked who `user` is, and audits it. Only a lock is `PermissionDenied`.
pub(crate) async fn certify(change: &mut Change<'_>, user: User, keys: &LoginKeys, ttl: Duration) -> Result<Issued> {
    check_unlocked(change, &user.to_string()).await?;
    if ttl > change.live.policy().sessions().login_ttl.saturating_add(LEEWAY) {
        return Err(internal("a login would outlast policy's `login_ttl`"));
    }
    let (cas, now, cluster) = (&change.live.keys, change.now, &change.cluster.name);
    let unfit = |error: limen_identity::IssueError| Status::invalid_argument(error.to_string());
    let ssh = cas.ssh_people.signer.issue_user(cluster, &user, &keys.ssh, now, ttl).map_err(unfit)?;
    let tls = cas.people.signer.issue(cluster, &Name::User(user), &[], &keys.tls, now, ttl).map_err(unfit)?;
    note_expiry(&mut change.db, tls.expires).await?;
    Ok(Issued { tls, ssh })
}

/// Keeps a lock in the state for as long as a login that lasts until `expires` could be used.
pub(crate) async fn note_expiry(db: &mut Db, expires: Timestamp) -> Result<()> {
    db.run(sql!("UPDATE cluster SET logins_expire_ms = $1 WHERE logins_expire_ms < $1", expires)).await.map(drop)
}

/// Of all the logins issued so far.
pub(crate) async fn last_expiry_ms(db: &mut Db) -> Result<i64> {
    Ok(db.one::<(i64,)>(sql!("SELECT logins_expire_ms FROM cluster")).await?.unwrap_or_default().0)
}

impl Issued {
    pub(crate) fn credentials(&self, live: &Live) -> Result<Credentials> {
        Ok(Credentials {
            certificate: self.tls.der.to_vec().into(),
            ssh_certificate: self.ssh.to_openssh().map_err(internal)?,
            cluster_cas: live.keys.cluster.pem(),
            ssh_host_cas: live.keys.trust.ssh_host_cas.clone(),
        })
    }
}

pub(crate) async fn check_unlocked(change: &mut Change<'_>, user: &str) -> Result<()> {
    let select = "SELECT reason FROM locks WHERE user_name = $1 AND (until_ms IS NULL OR until_ms > $2)";
    let Some((reason,)) = change.db.one::<(String,)>(sql!(select, user, change.now)).await? else { return Ok(()) };
    let colon = if reason.is_empty() { "" } else { ": " };
    Err(Status::permission_denied(format!("{user} is locked{colon}{reason}")))
}

/// Locking again replaces the reason and the time.
pub(crate) async fn lock(mut change: Change<'_>, lock: &Lock, by: &str) -> Result<()> {
    let (user, reason) = (identity(&lock.user, Vec::new())?.to_string(), reason(&lock.reason)?);
    let future = |ms| Timestamp::from_millisecond(ms).ok().filter(|until| *until > change.now);
    let never_binds = || Status::invalid_argument("a lock must end in the future, and before the year 10000");
    let until = lock.until_ms.map(|ms| future(ms).ok_or_else(never_binds)).transpose()?;

    // After a restore the database may not know of every login, so the longest that policy allows counts too.
    let issued = last_expiry_ms(&mut change.db).await?;
    let possible = change.now.checked_add(change.live.policy().sessions().login_ttl).unwrap_or(Timestamp::MAX);
    let upsert = "INSERT INTO locks VALUES ($1, $2, $3, $4) ON CONFLICT (user_name) DO UPDATE
         SET reason = excluded.reason, until_ms = excluded.until_ms, logins_expire_ms = excluded.logins_expire_ms";
    change.db.run(sql!(upsert, &user, reason, lock.until_ms, issued.max(possible.as_millisecond()))).await?;
    change.db.run(sql!("UPDATE console_logins SET locked = 1 WHERE user_name = $1", &user)).await?;
    let event = Event::new("user.lock").with("user", user).with("by", by).with("reason", reason);
    change.audit(event.with_time("until", until));
    change.restate();
    change.commit().await
}

pub(crate) async fn unlock(mut change: Change<'_>, user: &str, why: Option<&str>, by: &str) -> Result<()> {
    let (user, why) = (identity(user, Vec::new())?.to_string(), why.map(reason).transpose()?);
    let delete =
        sql!("DELETE FROM locks WHERE user_name = $1 AND (until_ms IS NULL OR until_ms > $2)", &user, change.now);
    if change.db.run(delete).await? == 0 {
        return Err(Status::not_found(format!("{user} is not locked")));
    }
    change.audit(Event::new("user.unlock").with("user", user).with("by", by).with("reason", why));
    change.restate();
    change.commit().await
}

/// The locks in force on users who may have held a login after `horizon`.
pub(crate) async fn locks(db: &mut Db, now: Timestamp, horizon: Timestamp) -> Result<Vec<Lock>> {
    let select = "SELECT user_name, reason, until_ms FROM locks
         WHERE (until_ms IS NULL OR until_ms > $1) AND logins_expire_ms > $2 ORDER BY user_name";
    let rows = db.all(sql!(select, now, horizon)).await?;
    Ok(rows.into_iter().map(|(user, reason, until_ms)| Lock { user, reason, until_ms }).collect())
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

/// Ends every console login, and voids every link to one.
pub(crate) async fn sign_browsers_out(db: &mut Db) -> Result<()> {
    db.run(sql!("UPDATE console_logins SET locked = 1")).await.map(drop)
}
