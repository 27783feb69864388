//! Opening the person's browser, and being the page that it comes back to.

use std::convert::Infallible;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

/// Fixed, because some providers match a redirect's port too.
pub(super) const PORTS: [u16; 3] = [8351, 8352, 8353];

/// Browsers open connections that they never use, so several are served at once.
const MAX_CONNECTIONS: usize = 32;
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 64 << 10;

const PAGE: &str = "<!doctype html><meta name=color-scheme content='light dark'><title>Limen</title>\
    <body style='font: 1.2rem system-ui; text-align: center; margin-top: 30vh'>\
    You can close this tab. Your terminal shows how the login went.";

/// Commands to try in turn, as in `BROWSER`: separated by colons, each with the URL as `%s` or last.
pub(crate) struct Browser(String);

impl Browser {
    /// Nothing where there is no screen for one, as in a remote shell.
    pub(crate) fn find() -> Option<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let desktop = || match std::env::consts::OS {
            "macos" => variable("SSH_CONNECTION").is_none().then_some("open"),
            _ => variable("DISPLAY").or_else(|| variable("WAYLAND_DISPLAY")).map(|_| "xdg-open"),
        };
        variable("BROWSER").or_else(|| desktop().map(str::to_owned)).map(Self)
    }

    /// The browser gets none of our streams, which may be ssh's or kubectl's, and Ctrl-C does not close it.
    pub(crate) fn open(&self, url: &str) {
        let started = self.0.split(':').find_map(|line| {
            let mut words = line.split_whitespace().map(|word| word.replace("%s", url));
            let mut command = Command::new(words.next()?);
            command.args(words).args((!line.contains("%s")).then_some(url));
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().ok()
        });
        if started.is_none() {
            eprintln!("Cannot run `{}`; set BROWSER, or open that address yourself.", crate::output::safe(&self.0));
        }
    }
}

pub(super) struct Callback(TcpListener);

impl Callback {
    pub(super) fn listen(ports: &[u16]) -> anyhow::Result<Self> {
        let listener = ports.iter().find_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).ok());
        listener.map(Self).with_context(|| {
            format!("cannot listen for the browser on any of the ports {ports:?}; free one, or pass --no-browser")
        })
    }

    pub(super) fn port(&self) -> anyhow::Result<u16> {
        Ok(self.0.local_addr()?.port())
    }

    /// The query that the browser comes back with, unless it takes too long. Any web page can call this port, so only
    /// a query with `state` counts. The control plane judges the rest.
    pub(super) fn receive(self, state: &str, patience: Duration) -> anyhow::Result<Option<String>> {
        self.0.set_nonblocking(true)?;
        let receive = async {
            let (listener, mut connections) = (tokio::net::TcpListener::from_std(self.0)?, JoinSet::new());
            loop {
                tokio::select! {
                    accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                        connections.spawn(answer(accepted?.0, format!("state={state}")));
                    }
                    Some(served) = connections.join_next() => if let Some(query) = served? {
                        return anyhow::Ok(query);
                    }
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { timeout(patience, receive).await.ok().transpose() })
    }
}

async fn answer(tcp: TcpStream, state_field: String) -> Option<String> {
    let query = OnceLock::new();
    let service = service_fn(|request: http::Request<_>| {
        let mut response = Response::new(String::new());
        match request.uri().query().filter(|_| request.uri().path() == "/callback") {
            Some(brought) if !brought.split('&').any(|field| field == state_field) => {
                *response.status_mut() = StatusCode::BAD_REQUEST;
                response
                    .body_mut()
                    .push_str("This page is from another login. Use the address that your terminal shows.");
            }
            Some(brought) => {
                query.get_or_init(|| brought.to_owned());
                response.body_mut().push_str(PAGE);
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/html"));
                response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
            }
            None => *response.status_mut() = StatusCode::NOT_FOUND,
        }
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let mut http = http1::Builder::new();
    let serving = http.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES).serve_connection(TokioIo::new(tcp), service);
    let _ = timeout(REQUEST_DEADLINE, serving).await;
    query.into_inner()
}
