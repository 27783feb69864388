//! The service that logs people in from the command line.

use limen_schemas::wire::*;
use tonic::{Request, Response, Status};

use super::{Call, Services};
use crate::Result;
use crate::login::{self, Provider};

const NO_PROVIDER: &str = "this cluster has no single sign-on, since its control plane has no --oidc-issuer; \
    get a login from `limen-control-plane identity` on that host, or in a development stack from `limen dev login`";

#[tonic::async_trait]
impl sign_on_server::SignOn for Services {
    async fn describe(&self, request: Request<DescribeRequest>) -> Result<Response<DescribeReply>> {
        let (call, _) = Call::open(request)?;
        Ok(Response::new(DescribeReply {
            cluster: call.cluster.name.clone(),
            cluster_cas: call.live.keys.cluster.pem(),
            time_ms: jiff::Timestamp::now().as_millisecond(),
        }))
    }

    async fn begin(&self, request: Request<BeginLoginRequest>) -> Result<Response<BeginLoginReply>> {
        let (call, request) = Call::open(request)?;
        match login::begin(self.provider()?, &call, &request).await {
            Ok(reply) => Ok(Response::new(reply)),
            Err(refusal) => Err(refusal.record(&call.cluster, &call.peer).await),
        }
    }

    async fn finish(&self, request: Request<FinishLoginRequest>) -> Result<Response<FinishLoginReply>> {
        let (call, request) = Call::open(request)?;
        match login::finish(self.provider()?, &call, &request).await {
            Ok(reply) => Ok(Response::new(reply)),
            Err(refusal) => Err(refusal.record(&call.cluster, &call.peer).await),
        }
    }
}

impl Services {
    fn provider(&self) -> Result<&Provider> {
        self.provider.as_ref().ok_or_else(|| Status::failed_precondition(NO_PROVIDER))
    }
}
