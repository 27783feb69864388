//! Logins that end before their certificates do.
//!
//! Logins are numbered, so "all of Bob's so far" takes no clock. No session starts and no call is answered without the
//! control plane, so it enforces this alone: it refuses a void login, and kills the sessions that it started. Proxies
//! and workers of any version obey those kills.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::LoginId;
use limen_schemas::wire::{Cause, LogOutUserRequest, Reason};
use limen_snapshot::Policy;
use tonic::Status;

use super::known::{self, Acquaintance};
use super::{horizon_ms, identity, reason};
use crate::audit::Event;
use crate::cluster::Change;
use crate::ledger::{Ledger, LoginVoid};
use crate::store::sql;
use crate::{Result, sessions, usage};

/// In place of a user's name, this stands for every user.
const EVERYONE: &str = "*";

/// In place of a user's name, this stands for every browser that is signed in to the console.
const BROWSERS: &str = "browsers";

/// The id of the void that covers all of a user's logins up to some number.
const ALL: &str = "all";

/// The most logins that one user may have voided one by one. Beyond it, the oldest goes with all that came before it.
const MAX_PER_USER: usize = 4096;

/// Refuses a login that is void, or older than `login_ttl` has allowed at any time since it was issued.
pub(crate) fn check(
    ledger: &Ledger,
    policy: &Policy,
    user: &str,
    login: LoginId,
    now: Timestamp,
) -> Result<(), Reason> {
    let age = Duration::try_from(now.duration_since(login.issued)).unwrap_or_default();
    let mut voids = ledger.login_voids.all_of(user).chain(ledger.login_voids.all_of(EVERYONE));
    if let Some(void) = voids.find(|void| covers(void, login.number) && age >= lasts(void)) {
        return Err(why(void));
    }
    if age >= policy.sessions().login_ttl {
        return Err(Reason::new(Cause::LoginExpired, too_old(policy.sessions().login_ttl)));
    }
    Ok(())
}

/// Whether the browser that signed in under `number` has been signed out.
pub(crate) fn is_signed_out(ledger: &Ledger, user: &str, number: u64) -> bool {
    let theirs = browsers_of(user);
    ledger.login_voids.all_of(BROWSERS).chain(ledger.login_voids.all_of(&theirs)).any(|void| covers(void, number))
}

/// What `limen logout` asks for. It ends the folder's earlier logins too, which have the same key, since a copy of the
/// folder may hold one of those. Returns how many sessions it ends.
pub(crate) async fn log_out(mut change: Change<'_>, user: &str, login: u64) -> Result<u64> {
    let mut logins = usage::logins_with_the_key_of(&mut change, user, login).await?;
    logins.insert(login);
    let mut ended = 0;
    for login in logins {
        change.db.prolong();
        void_one(&mut change, user, login).await?;
        let sessions = kill_sessions_of(&mut change, user).await?;
        let event = Event::new("login.void").with("user", user).with("by", user);
        change.audit(event.with("login", login).with("sessions", sessions));
        ended += sessions;
    }
    change.commit().await.map(|()| ended)
}

/// What `limen admin logout` asks for. Returns how many sessions it ends.
pub(crate) async fn log_out_user(mut change: Change<'_>, request: &LogOutUserRequest, by: &str) -> Result<u64> {
    let user = identity(&request.user, Vec::new())?.to_string();
    let reason = reason(&request.reason)?;
    let acquaintance = known::with(&mut change, &user).await?;
    let had_a_login = usage::has_login(&mut change, &user).await?;
    let colon = if reason.is_empty() { "" } else { ": " };
    let sessions = end_all(&mut change, &user, &format!("a responder ended your login{colon}{reason}")).await?;
    let event = Event::new("login.void").with("user", &*user).with("by", by);
    change.audit(event.with("reason", reason).with("sessions", sessions));
    change.commit().await?;
    let nobody = format!("no login was ended: nobody named {user} has logged in, or is in the policy");
    match acquaintance {
        Acquaintance::Known if had_a_login || sessions > 0 => Ok(sessions),
        Acquaintance::Known => {
            Err(Status::not_found(format!("no login was ended: {user} has none that is still valid")))
        }
        Acquaintance::Near(other) => Err(Status::not_found(format!("{nobody}. Did you mean {other}?"))),
        Acquaintance::Unknown => Err(Status::not_found(nobody)),
    }
}

