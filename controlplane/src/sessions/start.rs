//! The control plane's own decision on a session: no credential for a target exists until its start is on record.

use jiff::Timestamp;
use limen_identity::{Component, Role, SshPermits, TrustError, User, Verified};
use limen_schemas::wire::start_reply::Outcome;
use limen_schemas::wire::start_request::Protocol;
use limen_schemas::wire::{Cause, Reason, SshCertificate, StartRequest};
use limen_snapshot::{Identity, Kind};
use limen_tunnel::{Permit, Request, distrusted, identity_of};
use tonic::Status;

use super::{check_id, hosts, lease};
use crate::api::Call;
use crate::audit::Event;
use crate::cluster::{Change, Live};
use crate::fleet::Record;
use crate::store::sql;
use crate::{Result, internal, usage};

pub(crate) async fn start(call: &Call, request: StartRequest) -> Result<Outcome> {
    check_id(&request.session)?;
    let Some(Protocol::Ssh(login)) = &request.protocol else {
        return Err(Status::invalid_argument("the session is of an unknown protocol; upgrade the control plane"));
    };
    let (worker, key) = (call.component()?, hosts::public_key(&login.public_key)?);
    let user = authenticate(&call.live, &login.user_certificate);
    let describe = |kind| {
        Event::new(kind)
            .with("session", &*request.session)
            .with("user", user.as_ref().ok().map(|user| identity_of(user).to_string()))
            .with("resource", &*request.resource)
            .with("as", request.principal.as_deref())
            .with("client_address", &*request.client_address)
            .with("worker", &*worker.name)
            .with("worker_id", &*worker.id)
    };

    let mut change = call.begin().await?;
    let proxy = Record::by_id(&mut change.db, &request.proxy).await?;
    let verdict = match user.clone().and_then(|user| decide(&change, &request, &user, worker, proxy)) {
        Ok((permit, proxy)) if !open(&mut change, &permit, worker, &proxy).await? => {
            Err(Reason::new(Cause::ProtocolError, "the session's id was already used"))
        }
        verdict => verdict,
    };
    let (permit, proxy) = match verdict {
        Ok(admitted) => admitted,
        Err(reason) => {
            change.audit(describe("session.denied").because(&reason));
            return change.commit().await.map(|()| Outcome::Refused(reason));
        }
    };
    let ca = change.ssh_user_ca(&worker.grant).await?;
    let (manifest, rule, features) = (change.live.manifest(), permit.rule(), permit.features());
    let started = describe("session.start")
        .with("proxy", proxy.name)
        .with("proxy_id", proxy.id)
        .with("kind", permit.resource().kind().to_string())
        .with("commit", &*manifest.commit)
        .with("serial", manifest.serial)
        .with("rule", &*rule.name)
        .with("file", &*rule.file)
        .with("line", rule.line)
        .with("features", features.names().collect::<Vec<_>>());
    change.audit(started);
    usage::note_use(&mut change, permit.request()).await?;
    change.commit().await?;

    let Request { session, user, principal, .. } = permit.request();
    let login = principal.as_deref().ok_or_else(|| internal("an SSH session was allowed without a login"))?;
    let permits = SshPermits {
        port_forwarding: features.port_forward || features.remote_forward,
        agent_forwarding: features.agent,
    };
    let certificate =
        ca.signer.issue_target(&format!("{user} session={session}"), login, permits, &key, Timestamp::now());
    Ok(Outcome::Ssh(SshCertificate { certificate: certificate.map_err(internal)?.to_openssh().map_err(internal)? }))
}

fn authenticate(live: &Live, certificate: &str) -> Result<Verified<User>, Reason> {
    let certificate = ssh_key::Certificate::from_openssh(certificate).or(Err(TrustError::Untrusted));
    certificate.and_then(|certificate| live.state.trust().ssh_user(&certificate, Timestamp::now())).map_err(distrusted)
}

/// Returns the permit, and the proxy that it is for.
fn decide(
    change: &Change<'_>,
    request: &StartRequest,
    user: &Verified<User>,
    worker: &Component,
    proxy: Option<Record>,
) -> Result<(Permit, Component), Reason> {
    let proxy = proxy.filter(|proxy| proxy.component.role == Role::Proxy && proxy.revoked_at.is_none());
    let no_proxy = || Reason::new(Cause::ComponentRevoked, "the session's proxy is not part of the cluster");
    let proxy = proxy.ok_or_else(no_proxy)?.component;
    let request = Request {
        session: request.session.clone(),
        user: identity_of(user),
        expires: user.expires(),
        resource: request.resource.clone(),
        principal: request.principal.clone(),
        carriers: vec![worker.clone(), proxy.clone()],
    };
    let permit = change.live.admit(request, change.now)?;
    // Or being allowed a database role would buy an SSH certificate for the login of the same name.
    if permit.resource().kind() != Kind::Ssh {
        return Err(Reason::new(Cause::Unsupported, format!("`{}` is not an SSH resource", permit.resource().name)));
    }
    Ok((permit, proxy))
}

/// Stores the session, and says whether its id was new.
async fn open(change: &mut Change<'_>, permit: &Permit, worker: &Component, proxy: &Component) -> Result<bool> {
    let Request { session, user, resource, principal, .. } = permit.request();
    let groups = usage::groups_column(match user {
        Identity::Person { idp_groups, .. } => idp_groups,
        Identity::Bot { .. } => &[],
    })?;
    let (user, principal) = (user.to_string(), principal.clone());
    let (features, lease) = (permit.features().names().collect::<Vec<_>>().join(" "), lease(change));
    let insert = "INSERT INTO sessions
             (id, user_name, idp_groups, resource, principal, features, worker, proxy, started_ms, lease_ms)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT DO NOTHING";
    let insert =
        sql!(insert, session, user, groups, resource, principal, features, &worker.id, &proxy.id, change.now, lease);
    Ok(change.db.run(insert).await? == 1)
}
