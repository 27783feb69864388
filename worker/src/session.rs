//! One session, whatever its protocol: admitted, dialled, proved, started, watched and ended.
//!
//! A protocol is a function `async fn serve(session: &Session, user: Stream, target: TcpStream) -> Reason`, which
//! returns why the session ended: `Cause::Closed` if either side just finished. It makes no access decision of its
//! own. It has the user prove who they are, calls its `start_*` method, and lets nothing of the user's reach the
//! target before that succeeds. It watches [`Session::revoked`] throughout. Before it returns it tells the user why,
//! in its own way, and shuts the stream's writer down; `limen_tunnel::stream::interruption` explains a failed stream.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use limen_identity::{Component, Name, generate_ssh_key};
use limen_schemas::wire::answer::Outcome;
use limen_schemas::wire::sessions_client::SessionsClient;
use limen_schemas::wire::{Cause, HostKey, Open, Reason, SshLogin, StartRequest, start_reply, start_request};
use limen_snapshot::{Features, Resource, Target};
use limen_tunnel::stream::Stream;
use limen_tunnel::{Permit, Request, Snapshot, control, frame, identity_of};
use ssh_key::{Certificate, PrivateKey, PublicKey};
use tokio::net::TcpStream;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use crate::spool::Journal;
use crate::{Worker, ssh, target};

/// For the proxy to say what it wants.
const OPEN_DEADLINE: Duration = Duration::from_secs(5);

/// For the user to prove who they are, and the target to show its key.
const START_DEADLINE: Duration = Duration::from_secs(20);

/// For a protocol to tell the user why their session was revoked. After that it is dropped.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub(crate) struct Session {
    worker: Arc<Worker>,
    /// Allows the user whom the proxy named, who has yet to prove it.
    claim: Permit,
    client_address: String,
    proxy_id: String,
    dialled: SocketAddr,
    host_certificate: Certificate,
    journal: SetOnce<Journal>,
    /// Allows the user who proved it, until their certificate expires.
    started: SetOnce<Permit>,
    /// Whether the control plane has audited how this session began: as a start, or as its own refusal.
    audited: AtomicBool,
    revoked: SetOnce<Reason>,
}

/// An SSH session whose `session.start` is stored.
pub(crate) struct SshStart<'a> {
    /// What to log in to the target with.
    pub(crate) key: PrivateKey,
    pub(crate) certificate: Certificate,
    pub(crate) features: Features,
    pub(crate) journal: &'a Journal,
}

/// Serves one stream from `proxy`.
pub(crate) async fn serve(worker: Arc<Worker>, proxy: Component, mut user: Stream) {
    let Ok(Ok(open)) = timeout(OPEN_DEADLINE, frame::read::<Open>(&mut user.reader)).await else { return };
    let (client_address, proxy_id) = (open.client_address.clone(), proxy.id.clone());
    let Some(request) = claimed(open, vec![proxy, worker.member.component().clone()]) else {
        return tracing::warn!(proxy = proxy_id, "rejected a malformed request");
    };
    let (claim, (target, dialled), host_certificate) = match admit(&worker, request.clone()).await {
        Ok(admitted) => admitted,
        Err(reason) => {
            worker.auditor.denied(&request, &client_address, &reason).await;
            let _ = frame::answer(&mut user.writer, Outcome::Refused(reason)).await;
            return;
        }
    };
    // If the stream has failed, its next use says so.
    let _ = frame::answer(&mut user.writer, Outcome::Accepted(request.session)).await;
    let (journal, started, audited, revoked) = Default::default();
    let session = Session {
        worker,
        claim,
        client_address,
        proxy_id,
        dialled,
        host_certificate,
        journal,
        started,
        audited,
        revoked,
    };
    let reason = tokio::select! {
        reason = ssh::serve(&session, user, target) => reason,
        reason = session.watch() => reason,
    };
    session.finish(reason).await;
}