/// Voids all of a user's logins so far and kills their sessions. Returns how many of those there were.
pub(crate) async fn end_all(change: &mut Change<'_>, user: &str, what_happened: &str) -> Result<u64> {
    let (now, running) = (change.now, sessions::count_running(&mut change.db, user).await?);
    void_all(change, user, what_happened, now).await?;
    kill_sessions_of(change, user).await.map(|_| running)
}

/// Voids the logins that a user got before `time`. The next sweep kills their sessions, unless the caller does.
pub(crate) async fn void_all(change: &mut Change<'_>, user: &str, what_happened: &str, time: Timestamp) -> Result<()> {
    let last = change.next_login(time);
    let void = new_void(change, user, ALL.into(), (0, last), format!("{what_happened}; log in again")).await?;
    put(change, void).await
}

/// Voids one login of a user's.
pub(crate) async fn void_one(change: &mut Change<'_>, user: &str, login: u64) -> Result<()> {
    let message = "this login was logged out; log in again".to_owned();
    let void = new_void(change, user, format!("{login:020}"), (login, login), message).await?;
    put(change, void).await?;
    let voids = &mut change.ledger.login_voids;
    let oldest = voids.all_of(user).next().cloned();
    if let Some(oldest) = oldest.filter(|_| voids.all_of(user).count() > MAX_PER_USER) {
        let all = voids.remove_where(|void| void.user_name == user && [ALL, &oldest.id].contains(&&*void.id));
        let last_login = all.iter().map(|void| void.last_login).max().unwrap_or_default();
        let logins_expire_ms = all.iter().map(|void| void.logins_expire_ms).max().unwrap_or_default();
        voids.put(LoginVoid {
            id: ALL.into(),
            first_login: 0,
            last_login,
            logins_expire_ms,
            has_sessions: 1,
            ..oldest
        });
    }
    Ok(())
}

/// Holds the logins from before `time` to `login_ttl` for good, so that a later release cannot bring them back.
pub(crate) async fn shorten(change: &mut Change<'_>, login_ttl: Duration, time: Timestamp) -> Result<()> {
    let last = change.next_login(time);
    let void = new_void(change, EVERYONE, format!("{last:020}"), (0, last), too_old(login_ttl)).await?;
    let lasts_ms = login_ttl.as_millis().try_into().unwrap_or(i64::MAX);
    put(change, LoginVoid { lasts_ms, ..void }).await
}

/// Shortens the logins so far, if the `next` release has a shorter `login_ttl` than the live one.
pub(crate) async fn follow_release(change: &mut Change<'_>, next: &Policy, by: &str) -> Result<()> {
    let (login_ttl, now) = (next.sessions().login_ttl, change.now);
    if login_ttl < change.live.policy().sessions().login_ttl {
        shorten(change, login_ttl, now).await?;
        kill_sessions_of(change, EVERYONE).await?;
        change.audit(Event::new("login.shorten").with("by", by).with("login_ttl_seconds", login_ttl.as_secs()));
    }
    Ok(())
}

/// Ends one console login, or voids one link.
pub(crate) async fn sign_browser_out(change: &mut Change<'_>, user: &str, number: u64) -> Result<()> {
    void_one(change, &browsers_of(user), number).await
}

/// Ends every console login, and voids every link to one.
pub(crate) async fn sign_browsers_out(change: &mut Change<'_>) -> Result<()> {
    let last = change.next_login(change.now);
    let void = new_void(change, BROWSERS, ALL.into(), (0, last), String::new()).await?;
    change.ledger.login_voids.put(LoginVoid { has_sessions: 0, ..void });
    Ok(())
}

