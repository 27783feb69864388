//! The SSH host certificates with which this worker shows users that it may carry a resource.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;
use limen_identity::generate_ssh_key;
use limen_schemas::wire::sessions_client::SessionsClient;
use limen_schemas::wire::{HostCertificateRequest, Reason};
use limen_tunnel::{Member, control};
use ssh_key::{Certificate, PrivateKey};

use crate::session::malformed;

const MAX_HELD: usize = 4096;

pub(crate) struct HostCertificates {
    /// Never written to disk: users trust the certificate, not the key.
    key: PrivateKey,
    held: Mutex<HashMap<String, Certificate>>,
}

impl HostCertificates {
    pub(crate) fn new() -> Self {
        Self { key: generate_ssh_key(), held: Mutex::default() }
    }

    pub(crate) fn key(&self) -> &PrivateKey {
        &self.key
    }

    /// A certificate for `resource` that has half its life left at least.
    pub(crate) async fn get(&self, member: &Member, resource: &str) -> Result<Certificate, Reason> {
        let held = || self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Timestamp::now().as_second().unsigned_abs();
        if let Some(young) = held().get(resource).filter(|held| now < held.valid_after().midpoint(held.valid_before()))
        {
            return Ok(young.clone());
        }
        let request =
            HostCertificateRequest { resource: resource.into(), public_key: self.key.public_key().to_string() };
        let issued = control::call(SessionsClient::new(member.control()).issue_host_certificate(request)).await;
        let certificate: Certificate = issued.map_err(control::unavailable)?.certificate.parse().map_err(malformed)?;
        let mut held = held();
        if held.len() >= MAX_HELD {
            held.clear();
        }
        held.insert(resource.into(), certificate.clone());
        Ok(certificate)
    }
}
