//! The control plane's own decision on a session: no credential for a target leaves it until its start is on record.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Fingerprint, Presented, Role, TrustError, User, Verified};
use limen_schemas::wire::start_reply::Outcome;
use limen_schemas::wire::start_request::Protocol;
use limen_schemas::wire::{Cause, Reason, StartRequest};
use limen_snapshot::{Identity, Kind, Target};
use limen_tunnel::{Permit, Request, check_kind, distrusted, identity_of};
use prost::Message;
use tonic::Status;

use super::digest::Recorded;
use super::{Session, check_id, credential, lease};
use crate::api::{Call, Write};
use crate::audit::Event;
use crate::cluster::{Change, Live};
use crate::fleet::Record;
use crate::store::sql;
use crate::{Result, usage};

/// For how long a worker may ask again, when the control plane that it asked died before answering.
const RETRY_WINDOW: Duration = Duration::from_secs(10);

/// A well-formed request to start a session, and who its certificate shows the user to be.
pub(crate) struct Start {
    request: StartRequest,
    /// Of the whole request, with the key that is to be certified.
    digest: String,
    protocol: Protocol,
    user: Result<Verified<User>, Reason>,
}

impl Start {
    pub(crate) fn new(live: &Live, mut request: StartRequest) -> Result<Self> {
        check_id(&request.session)?;
        let digest = Fingerprint::of(&request.encode_to_vec()).to_string();
        let unknown = || Status::invalid_argument("the session is of an unknown protocol; upgrade the control plane");
        let (protocol, trust, now) =
            (request.protocol.take().ok_or_else(unknown)?, live.state.trust(), Timestamp::now());
        let user = match &protocol {
            Protocol::Ssh(login) => ssh_key::Certificate::from_openssh(&login.user_certificate)
                .or(Err(TrustError::Untrusted))
                .and_then(|certificate| trust.ssh_user(&certificate, now)),
            _ => trust.user(&Presented::relayed(&request.user_certificate), now),
        };
        Ok(Self { request, digest, protocol, user: user.map_err(distrusted) })
    }

    /// Returns the permit, and the proxy that it is for.
    fn decide(
        &self,
        change: &Change<'_>,
        worker: &Component,
        proxy: Option<Record>,
    ) -> Result<(Permit, Component), Reason> {
        let (Self { request, protocol, .. }, user) = (self, self.user.as_ref().map_err(Reason::clone)?);
        let proxy = proxy.filter(|proxy| proxy.component.role == Role::Proxy && proxy.revoked_at.is_none());
        let no_proxy = || Reason::new(Cause::ComponentRevoked, "the session's proxy is not part of the cluster");
        let proxy = proxy.ok_or_else(no_proxy)?.component;
        let request = Request {
            session: request.session.clone(),
            user: identity_of(user),
            expires: user.expires(),
            resource: request.resource.clone(),
            host: request.host.clone(),
            principal: request.principal.clone(),
            carriers: vec![worker.clone(), proxy.clone()],
        };
        let permit = change.live.admit(request, change.now)?;
        let kind = match protocol {
            Protocol::Ssh(_) => Kind::Ssh,
            Protocol::Tcp(_) => Kind::Tcp,
            Protocol::Postgres(_) => Kind::Postgres,
            Protocol::Kubernetes(_) => Kind::Kubernetes,
        };
        check_kind(permit.resource(), &kind.to_string())?;
        if let (Protocol::Postgres(login), Target::Postgres { databases, .. }) = (protocol, &permit.resource().target) {
            let role = permit.request().principal.as_deref().unwrap_or_default();
            limen_postgres::check_login(role, &login.database, databases.as_ref())?;
        }
        Ok((permit, proxy))
    }

    fn describe(&self, kind: &str, worker: &Component) -> Event {
        let Self { request, protocol, user, .. } = self;
        Event::new(kind)
            .with("session", &*request.session)
            .with("user", user.as_ref().ok().map(|user| identity_of(user).to_string()))
            .with("resource", &*request.resource)
            .with("host", request.host.as_deref())
            .with("as", request.principal.as_deref())
            .with("database", if let Protocol::Postgres(login) = protocol { Some(&*login.database) } else { None })
            .with("client_address", &*request.client_address)
            .with("worker", &*worker.name)
            .with("worker_id", &*worker.id)
    }

