//! Host identity: how a user knows the worker, and how a worker knows a target that policy gives no key for.

use std::time::Duration;

use jiff::Timestamp;
use limen_identity::Name;
use limen_schemas::wire::{
    HostCertificateRequest, HostKey, ResourceCertificate, ResourceCertificateRequest, SshCertificate,
};
use limen_snapshot::{HostTrust, Kind, Resource, Target};
use limen_tunnel::check_host;
use ssh_key::{HashAlg, PublicKey};
use tonic::Status;

use crate::api::Call;
use crate::audit::Event;
use crate::cluster::Change;
use crate::store::sql;
use crate::{Result, internal, quoted};

const HOST_CERTIFICATE_TTL: Duration = Duration::from_hours(1);
const MAX_KEY_BYTES: usize = 8 << 10;

pub(crate) fn certify(call: &Call, request: &HostCertificateRequest) -> Result<SshCertificate> {
    let (key, resource) = (public_key(&request.public_key)?, carried(call, &request.resource, &[Kind::Ssh])?);
    check_host(resource, request.host.as_deref()).map_err(|reason| Status::invalid_argument(reason.message))?;
    let name = request.host.as_ref().map_or_else(|| resource.name.clone(), |host| format!("{host}.{}", resource.name));
    let ca = &call.live.keys.ssh_host.signer;
    let certificate = ca.issue_host(&call.cluster.name, &name, &key, Timestamp::now(), HOST_CERTIFICATE_TTL);
    Ok(SshCertificate { certificate: certificate.map_err(internal)?.to_openssh().map_err(internal)? })
}

pub(crate) fn certify_resource(call: &Call, request: &ResourceCertificateRequest) -> Result<ResourceCertificate> {
    let name = Name::Resource(carried(call, &request.resource, &[Kind::Tcp, Kind::Postgres])?.name.clone());
    let (ca, now) = (&call.live.keys.cluster.signer, Timestamp::now());
    let issued = ca.issue(&call.cluster.name, &name, &[], &request.public_key, now, HOST_CERTIFICATE_TTL);
    let issued = issued.map_err(|error| Status::invalid_argument(error.to_string()))?;
    Ok(ResourceCertificate { certificate: issued.der.to_vec().into() })
}

/// The key pinned for the resource at its present address, which is the one offered if there was none.
pub(crate) async fn pin(call: &Call, offered: HostKey) -> Result<HostKey> {
    let (key, resource) = (public_key(&offered.public_key)?, carried(call, &offered.resource, &[Kind::Ssh])?);
    let Target::Ssh { address, host_trust: HostTrust::FirstUse } = &resource.target else {
        return Err(Status::failed_precondition(format!("policy gives the host keys of `{}`", resource.name)));
    };
    let (name, address) = (&resource.name, address.to_string());
    let select = || sql!("SELECT public_key FROM host_keys WHERE resource = $1 AND address = $2", name, &address);
    let pinned = |(public_key,)| HostKey { resource: name.clone(), public_key };
    if let Some(row) = call.cluster.read().await?.one(select()).await? {
        return Ok(pinned(row));
    }

    let mut change = call.begin().await?;
    if let Some(row) = change.db.one(select()).await? {
        return Ok(pinned(row));
    }
    let (worker, text) = (call.component()?, key.to_openssh().map_err(internal)?);
    change.db.run(sql!("INSERT INTO host_keys VALUES ($1, $2, $3)", name, &address, &text)).await?;
    change.audit(
        Event::new("host_key.pin")
            .with("resource", &**name)
            .with("address", &*address)
            .with("public_key", &*text)
            .with("fingerprint", key.fingerprint(HashAlg::Sha256).to_string())
            .with("worker", &*worker.name)
            .with("worker_id", &*worker.id),
    );
    change.commit().await.map(|()| pinned((text,)))
}

pub(crate) async fn forget(mut change: Change<'_>, resource: &str, by: &str) -> Result<()> {
    let delete = sql!("DELETE FROM host_keys WHERE resource = $1 RETURNING address, public_key", resource);
    let forgotten: Vec<(String, String)> = change.db.all(delete).await?;
    if forgotten.is_empty() {
        return Err(Status::not_found(format!("no host key is pinned for {}", quoted(resource))));
    }
    for (address, key) in forgotten {
        let event = Event::new("host_key.forget").with("by", by).with("resource", resource);
        change.audit(event.with("address", address).with("public_key", key));
    }
    change.commit().await
}

/// To a worker, a resource that does not exist and one of another grant look the same.
fn carried<'a>(call: &'a Call, name: &str, kinds: &[Kind]) -> Result<&'a Resource> {
    let (policy, worker) = (call.live.policy(), call.component()?);
    let carries = |resource: &&Resource| policy.grant(&worker.grant).is_some_and(|grant| resource.carried_by(grant));
    let resource = policy.resource(name).filter(carries).filter(|resource| kinds.contains(&resource.kind()));
    resource
        .ok_or_else(|| Status::permission_denied(format!("{worker} may not carry such sessions to {}", quoted(name))))
}

/// Less its comment.
pub(super) fn public_key(text: &str) -> Result<PublicKey> {
    let key = Some(text).filter(|text| text.len() <= MAX_KEY_BYTES).and_then(|text| PublicKey::from_openssh(text).ok());
    let key = key.ok_or_else(|| Status::invalid_argument("the key is not an OpenSSH public key"))?;
    Ok(key.key_data().clone().into())
}
