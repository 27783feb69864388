//! The services for people and bots.

use jiff::Timestamp;
use limen_schemas::wire::*;
use limen_snapshot::{Grant, GrantKind, Kind, Resource, Scope, Target};
use limen_tunnel::is_session_id;
use tonic::{Request, Response, Status};

use super::components::done;
use super::{Call, Services, Sink, Stream};
use crate::cluster::{Live, history, releases};
use crate::fleet::{shared, tokens};
use crate::login::accounts;
use crate::{Result, audit, fleet, people, quoted, rotation, sessions, usage};

#[tonic::async_trait]
impl access_server::Access for Services {
    type ResourcesStream = Stream<Reachable>;

    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusReply>> {
        let (call, _) = Call::open(request)?;
        let (policy, manifest, user, now) = (call.live.policy(), call.live.manifest(), call.user()?, Timestamp::now());
        Ok(Response::new(StatusReply {
            roles: policy
                .resource(Resource::LIMEN)
                .map(|limen| policy.principals(user, limen, now))
                .unwrap_or_default(),
            serial: manifest.serial,
            commit: manifest.commit.clone(),
        }))
    }

    async fn resources(&self, request: Request<ResourcesRequest>) -> Result<Response<Stream<Reachable>>> {
        let (call, request) = Call::open(request)?;
        Ok(call.stream(|call, sink| reachable(call, request, sink)))
    }
}

async fn reachable(call: Call, request: ResourcesRequest, sink: Sink<Reachable>) -> Result<()> {
    let (policy, now) = (call.live.policy(), Timestamp::now());
    let workers = fleet::Workers::up(&mut call.cluster.read().await?, policy, now).await?;
    let actor = policy.actor(call.user()?);
    for resource in policy.resources() {
        tokio::task::coop::consume_budget().await;
        let selected = request.labels.iter().all(|(key, value)| resource.label(key) == Some(value));
        if !selected || resource.kind() == Kind::Limen {
            continue;
        }
        let principals: Vec<_> = actor.principals(resource, now).into_iter().map(str::to_owned).collect();
        if !principals.is_empty() || (resource.kind() == Kind::Tcp && actor.decide(resource, None, now).is_allowed()) {
            let (name, kind, labels) = (resource.name.clone(), resource.kind().to_string(), resource.labels.to_map());
            let workers = workers.carrying(resource);
            let databases = match &resource.target {
                Target::Postgres { databases, .. } => databases.iter().flatten().cloned().collect(),
                _ => Vec::new(),
            };
            sink.send(Reachable { name, kind, labels, principals, workers, databases }).await?;
        }
    }
    Ok(())
}

#[tonic::async_trait]
impl admin_server::Admin for Services {
    type ReleasesStream = Stream<ReleaseInfo>;
    type PeopleStream = Stream<Person>;
    type RunningSessionsStream = Stream<RunningSession>;
    type RecentUsesStream = Stream<RecentUse>;
    type ComponentsStream = Stream<ComponentInfo>;
    type ListSessionsStream = Stream<SessionInfo>;
    type AuditTrailStream = Stream<AuditLine>;
    type RecordingStream = Stream<RecordingChunk>;

    async fn live_release(&self, request: Request<LiveReleaseRequest>) -> Result<Response<Bundle>> {
        let (call, request) = Call::open(request)?;
        let (head, mut parts) = (call.live.release.head(), Vec::new());
        if !request.manifest_only {
            let mut db = call.cluster.read().await?;
            for digest in head.parts(Scope::All) {
                parts.push(releases::part(&mut db, digest).await?);
            }
        }
        Ok(Response::new(Bundle { manifest: Some(head.signed().clone()), parts }))
    }

    async fn publish(&self, request: Request<PublishRequest>) -> Result<Response<Done>> {
        let (call, request) = Call::open(request)?;
        releases::publish(&call, request).await.map(done)
    }

    async fn releases(&self, request: Request<ReleasesRequest>) -> Result<Response<Stream<ReleaseInfo>>> {
        let (call, request) = Call::open(request)?;
        Ok(call.stream(|call, sink| history::list(call, request.limit, sink)))
    }

