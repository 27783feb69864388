//! Single sign-on. `flow` turns the provider's word into an `Account`; here the command line gets certificates for one.
//!
//! The browser comes back to the person's own machine, and the code reaches us inside TLS that the proxy only splices.

pub(crate) mod accounts;
mod claims;
mod client;
mod flow;
mod provider;
mod settings;

use limen_identity::{Fingerprint, LoginKeys, User};
use limen_schemas::wire::{BeginLoginReply, BeginLoginRequest, Credentials, FinishLoginReply, FinishLoginRequest};
use ssh_key::HashAlg;
use tonic::Status;

use self::accounts::Account;
pub(crate) use self::flow::Refusal;
pub(crate) use self::provider::{Progress, Provider};
pub use self::settings::SignOnArgs;
use crate::api::Call;
use crate::audit::Event;
use crate::{Result, people, usage};

pub(crate) async fn begin(
    provider: &Provider,
    call: &Call,
    request: &BeginLoginRequest,
) -> Result<BeginLoginReply, Refusal> {
    let holder = holder(&keys(call, &request.ssh_public_key)?);
    if request.prefer_device
        && let Some(begun) = provider.begin_device(&call.cluster, &holder).await?
    {
        return Ok(begun);
    }
    let port = u16::try_from(request.port).map_err(|_| Status::invalid_argument("a port is 65535 at most"))?;
    Ok(provider.begin(&call.cluster, &holder, &format!("http://127.0.0.1:{port}/callback")).await?)
}

pub(crate) async fn finish(
    provider: &Provider,
    call: &Call,
    request: &FinishLoginRequest,
) -> Result<FinishLoginReply, Refusal> {
    let keys = keys(call, &request.ssh_public_key)?;
    match provider.finish(&call.cluster, &holder(&keys), &request.flow, &request.query).await? {
        Progress::Waiting { slow_down } => Ok(FinishLoginReply { credentials: None, slow_down }),
        Progress::Done(account) => {
            let credentials = log_in(call, &account, &keys).await.map_err(|status| Refusal::of(&account, status))?;
            Ok(FinishLoginReply { credentials: Some(credentials), slow_down: false })
        }
    }
}

async fn log_in(call: &Call, account: &Account, keys: &LoginKeys) -> Result<Credentials> {
    let Account { issuer, subject, address, groups } = account;
    let mut change = call.begin().await?;
    account.admit(&mut change)?;
    let user = User::Person { address: address.clone(), idp_groups: groups.clone() };
    let ttl = change.live.policy().sessions().login_ttl;
    let issued = people::certify(&mut change, user, keys, ttl).await?;
    usage::note_login(&mut change, address, groups, issued.summary()).await?;
    let event = Event::new("user.login").with("user", &**address).with("issuer", &**issuer).with("subject", &**subject);
    let event = issued.describe(event.with("idp_groups", groups.clone()));
    change.audit(call.peer.note(event));
    let credentials = issued.credentials(&change.live)?;
    change.commit().await?;
    Ok(credentials)
}

/// Whoever steals a login's code, even with its sealed flow, cannot have other keys certified with it.
fn holder(keys: &LoginKeys) -> String {
    format!("keys {} {}", Fingerprint::of(&keys.tls), keys.ssh.fingerprint(HashAlg::Sha256))
}

/// The keys that a caller wants certified. It has proved the TLS key in the handshake.
pub(crate) fn keys(call: &Call, ssh_public_key: &str) -> Result<LoginKeys> {
    let ssh = ssh_public_key.parse().map_err(|_| Status::invalid_argument("the SSH key is not in OpenSSH's form"))?;
    let tls = call.peer.presented.public_key().ok_or_else(|| Status::unauthenticated("no key was proved"))?;
    Ok(LoginKeys { tls, ssh })
}
