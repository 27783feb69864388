//! Metrics, served at `/metrics` in Prometheus's text format. A daemon reads its figures afresh for each scrape.

use std::convert::Infallible;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use crate::{Lobby, daemon};

const MAX_SCRAPES: usize = 8;
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct MetricsArgs {
    /// Where to serve /metrics for Prometheus, in plain HTTP and to anyone who can connect [default: nowhere]
    #[arg(long, env = "LIMEN_METRICS_LISTEN", value_name = "ADDR")]
    metrics_listen: Option<SocketAddr>,
}

/// Where a daemon's figures come from.
pub trait Source: Send + Sync + 'static {
    fn measure(&self, page: &mut Page) -> impl Future<Output = anyhow::Result<()>> + Send;
}

/// The answer to one scrape. Names and labels are constants, so nothing needs escaping and no user can add a series.
#[derive(Default)]
pub struct Page {
    text: String,
    name: &'static str,
}

impl MetricsArgs {
    /// Serves in the background, if an address was given.
    pub fn serve(&self, source: Arc<impl Source>) -> anyhow::Result<()> {
        let Some(address) = self.metrics_listen else { return Ok(()) };
        let (listener, scrapes) = (daemon::listen(address, "--metrics-listen")?, Lobby::new(MAX_SCRAPES, DEADLINE));
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        let shared = Arc::new((source, scrapes));
        tokio::spawn(async move {
            loop {
                let ((tcp, _), shared) = (daemon::accept(&listener).await, shared.clone());
                tokio::spawn(async move {
                    let (source, scrapes) = &*shared;
                    let service = service_fn(|request| answer(&**source, request));
                    let serving = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(tcp), service);
                    scrapes.run(serving).await;
                });
            }
        });
        Ok(())
    }
}

async fn answer<B>(source: &impl Source, request: Request<B>) -> Result<Response<String>, Infallible> {
    let mut page = Page::default();
    let (status, text) = match request.uri().path() {
        "/metrics" => match source.measure(&mut page).await {
            Ok(()) => (StatusCode::OK, page.text),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".to_owned()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("text/plain; version=0.0.4"));
    Ok(response)
}

impl Page {
    pub fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Self {
        self.family(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &'static str) -> &mut Self {
        self.family(name, "counter", help)
    }

    /// A value of the gauge or counter that was named last.
    pub fn sample(&mut self, labels: &[(&'static str, &'static str)], value: impl Display) {
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}=\"{value}\"")).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        self.text += &format!("{}{labels} {value}\n", self.name);
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        self.name = name;
        self
    }
}