    async fn unbind(&self, request: Request<UnbindRequest>) -> Result<Response<UnbindReply>> {
        let (call, request) = Call::open(request)?;
        Ok(Response::new(UnbindReply { addresses: accounts::unbind(call.begin().await?, &request, &call.by()).await? }))
    }

    async fn people(&self, request: Request<PeopleRequest>) -> Result<Response<Stream<Person>>> {
        let (call, _) = Call::open(request)?;
        Ok(call.stream(usage::people))
    }

    async fn running_sessions(
        &self,
        request: Request<RunningSessionsRequest>,
    ) -> Result<Response<Stream<RunningSession>>> {
        let (call, _) = Call::open(request)?;
        Ok(call.stream(usage::running))
    }

    async fn recent_uses(&self, request: Request<RecentUsesRequest>) -> Result<Response<Stream<RecentUse>>> {
        let (call, request) = Call::open(request)?;
        Ok(call.stream(|call, sink| usage::recent(call, request, sink)))
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Result<Response<Token>> {
        let (call, request) = Call::open(request)?;
        tokens::create(call.begin().await?, Some(call.user()?), &request).await.map(Response::new)
    }

    async fn tokens(&self, request: Request<TokensRequest>) -> Result<Response<TokensReply>> {
        let (call, _) = Call::open(request)?;
        Ok(Response::new(TokensReply { tokens: tokens::usable(&mut call.cluster.read().await?, &call.live).await? }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Result<Response<Done>> {
        let (call, request) = Call::open(request)?;
        tokens::revoke(call.begin().await?, &request.name, &call.by()).await.map(done)
    }

    async fn rotate_token(&self, request: Request<RotateTokenRequest>) -> Result<Response<Rotation>> {
        let (call, request) = Call::open(request)?;
        shared::rotate(&call, &request).await.map(Response::new)
    }

    async fn confirm_rotation(&self, request: Request<ConfirmRotationRequest>) -> Result<Response<Done>> {
        let (call, request) = Call::open(request)?;
        shared::confirm(call.begin().await?, &request, &call.by()).await.map(done)
    }

    async fn reveal_token(&self, request: Request<RevealTokenRequest>) -> Result<Response<Token>> {
        let (call, request) = Call::open(request)?;
        shared::reveal(call.begin().await?, &request.name, &call.by()).await.map(Response::new)
    }

    async fn rollout(&self, request: Request<RolloutRequest>) -> Result<Response<RolloutReply>> {
        let (call, request) = Call::open(request)?;
        fleet::rollout(&call, request.serial).await.map(Response::new)
    }

    async fn components(&self, request: Request<ComponentsRequest>) -> Result<Response<Stream<ComponentInfo>>> {
        let (call, request) = Call::open(request)?;
        Ok(call.stream(|call, sink| fleet::list(call, request.with_revoked, sink)))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Result<Response<Done>> {
        let (call, request) = Call::open(request)?;
        fleet::revoke(call.begin().await?, &request, &call.by()).await.map(done)
    }

    async fn list_sessions(&self, request: Request<ListSessionsRequest>) -> Result<Response<Stream<SessionInfo>>> {
        let (call, request) = Call::open(request)?;
        Ok(call.stream(|call, sink| sessions::list(call, request, sink)))
    }

    async fn kill_session(&self, request: Request<Kill>) -> Result<Response<KillReply>> {
        let (call, kill) = Call::open(request)?;
        Ok(Response::new(KillReply { killed: sessions::kill(call.begin().await?, &kill, &call.by()).await? }))
    }

    async fn lock_user(&self, request: Request<Lock>) -> Result<Response<Done>> {
        let (call, lock) = Call::open(request)?;
        people::lock(call.begin().await?, &lock, &call.by()).await.map(done)
    }

    async fn unlock_user(&self, request: Request<UnlockRequest>) -> Result<Response<Done>> {
        let (call, request) = Call::open(request)?;
        people::unlock(call.begin().await?, &request.user, None, &call.by()).await.map(done)
    }

    async fn locks(&self, request: Request<LocksRequest>) -> Result<Response<LocksReply>> {
        let (call, _) = Call::open(request)?;
        let locks = people::locks(&mut call.cluster.read().await?, Timestamp::now(), Timestamp::MIN).await?;
        Ok(Response::new(LocksReply { locks }))
    }

    async fn audit_trail(&self, request: Request<AuditTrailRequest>) -> Result<Response<Stream<AuditLine>>> {
        let (call, mut filter) = Call::open(request)?;
        if let Some(prefix) = filter.session.as_mut().filter(|session| !is_session_id(session)) {
            *prefix = sessions::Session::by_prefix(&mut call.cluster.read().await?, &call.cluster.sealer, prefix, None)
                .await?
                .id;
        }
        Ok(call.stream(|call, sink| async move { audit::stream(&call.cluster, filter, sink).await }))
    }

    async fn verify_audit(&self, request: Request<VerifyAuditRequest>) -> Result<Response<VerifyAuditReply>> {
        let (call, _) = Call::open(request)?;
        audit::verify(&call.cluster, &self.recordings).await.map(Response::new)
    }

    async fn recording(&self, request: Request<RecordingRequest>) -> Result<Response<Stream<RecordingChunk>>> {
        let (call, request) = Call::open(request)?;
        self.recordings.play(call, &request.session).await
    }

    async fn export_ca(&self, request: Request<ExportCaRequest>) -> Result<Response<ExportCaReply>> {
        let (call, request) = Call::open(request)?;
        let text = match request.purpose.as_str() {
            "cluster" => call.live.keys.cluster.pem(),
            "audit" => call.live.keys.audit.iter().collect::<limen_trail::PublicKeys>().pem(),
            "service" => call.live.keys.service.pem(),
            "ssh-user" | "database" => export_for_targets(&call, &request).await?,
            other => {
                let purposes = "`ssh-user`, `database`, `service`, `cluster` or `audit`";
                return Err(Status::invalid_argument(format!("there is no CA {}; ask for {purposes}", quoted(other))));
            }
        };
        Ok(Response::new(ExportCaReply { text }))
    }

    async fn authorities(&self, request: Request<AuthoritiesRequest>) -> Result<Response<AuthoritiesReply>> {
        let (call, _) = Call::open(request)?;
        rotation::list(call.begin().await?).await.map(Response::new)
    }

    async fn rotate_ca(&self, request: Request<RotateCaRequest>) -> Result<Response<RotateCaReply>> {
        let (call, request) = Call::open(request)?;
        rotation::step(call.begin().await?, &request, &call.by()).await.map(Response::new)
    }

    async fn forget_host_key(&self, request: Request<ForgetHostKeyRequest>) -> Result<Response<Done>> {
        let (call, request) = Call::open(request)?;
        sessions::hosts::forget(call.begin().await?, &request.resource, &call.by()).await.map(done)
    }
}

async fn export_for_targets(call: &Call, request: &ExportCaRequest) -> Result<String> {
    let mut change = call.begin().await?;
    let (live, mut text) = (change.live.clone(), String::new());
    for Grant { name, .. } in carriers(&live, request)? {
        if request.purpose == "database" {
            text += &change.database_ca(name).await?.pem();
        } else {
            let (cas, cluster) = (change.ssh_user_ca(name).await?, &call.cluster.name);
            text.extend(cas.iter().map(|ca| format!("{} {name}.{cluster}.limen\n", ca.public_key().to_string())));
        }
    }
    change.commit().await?;
    Ok(text)
}

/// The worker grants that `request` is about.
fn carriers<'a>(live: &'a Live, request: &ExportCaRequest) -> Result<Vec<&'a Grant>> {
    let policy = live.policy();
    let missing = |what, name| Status::not_found(format!("the live policy has no {what} {}", quoted(name)));
    match (&request.resource, &request.grant) {
        (Some(name), None) => {
            let resource = policy.resource(name).filter(|resource| resource.kind() != Kind::Limen);
            let resource = resource.ok_or_else(|| missing("resource", name))?;
            Ok(policy.grants().filter(|grant| resource.carried_by(grant)).collect())
        }
        (None, Some(name)) => {
            let grant = policy.grant(name).filter(|grant| grant.kind == GrantKind::Worker);
            Ok(vec![grant.ok_or_else(|| missing("worker grant", name))?])
        }
        _ => Err(Status::invalid_argument(
            "each worker grant has its own CA for this; pass one of --resource and --grant",
        )),
    }
}