/// Kills the sessions of logins that have become void, and forgets the voids of logins that expired before `horizon`.
pub(crate) async fn sweep(change: &mut Change<'_>, horizon: Timestamp) -> Result<()> {
    change.ledger.login_voids.remove_where(|void| void.logins_expire_ms < horizon.as_millisecond());
    let unfinished = change.ledger.login_voids.iter().filter(|void| void.has_sessions != 0).cloned().collect();
    kill_sessions(change, unfinished).await.map(drop)
}

/// Returns how many sessions it killed.
pub(super) async fn kill_sessions_of(change: &mut Change<'_>, user: &str) -> Result<u64> {
    let unfinished = change.ledger.login_voids.all_of(user).filter(|void| void.has_sessions != 0).cloned().collect();
    kill_sessions(change, unfinished).await
}

async fn kill_sessions(change: &mut Change<'_>, voids: Vec<LoginVoid>) -> Result<u64> {
    let mut killed = 0;
    for void in voids {
        let room = sessions::room_for_kills(&change.ledger);
        // `|| ''` keeps a planner from going through all of the sessions that the user has ever had.
        let select = "SELECT id FROM sessions
             WHERE ended_ms IS NULL AND kill_reason IS NULL AND login_number BETWEEN $1 AND $2";
        let select = sql!(select, void.first_login, void.last_login)
            .when(" AND user_name || '' = ?", only_user(&void))
            .when(" AND login_issued_ms <= ?", (void.lasts_ms > 0).then(|| change.now - lasts(&void)))
            .when(" LIMIT ?", Some(room));
        change.db.prolong();
        let ids: Vec<String> = change.db.all(select).await?.into_iter().map(|(id,)| id).collect();
        let reason = why(&void);
        sessions::put_kills(change, &ids, Some(reason.cause()), &reason.message).await?;
        killed += ids.len() as u64;
        // Logins that are only shortened go on ending as time passes.
        if void.lasts_ms == 0 && (ids.len() as u64) < room {
            change.ledger.login_voids.put(LoginVoid { has_sessions: 0, ..void });
        }
    }
    Ok(killed)
}

async fn put(change: &mut Change<'_>, void: LoginVoid) -> Result<()> {
    usage::shorten_logins(&mut change.db, only_user(&void), [void.first_login, void.last_login], void.lasts_ms).await?;
    change.ledger.login_voids.put(void);
    Ok(())
}

fn only_user(void: &LoginVoid) -> Option<&str> {
    Some(&*void.user_name).filter(|user| *user != EVERYONE)
}

async fn new_void(
    change: &mut Change<'_>,
    user: &str,
    id: String,
    (first, last): (u64, u64),
    message: String,
) -> Result<LoginVoid> {
    Ok(LoginVoid {
        user_name: user.to_owned(),
        id,
        first_login: first.cast_signed(),
        last_login: last.cast_signed(),
        lasts_ms: 0,
        message,
        has_sessions: 1,
        logins_expire_ms: horizon_ms(change).await?,
    })
}

fn browsers_of(user: &str) -> String {
    format!("{BROWSERS} of {user}")
}

fn covers(void: &LoginVoid, login: u64) -> bool {
    (void.first_login..=void.last_login).contains(&login.cast_signed())
}

fn lasts(void: &LoginVoid) -> Duration {
    Duration::from_millis(void.lasts_ms.unsigned_abs())
}

fn why(void: &LoginVoid) -> Reason {
    Reason::new(if void.lasts_ms == 0 { Cause::LoginVoid } else { Cause::LoginExpired }, &void.message)
}

fn too_old(login_ttl: Duration) -> String {
    format!(
        "your login expired, since policy's `login_ttl` became {}; log in again",
        humantime::format_duration(login_ttl)
    )
}