/// The request in `open`, if it is well formed. Its expiry is unknown until the user shows their certificate.
fn claimed(open: Open, carriers: Vec<Component>) -> Option<Request> {
    let Ok((_, Name::User(user))) = Name::from_uri(&open.user) else { return None };
    let Open { session, resource, principal, client_address, .. } = open;
    let request = Request { session, user: identity_of(&user), expires: Timestamp::MAX, resource, principal, carriers };
    (request.is_well_formed() && client_address.parse::<SocketAddr>().is_ok()).then_some(request)
}

/// Decides and dials before answering the proxy, which tries another worker if this one cannot connect.
async fn admit(worker: &Worker, request: Request) -> Result<(Permit, (TcpStream, SocketAddr), Certificate), Reason> {
    if let Some(stopping) = worker.stopping.get() {
        return Err(stopping.clone());
    }
    let snapshot = worker.member.feed().fresh()?;
    let permit = snapshot.admit(request, Timestamp::now())?;
    let Target::Ssh { address, .. } = &permit.resource().target else {
        let message = format!("this version of the worker cannot serve `{}`", permit.resource().name);
        return Err(Reason::new(Cause::Unsupported, message));
    };
    let local = worker.local.read()?;
    local.check_session(&snapshot, &permit)?;
    worker.spool.check_room()?;
    let certified = worker.host_certificates.get(&worker.member, &permit.resource().name);
    let (target, host_certificate) = tokio::try_join!(target::dial(address, &local), certified)?;
    Ok((permit, target, host_certificate))
}

impl Session {
    pub(crate) fn resource(&self) -> &Resource {
        self.claim.resource()
    }

    /// Returns when the session must end: from then on, nothing more may pass. Safe to cancel and call again.
    pub(crate) async fn revoked(&self) -> Reason {
        self.revoked.wait().await.clone()
    }

    /// A key, and the certificate that shows the user that this worker may carry the resource.
    pub(crate) fn host_certificate(&self) -> (&PrivateKey, &Certificate) {
        (self.worker.host_certificates.key(), &self.host_certificate)
    }

    /// The target's key as pinned for the whole cluster: `seen` itself, if this is the first use.
    pub(crate) async fn pin_host_key(&self, seen: &PublicKey) -> Result<PublicKey, Reason> {
        let request = HostKey { resource: self.resource().name.clone(), public_key: seen.to_string() };
        let pinned = control::call(self.control().pin_host_key(request)).await.map_err(control::unavailable)?;
        pinned.public_key.parse().map_err(malformed)
    }

