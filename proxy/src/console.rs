//! Passing a browser's requests to the control plane, which renders the console.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming};
use limen_identity::tls::Protocol;
use limen_schemas::wire::console_client::ConsoleClient;
use limen_schemas::wire::{WebReply, WebRequest};
use limen_tunnel::{Member, control};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tonic::codegen::tokio_stream::Stream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

/// All that the control plane is told of.
const HEADERS: [&str; 4] = ["cookie", "host", "origin", "sec-fetch-site"];

const MAX_FORM_BYTES: usize = 16 << 10;
const FORM_DEADLINE: Duration = Duration::from_secs(10);

/// For the start of an answer, which may wait for an identity provider.
const ANSWER_DEADLINE: Duration = Duration::from_secs(30);

/// One connection of a browser.
pub(crate) struct Passage<'a> {
    member: &'a Member,
    client: IpAddr,
    /// Its own, so that a browser that stops reading uses up nobody else's window, least of all the snapshot's.
    channel: OnceCell<Channel>,
}

pub(crate) struct Chunks(Streaming<WebReply>);

impl<'a> Passage<'a> {
    pub(crate) fn new(member: &'a Member, client: IpAddr) -> Self {
        Self { member, client, channel: OnceCell::new() }
    }

    pub(crate) async fn pass(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Chunks>, (StatusCode, &'static str)> {
        let (head, body) = request.into_parts();
        let body = match timeout(FORM_DEADLINE, Limited::new(body, MAX_FORM_BYTES).collect()).await {
            Ok(Ok(body)) => body.to_bytes(),
            Ok(Err(_)) => return Err((StatusCode::PAYLOAD_TOO_LARGE, "A form may have 16 KiB at most.\n")),
            Err(_) => return Err((StatusCode::REQUEST_TIMEOUT, "The form took too long to arrive.\n")),
        };
        let header =
            |name: &str| Some((name.into(), String::from_utf8_lossy(head.headers.get(name)?.as_bytes()).into()));
        let request = WebRequest {
            method: head.method.to_string(),
            target: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
            headers: HEADERS.into_iter().filter_map(header).collect(),
            body,
            client_address: self.client.to_string(),
        };
        control::within(ANSWER_DEADLINE, self.ask(request)).await.map_err(|status| {
            tracing::debug!(client = %self.client, error = control::describe(&status), "the console is unavailable");
            (
                StatusCode::SERVICE_UNAVAILABLE,
                "The console is unavailable: the control plane did not answer this proxy.\n",
            )
        })
    }

    async fn ask(&self, request: WebRequest) -> Result<Response<Chunks>, Status> {
        let dial = async || {
            let tls = self.member.tls(Protocol::Control).map_err(|error| Status::internal(error.to_string()))?;
            Ok::<_, Status>(control::channel(self.member.route().clone(), tls))
        };
        let channel = self.channel.get_or_try_init(dial).await?.clone();
        let mut replies = ConsoleClient::new(channel).serve(request).await?.into_inner();
        let first = replies.message().await?.ok_or_else(|| Status::internal("the answer is empty"))?;
        let head = Response::builder().status(u16::try_from(first.status).unwrap_or_default());
        let head = first.headers.into_iter().fold(head, |head, header| head.header(header.name, header.value));
        head.body(Chunks(replies)).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Body for Chunks {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.0).poll_next(context).map_ok(|reply| Frame::data(reply.body)).map_err(io::Error::other)
    }
}