    /// Whether this very request started the session moments ago. No edit to the database can make it seem so.
    async fn is_repeated(&self, change: &mut Change<'_>, worker: &Component) -> Result<bool> {
        let select =
            "SELECT started_ms, start_tag FROM sessions WHERE id = $1 AND ended_ms IS NULL AND started_ms > $2";
        let found = change.db.one::<(i64, String)>(sql!(select, &self.request.session, change.now - RETRY_WINDOW));
        Ok(found.await?.is_some_and(|(started_ms, tag)| {
            let facts = ["start", &worker.id, &self.digest, &started_ms.to_string()];
            change.cluster.sealer.made(&hex::decode(tag).unwrap_or_default(), &facts)
        }))
    }

    fn refuse(&self, change: &mut Change<'_>, worker: &Component, reason: Reason) -> Outcome {
        change.audit(self.describe("session.denied", worker).because(&reason));
        Outcome::Refused(reason)
    }
}

impl Write for Start {
    type Done = Outcome;

    async fn apply(self, call: &Call, change: &mut Change<'_>) -> Result<Outcome> {
        let (worker, proxy) = (call.component()?, Record::by_id(&mut change.db, &self.request.proxy).await?);
        let (permit, proxy) = match self.decide(change, worker, proxy) {
            Ok(admitted) => admitted,
            Err(reason) => return Ok(self.refuse(change, worker, reason)),
        };
        let credential = credential::sign(change, &permit, &self.protocol, &worker.grant).await?;
        if !open(change, &permit, worker, &proxy, &self.digest).await? {
            if self.is_repeated(change, worker).await? {
                return Ok(credential);
            }
            return Ok(self.refuse(
                change,
                worker,
                Reason::new(Cause::ProtocolError, "the session's id was already used"),
            ));
        }
        let (manifest, rule, features) = (change.live.manifest(), permit.rule(), permit.features());
        let started = self
            .describe("session.start", worker)
            .with("proxy", proxy.name)
            .with("proxy_id", proxy.id)
            .with("kind", permit.resource().kind().to_string())
            .with("target_address", &*self.request.target_address)
            .with("commit", &*manifest.commit)
            .with("serial", manifest.serial)
            .with("rule", &*rule.name)
            .with("file", &*rule.file)
            .with("line", rule.line)
            .with("features", features.names().collect::<Vec<_>>());
        change.audit(started);
        usage::note_use(change, permit.request()).await?;
        Ok(credential)
    }
}

/// Stores the session, and says whether its id was new.
async fn open(
    change: &mut Change<'_>,
    permit: &Permit,
    worker: &Component,
    proxy: &Component,
    digest: &str,
) -> Result<bool> {
    let Request { session, user, resource, principal, .. } = permit.request();
    let groups = usage::groups_column(match user {
        Identity::Person { idp_groups, .. } => idp_groups,
        Identity::Bot { .. } => &[],
    })?;
    let session = Session {
        id: session.clone(),
        user: user.to_string(),
        resource: resource.clone(),
        principal: principal.clone(),
        worker: worker.id.clone(),
        started: change.now,
        segments: 0,
        recorded_bytes: 0,
    };
    let (sealer, recorded) = (&change.cluster.sealer, Recorded::default());
    let insert = sql!(
        "INSERT INTO sessions (id, user_name, idp_groups, resource, principal, features, worker, proxy, started_ms,
             lease_ms, recording_digest, recording_tag, tag, start_tag)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14) ON CONFLICT DO NOTHING",
        &session.id,
        &session.user,
        groups,
        &session.resource,
        session.principal.clone(),
        permit.features().names().collect::<Vec<_>>().join(" "),
        &session.worker,
        &proxy.id,
        session.started,
        lease(change),
        &recorded.digest.0,
        recorded.tag(sealer, &session.id),
        hex::encode(sealer.tag(&session.facts().each_ref().map(String::as_str))),
        hex::encode(sealer.tag(&["start", &worker.id, digest, &change.now.as_millisecond().to_string()])),
    );
    Ok(change.db.run(insert).await? == 1)
}