    /// Starts the session for `login`, once the SSH transport has proved that the user holds `certificate`'s key.
    /// Whether the certificate can be trusted is checked here.
    pub(crate) async fn start_ssh(&self, login: &str, certificate: &Certificate) -> Result<SshStart<'_>, Reason> {
        let snapshot = self.worker.member.feed().fresh()?;
        let user = snapshot.state.trust().ssh_user(certificate, Timestamp::now()).map_err(limen_tunnel::distrusted)?;
        let claim = self.claim.request();
        // Otherwise the proxy would have checked one session and carried another.
        if identity_of(&user) != claim.user || claim.principal.as_deref() != Some(login) {
            let proved = format!("{} as `{}`", *user, login.escape_debug());
            return Err(Reason::new(
                Cause::BadCredential,
                format!("SSH logs in {proved}, which is not what the proxy was asked for"),
            ));
        }
        let permit = snapshot.admit(Request { expires: user.expires(), ..claim.clone() }, Timestamp::now())?;
        // The target was dialled under the claim.
        snapshot.recheck(&self.claim, Duration::ZERO, Timestamp::now())?;
        let (key, features) = (generate_ssh_key(), permit.features());
        let user_certificate = certificate.to_openssh().map_err(malformed)?;
        let login = SshLogin { user_certificate, public_key: key.public_key().to_string() };
        let (journal, credential) = self.start(permit, start_request::Protocol::Ssh(login)).await?;
        let start_reply::Outcome::Ssh(credential) = credential else { return Err(malformed("not an SSH certificate")) };
        Ok(SshStart { key, certificate: credential.certificate.parse().map_err(malformed)?, features, journal })
    }

    /// Has the control plane store `session.start`. The journal comes first: if the answer is lost, it carries the end.
    async fn start(
        &self,
        permit: Permit,
        protocol: start_request::Protocol,
    ) -> Result<(&Journal, start_reply::Outcome), Reason> {
        let Request { session, user, resource, principal, .. } = permit.request().clone();
        let _ = self.journal.set(self.worker.spool.begin(&session)?);
        let request = StartRequest {
            session: session.clone(),
            resource: resource.clone(),
            principal: principal.clone(),
            client_address: self.client_address.clone(),
            proxy: self.proxy_id.clone(),
            protocol: Some(protocol),
        };
        let reply = control::call(self.control().start(request)).await.map_err(control::unavailable)?;
        self.audited.store(true, Ordering::Relaxed);
        match reply.outcome.ok_or_else(|| malformed("an empty answer"))? {
            start_reply::Outcome::Refused(reason) => Err(reason),
            credential => {
                tracing::info!(session, user = user.to_string(), resource, principal, "session started");
                let _ = self.started.set(permit);
                Ok((self.journal.wait().await, credential))
            }
        }
    }

    /// Authorisation lasts as long as the session: this returns only after telling the protocol to stop.
    async fn watch(&self) -> Reason {
        let until_revoked = |permit| self.worker.member.feed().clone().revoked(permit, |now| self.check_locally(now));
        let watched = async {
            let permit = tokio::select! {
                permit = self.started.wait() => permit,
                reason = until_revoked(&self.claim) => return reason,
                () = sleep(START_DEADLINE) => {
                    let message = format!("the session did not start within {} s", START_DEADLINE.as_secs());
                    return Reason::new(Cause::ProtocolError, message);
                }
            };
            until_revoked(permit).await
        };
        let reason = tokio::select! {
            biased;
            reason = watched => reason,
            reason = self.worker.stopping.wait() => reason.clone(),
        };
        let _ = self.revoked.set(reason.clone());
        sleep(LAST_WORDS).await;
        reason
    }

    fn check_locally(&self, snapshot: &Snapshot) -> Result<(), Reason> {
        self.journal.get().map_or(Ok(()), Journal::check)?;
        let local = self.worker.local.recent()?;
        local.check_session(snapshot, &self.claim)?;
        match &self.resource().target {
            Target::Ssh { address, .. } => local.check_target(&address.host, self.dialled),
            _ => Ok(()),
        }
    }

    async fn finish(self, seen: Reason) {
        // The proxy may cut a stream first, but the watchdog knows more about why.
        let reason = self.revoked.get().cloned().unwrap_or(seen);
        let request = self.claim.request();
        if self.started.initialized() {
            let what = if reason.cause() == Cause::LocalPolicy { "rejected running session" } else { "session ended" };
            let rejection_reason = Some(reason.rejection_reason.as_str()).filter(|code| !code.is_empty());
            let Reason { message, detail, .. } = &reason;
            tracing::info!(session = request.session, cause = %reason.cause(), rejection_reason, reason = message, detail, "{what}");
        } else if !self.audited.load(Ordering::Relaxed) && reason.cause() != Cause::Closed {
            self.worker.auditor.denied(request, &self.client_address, &reason).await;
        }
        if let Some(journal) = self.journal.into_inner() {
            journal.end(reason);
        }
    }

    fn control(&self) -> SessionsClient<Channel> {
        SessionsClient::new(self.worker.member.control())
    }
}

/// An answer from the control plane that cannot be used.
pub(crate) fn malformed(detail: impl std::fmt::Display) -> Reason {
    Reason::new(Cause::ProtocolError, "the worker cannot use the control plane's answer").with_detail(detail)
}
