//! The service with which a worker carries sessions.

use limen_schemas::wire::start_reply::Outcome;
use limen_schemas::wire::*;
use tonic::{Request, Response};

use super::{Call, Services, done};
use crate::{Result, sessions};

#[tonic::async_trait]
impl sessions_server::Sessions for Services {
    async fn issue_host_certificate(
        &self,
        request: Request<HostCertificateRequest>,
    ) -> Result<Response<SshCertificate>> {
        let (call, request) = Call::open(request)?;
        sessions::hosts::certify(&call, &request).map(Response::new)
    }

    async fn issue_resource_certificate(
        &self,
        request: Request<ResourceCertificateRequest>,
    ) -> Result<Response<ResourceCertificate>> {
        let (call, request) = Call::open(request)?;
        sessions::hosts::certify_resource(&call, &request).map(Response::new)
    }

    async fn pin_host_key(&self, request: Request<HostKey>) -> Result<Response<HostKey>> {
        let (call, request) = Call::open(request)?;
        sessions::pin(&call, request).await.map(Response::new)
    }

    async fn start(&self, request: Request<StartRequest>) -> Result<Response<StartReply>> {
        let (call, request) = Call::open(request)?;
        let key = sessions::hashes::key(&call.cluster, &request.session);
        let start = sessions::Start::new(&call.live, request)?;
        let outcome = self.sessions.start(call, start).await?;
        // A worker may name any session, but only the one that carries it is given its key.
        let hash_key = if matches!(outcome, Outcome::Refused(_)) { Vec::new() } else { key }.into();
        Ok(Response::new(StartReply { outcome: Some(outcome), hash_key }))
    }

    async fn ship(&self, request: Request<Segment>) -> Result<Response<Done>> {
        let (call, segment) = Call::open(request)?;
        let _turn = self.shipping.take().await?;
        let shipment = sessions::Shipment::new(&call, &self.recordings, segment).await?;
        self.sessions.ship(call, shipment).await.map(done)
    }
}
