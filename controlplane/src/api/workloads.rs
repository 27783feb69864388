//! The service for workloads that have no certificate yet.

use limen_schemas::wire::workloads_server::Workloads;
use limen_schemas::wire::{BotLoginRequest, ChallengeReply, ChallengeRequest, Credentials};
use tonic::{Request, Response};

use super::{Call, Services};
use crate::Result;
use crate::workload::bots;

#[tonic::async_trait]
impl Workloads for Services {
    async fn challenge(&self, request: Request<ChallengeRequest>) -> Result<Response<ChallengeReply>> {
        let (call, request) = Call::open(request)?;
        self.attestor.challenge(&call, &request.grant).await.map(Response::new)
    }

    async fn log_in(&self, request: Request<BotLoginRequest>) -> Result<Response<Credentials>> {
        let (call, request) = Call::open(request)?;
        bots::log_in(&self.attestor, &call, request).await.map(Response::new)
    }
}
