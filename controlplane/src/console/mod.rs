//! The web console. A proxy passes on each request of a browser; here it is admitted, routed and answered.
//!
//! `routes` says who may ask for what. A handler gets a `Visit`, whose `Call` is the person's, so the console decides
//! and audits with the code that the API does.

mod access;
mod actions;
mod audit;
mod components;
mod files;
mod graph;
mod jobs;
mod logins;
mod paging;
mod player;
mod releases;
mod render;
mod reply;
mod routes;
mod sessions;
mod sign_on;
mod visit;

use std::sync::Arc;
use std::time::Instant;

use limen_schemas::wire::{Invitation, InviteRequest, WebReply, WebRequest, console_server};
use tokio::time::timeout;
use tonic::{Code, Request, Response, Status};

pub(crate) use self::access::{PolicyPages, Repository};
use self::logins::Key;
pub(crate) use self::player::Viewings;
use self::render::Frame;
use self::reply::Reply;
use self::visit::{Asked, Visit};
use crate::api::{Call, Need, RECHECK, Replies, Services, Stream, Throttle};
use crate::audit::{Event, Source};
use crate::{Result, quoted};

const HOME: &str = "/console/";

#[derive(Clone)]
pub(crate) struct Console {
    services: Arc<Services>,
    /// Not the API's, so that browsers cannot use up the share of components that are joining.
    throttle: Arc<Throttle>,
}

#[tonic::async_trait]
impl console_server::Console for Console {
    type ServeStream = Stream<WebReply>;

    async fn serve(&self, request: Request<WebRequest>) -> Result<Response<Stream<WebReply>>> {
        let ((proxy, request), console) = (Call::open(request)?, self.clone());
        let asked = Arc::new(Asked::new(request));
        Ok(proxy.stream(|proxy, replies| async move { console.answer(&proxy, &asked, &replies).await }))
    }

    async fn invite(&self, request: Request<InviteRequest>) -> Result<Response<Invitation>> {
        let (call, _) = Call::open(request)?;
        sign_on::invite(&call).await.map(Response::new)
    }
}

impl Console {
    pub(crate) fn new(services: Arc<Services>) -> Self {
        Self { services, throttle: Arc::new(Throttle::new(Instant::now())) }
    }

    async fn answer(&self, proxy: &Call, asked: &Arc<Asked>, replies: &Replies<WebReply>) -> Result<()> {
        let (route, mut frame) = (routes::find(asked), Frame::new(proxy, asked, self.services.provider.is_some()));
        let key = Key::shown(&proxy.cluster, asked).filter(|_| route.need != Need::Proof);
        let visit = async {
            let call = match &key {
                Some(key) => {
                    let call = logins::call(proxy, asked, key).await?;
                    frame.greet(&call, key)?;
                    asked.check_forgery(key)?;
                    call.needing(route.need)?
                }
                None => self.stranger(proxy, asked, route.need).await?,
            };
            let (asked, services, proxy) = (asked.clone(), self.services.clone(), proxy.component()?.clone());
            (route.handler)(Visit { call, services, proxy, asked, pattern: route.path }).await
        };
        let reply = match visit.await.and_then(|reply| reply.rendered(&frame)) {
            Ok(reply) => reply,
            Err(status) => {
                if key.is_some() && status.code() == Code::PermissionDenied {
                    let event = Event::new("call.refused").with("by", frame.user()).with("reason", status.message());
                    let event = event.with("method", format!("{} {}", route.method, route.path));
                    proxy.cluster.refuse(Source::Known, proxy.stranger(asked.client).peer.note(event)).await;
                }
                Reply::failure(&status).rendered(&frame)?
            }
        };
        match key.filter(|_| reply.is_stream()) {
            None => reply.send(replies).await,
            Some(key) => tokio::select! {
                refusal = refused(proxy, asked, &key, route.need) => Err(refusal),
                sent = reply.send(replies) => sent,
            },
        }
    }

    /// So far the request has cost the database nothing.
    async fn stranger(&self, proxy: &Call, asked: &Asked, need: Need) -> Result<Call> {
        let call = proxy.stranger(asked.client);
        // A flood must not keep from anyone the script that closes their page at a lock.
        if !(asked.path.starts_with(files::ASSETS_PATH) && Key::shown(&call.cluster, asked).is_some()) {
            self.throttle.pass(&call.cluster, &call.peer, "Console/Serve").await?;
        }
        if need == Need::Proof { Ok(call) } else { Err(Status::unauthenticated("")) }
    }
}

/// Waits until a request would no longer be admitted.
async fn refused(proxy: &Call, asked: &Asked, key: &Key, need: Need) -> Status {
    let mut lives = proxy.cluster.watch();
    loop {
        let _ = timeout(RECHECK, lives.changed()).await;
        if let Err(refusal) = logins::call(proxy, asked, key).await.and_then(|call| call.needing(need)) {
            return refusal;
        }
    }
}

async fn no_such_page(visit: Visit) -> Result<Reply> {
    Err(Status::not_found(format!("the console has no page {}", quoted(&visit.asked.path))))
}
