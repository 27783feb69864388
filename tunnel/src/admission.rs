//! The one check that the proxy, the worker and the control plane each make of a session, at its start and ever after.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Role, TrustError, User};
use limen_schemas::wire::{Cause, Reason};
use limen_snapshot::{Decision, Features, Grant, GrantKind, Identity, Policy, Release, Resource, Rule};

use crate::state::State;

/// Longer than any resource or principal that policy can name.
const MAX_NAME_BYTES: usize = 255;

/// A release and the state on top of it.
#[derive(Clone)]
pub struct Snapshot {
    pub state: Arc<State>,
    pub release: Arc<Release>,
}

/// A session, as asked for.
#[derive(Clone, Debug)]
pub struct Request {
    pub session: String,
    pub user: Identity,
    /// When the user's certificate expires.
    pub expires: Timestamp,
    pub resource: String,
    pub principal: Option<String>,
    /// The proxy and the worker that the session passes through.
    pub carriers: Vec<Component>,
}

/// Proof that a snapshot allowed a request, with the target that it allowed.
#[derive(Clone, Debug)]
pub struct Permit {
    request: Request,
    resource: Resource,
    rule: Rule,
    features: Features,
    max_duration: Duration,
}

impl Snapshot {
    pub fn policy(&self) -> &Policy {
        self.release.policy()
    }

    pub fn admit(&self, request: Request, now: Timestamp) -> Result<Permit, Reason> {
        let (resource, rule, features, max_duration) = self.decide(&request, now)?;
        Ok(Permit { resource: resource.clone(), rule: rule.clone(), features, max_duration, request })
    }

    /// Whether a session that has run for `age` may go on.
    pub fn recheck(&self, permit: &Permit, age: Duration, now: Timestamp) -> Result<(), Reason> {
        let changed = |what: &str| Reason::new(Cause::PolicyChanged, format!("a new release {what}; connect again"));
        let name = &permit.resource.name;
        // A worker holds only its own grant's resources, and so cannot tell which.
        if self.policy().resource(name).is_none() {
            return Err(changed(&format!("removed the resource, or its worker may not carry `{name}` any more")));
        }
        let (resource, _, features, max_duration) = self.decide(&permit.request, now)?;
        if resource.target != permit.resource.target {
            return Err(changed("changed this resource's address or keys"));
        }
        let list = |f: Features| [f.port_forward, f.remote_forward, f.agent];
        if list(permit.features).into_iter().zip(list(features)).any(|(had, has)| had && !has) {
            return Err(changed("took a feature from this session"));
        }
        if age >= max_duration {
            let limit = humantime::format_duration(max_duration);
            return Err(Reason::new(Cause::MaxDuration, format!("the session reached its limit of {limit}")));
        }
        Ok(())
    }

    /// Refuses a user who is locked.
    pub fn check_user(&self, user: &Identity, now: Timestamp) -> Result<(), Reason> {
        let Some(lock) = self.state.lock(&user.to_string(), now) else { return Ok(()) };
        let until = lock.until_ms.and_then(|until| Timestamp::from_millisecond(until).ok());
        let until = until.map(|until| format!(" until {until:.0}")).unwrap_or_default();
        Err(Reason::new(Cause::Locked, because(format!("{user} is locked{until}"), &lock.reason)))
    }

    /// The live grant of a component that is still part of the cluster.
    pub fn check_component(&self, component: &Component) -> Result<&Grant, Reason> {
        let kind = match component.role {
            Role::Worker => GrantKind::Worker,
            Role::Proxy => GrantKind::Proxy,
        };
        let cut_off = |why| Reason::new(Cause::ComponentRevoked, format!("{component} {why}"));
        match self.policy().grant(&component.grant).filter(|grant| grant.kind == kind) {
            None => Err(cut_off("joined through a grant that policy no longer has")),
            Some(_) if self.state.is_revoked(&component.id) => Err(cut_off("was revoked")),
            Some(grant) => Ok(grant),
        }
    }

    fn decide(&self, request: &Request, now: Timestamp) -> Result<(&Resource, &Rule, Features, Duration), Reason> {
        if now >= request.expires {
            return Err(expired(request.expires));
        }
        self.check_user(&request.user, now)?;
        if let Some(reason) = self.state.kill(&request.session) {
            return Err(Reason::new(Cause::Killed, because("the session was killed".into(), reason)));
        }
        // To the user, a resource that does not exist and one that is forbidden look the same.
        let resource = self.policy().resource(&request.resource).ok_or_else(|| request.refusal("no such resource"))?;
        let allowed = match self.policy().decide(&request.user, resource, request.principal.as_deref(), now) {
            Decision::Allow(allowed) => allowed,
            Decision::Denied(rule) => {
                return Err(request.refusal(&format!("denied by {} at {}:{}", rule.name, rule.file, rule.line)));
            }
            Decision::NoRule => return Err(request.refusal("no rule allows it")),
        };
        for carrier in &request.carriers {
            let grant = self.check_component(carrier)?;
            if carrier.role == Role::Worker && !resource.carried_by(grant) {
                return Err(Reason::new(Cause::NoWorker, format!("{carrier} may not carry `{}`", resource.name)));
            }
        }
        Ok((resource, allowed.rule, allowed.features, allowed.max_duration))
    }
}

impl Request {
    /// Whether what came off the wire is fit to be logged, and its session id to name a file.
    pub fn is_well_formed(&self) -> bool {
        let longest = self.resource.len().max(self.principal.as_ref().map_or(0, String::len));
        is_session_id(&self.session) && longest <= MAX_NAME_BYTES
    }

    fn refusal(&self, detail: &str) -> Reason {
        let principal =
            self.principal.as_ref().map(|name| format!(" as `{}`", name.escape_debug())).unwrap_or_default();
        let message = format!("policy does not let {} reach `{}`{principal}", self.user, self.resource.escape_debug());
        Reason::new(Cause::NotAllowed, message).with_detail(detail)
    }
}

impl Permit {
    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn resource(&self) -> &Resource {
        &self.resource
    }

    pub fn rule(&self) -> &Rule {
        &self.rule
    }

    pub fn features(&self) -> Features {
        self.features
    }

    pub fn max_duration(&self) -> Duration {
        self.max_duration
    }
}

/// Who policy takes the holder of a certificate to be.
pub fn identity_of(user: &User) -> Identity {
    match user.clone() {
        User::Person { address, idp_groups } => Identity::Person { address: address.to_ascii_lowercase(), idp_groups },
        User::Bot { grant } => Identity::Bot { grant },
    }
}

/// Why a user's certificate was refused.
pub fn distrusted(error: TrustError) -> Reason {
    match error {
        TrustError::Expired(at) => expired(at),
        error => Reason::new(Cause::BadCredential, format!("your login was refused: {error}")),
    }
}

/// Whether `text` is 32 hex digits.
pub fn is_session_id(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn expired(at: Timestamp) -> Reason {
    Reason::new(Cause::LoginExpired, format!("your login expired at {at}; log in again"))
}

fn because(what: String, reason: &str) -> String {
    if reason.is_empty() { what } else { format!("{what}: {reason}") }
}
