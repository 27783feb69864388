//! Locks. One only ever lengthens, and nothing lifts it but an audited unlock or its own end.

use jiff::Timestamp;
use limen_schemas::wire::{self, LockReply};
use tonic::Status;

use super::known::{self, Acquaintance};
use super::{horizon_ms, identity, reason, voids};
use crate::audit::Event;
use crate::cluster::Change;
use crate::ledger::{Ledger, Lock};
use crate::{Result, sessions};

/// A lock's reasons travel in every state. Past this length the oldest give way, and only the trail has them.
const MAX_REASONS_BYTES: usize = 2048;
const BETWEEN_REASONS: &str = "; ";

pub(crate) fn check_unlocked(change: &Change<'_>, user: &str) -> Result<()> {
    let Some(Lock { reason, .. }) = in_force(&change.ledger, user, change.now) else { return Ok(()) };
    let colon = if reason.is_empty() { "" } else { ": " };
    Err(Status::permission_denied(format!("{user} is locked{colon}{reason}")))
}

/// Locks a user, voids their logins and ends their sessions. A name that looks misspelt is locked all the same, since
/// it may be right, but the call then fails.
pub(crate) async fn lock(mut change: Change<'_>, asked: &wire::Lock, by: &str) -> Result<LockReply> {
    let user = identity(&asked.user, Vec::new())?.to_string();
    let reason = reason(&asked.reason)?;
    let future = |ms| Timestamp::from_millisecond(ms).ok().filter(|until| *until > change.now);
    let never_binds = || Status::invalid_argument("a lock must end in the future, and before the year 10000");
    let until = asked.until_ms.map(|ms| future(ms).ok_or_else(never_binds)).transpose()?;

    let acquaintance = known::with(&mut change, &user).await?;
    let running = sessions::count_running(&mut change.db, &user).await?;
    let now = change.now;
    let lock = put_lock(&mut change, &user, reason, until, now).await?;
    voids::kill_sessions_of(&mut change, &user).await?;
    let event = Event::new("user.lock").with("user", &*user).with("by", by).with("reason", reason);
    let until = lock.until_ms.and_then(|ms| Timestamp::from_millisecond(ms).ok());
    change.audit(event.with_time("until", until).with("sessions", running));
    change.restate();
    change.commit().await?;

    let unknown = match acquaintance {
        Acquaintance::Known => false,
        Acquaintance::Unknown => true,
        Acquaintance::Near(other) => {
            return Err(Status::not_found(format!(
                "{user} is now locked, but nobody of that name has logged in or is in the policy, and no session \
                 ended. Did you mean {other}, who is not affected?"
            )));
        }
    };
    Ok(LockReply { sessions: running, lock: Some(lock), unknown })
}

/// Adds a lock that was made at `time` to any that was in force then, and voids the logins before it.
pub(crate) async fn put_lock(
    change: &mut Change<'_>,
    user: &str,
    reason: &str,
    until: Option<Timestamp>,
    time: Timestamp,
) -> Result<wire::Lock> {
    let mut lock = Lock {
        user_name: user.to_owned(),
        reason: reason.to_owned(),
        until_ms: until.map(Timestamp::as_millisecond),
        logins_expire_ms: horizon_ms(change).await?,
    };
    if let Some(earlier) = in_force(&change.ledger, user, time) {
        lock.reason = join_reasons(&earlier.reason, reason);
        lock.until_ms = earlier.until_ms.zip(lock.until_ms).map(|(earlier, asked)| earlier.max(asked));
    }
    change.ledger.locks.put(lock.clone());
    voids::void_all(change, user, "your login was ended by a lock", time).await?;
    Ok(on_the_wire(&lock))
}

pub(crate) async fn unlock(mut change: Change<'_>, user: &str, why: Option<&str>, by: &str) -> Result<()> {
    let user = identity(user, Vec::new())?.to_string();
    let why = why.map(reason).transpose()?;
    if in_force(&change.ledger, &user, change.now).is_none() {
        return Err(Status::not_found(format!("{user} is not locked")));
    }
    change.ledger.locks.remove(&user);
    change.audit(Event::new("user.unlock").with("user", user).with("by", by).with("reason", why));
    change.restate();
    change.commit().await
}

/// The locks in force on users who may have held a login after `horizon`, in order of user.
pub(crate) fn locks(ledger: &Ledger, now: Timestamp, horizon: Timestamp) -> Vec<wire::Lock> {
    let matters = |lock: &&Lock| holds(lock, now) && lock.logins_expire_ms > horizon.as_millisecond();
    ledger.locks.iter().filter(matters).map(on_the_wire).collect()
}

pub(crate) fn forget_lapsed_locks(ledger: &mut Ledger, horizon: Timestamp) {
    ledger.locks.remove_where(|lock| !holds(lock, horizon));
}

fn in_force<'a>(ledger: &'a Ledger, user: &str, now: Timestamp) -> Option<&'a Lock> {
    ledger.locks.get(user).filter(|lock| holds(lock, now))
}

fn holds(lock: &Lock, now: Timestamp) -> bool {
    lock.until_ms.is_none_or(|until| now.as_millisecond() < until)
}

fn on_the_wire(lock: &Lock) -> wire::Lock {
    wire::Lock { user: lock.user_name.clone(), reason: lock.reason.clone(), until_ms: lock.until_ms }
}

fn join_reasons(earlier: &str, new: &str) -> String {
    let between = |reasons: &str| format!("{BETWEEN_REASONS}{reasons}{BETWEEN_REASONS}");
    if new.is_empty() || between(earlier).contains(&between(new)) {
        return earlier.to_owned();
    }
    let all = if earlier.is_empty() { new.to_owned() } else { [earlier, new].join(BETWEEN_REASONS) };
    match all.len().checked_sub(MAX_REASONS_BYTES) {
        None | Some(0) => all,
        Some(excess) => format!("...{}", &all[all.ceil_char_boundary(excess)..]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_is_kept_once_and_the_newest_always_fits() {
        let all =
            ["", "stolen; maybe", "", "audit", "stolen; maybe"].iter().fold(String::new(), |a, b| join_reasons(&a, b));
        assert_eq!(all, "stolen; maybe; audit");
        let many = (0..100).fold(all, |all, nth| join_reasons(&all, &format!("{nth} {}", "é".repeat(100))));
        assert!(many.starts_with("...") && many.contains("; 99 é") && many.len() <= MAX_REASONS_BYTES + 3);
    }

    #[test]
    fn the_state_sheds_a_lock_once_it_has_ended_or_its_user_can_hold_no_login() {
        let mut ledger = Ledger::default();
        for (user, until_ms, logins_expire_ms) in [("ended", Some(50), 500), ("held", None, 500), ("old", None, 10)] {
            ledger.locks.put(Lock { user_name: user.into(), reason: String::new(), until_ms, logins_expire_ms });
        }
        let at = |ms| Timestamp::from_millisecond(ms).unwrap();
        let users = |horizon| Vec::from_iter(locks(&ledger, at(100), horizon).into_iter().map(|lock| lock.user));
        assert_eq!(users(at(20)), ["held"]);
        assert_eq!(users(Timestamp::MIN), ["held", "old"]);
    }
}
