//! The services for certificate jobs: one for workers, and one for admins.

use limen_schemas::wire::*;
use tonic::{Request, Response};

use super::{Call, Services, Stream, done};
use crate::{Result, jobs};

#[tonic::async_trait]
impl jobs_server::Jobs for Services {
    async fn next(&self, request: Request<NextJobRequest>) -> Result<Response<NextJobReply>> {
        let (call, request) = Call::open(request)?;
        Ok(Response::new(NextJobReply { job: jobs::next(&call, self.jobs, request).await? }))
    }

    async fn issue(&self, request: Request<IssueRequest>) -> Result<Response<IssueReply>> {
        let (call, request) = Call::open(request)?;
        jobs::issue(&call, self.jobs, &request).await.map(Response::new)
    }

    async fn progress(&self, request: Request<JobProgress>) -> Result<Response<Done>> {
        let (call, report) = Call::open(request)?;
        jobs::progress(&call, self.jobs, &report).await.map(done)
    }
}

#[tonic::async_trait]
impl certificates_server::Certificates for Services {
    type ListJobsStream = Stream<JobInfo>;

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Result<Response<Stream<JobInfo>>> {
        let ((call, request), settings) = (Call::open(request)?, self.jobs);
        Ok(call.stream(|call, replies| async move {
            for job in jobs::list(&call, settings, &request).await? {
                replies.send(job).await?;
            }
            Ok(())
        }))
    }

    async fn show_job(&self, request: Request<JobRequest>) -> Result<Response<JobInfo>> {
        let (call, request) = Call::open(request)?;
        jobs::show(&call, self.jobs, &request.job).await.map(Response::new)
    }

    async fn rerun_job(&self, request: Request<JobRequest>) -> Result<Response<JobInfo>> {
        let (call, request) = Call::open(request)?;
        jobs::rerun(&call, self.jobs, &request.job).await.map(Response::new)
    }
}
