//! HTTPS, for whatever is not one of Limen's own programs: a balancer's health check, or a person with `curl`.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::{Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use limen_identity::tls::{self, Roots};
use limen_identity::{files, pem_certificates, to_pem};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::Proxy;
use crate::port::TlsStream;

/// For the one request that a connection may make.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 * 1024;

pub(crate) fn load_certificate(chain: &Path, key: &Path) -> anyhow::Result<Arc<ServerConfig>> {
    let certificates =
        pem_certificates(&files::read_text(chain)?).with_context(|| format!("in `{}`", chain.display()))?;
    let private = PrivateKeyDer::from_pem_slice(files::read_text(key)?.as_bytes()).ok();
    let private = private.with_context(|| format!("`{}` holds no unencrypted PEM private key", key.display()))?;
    tls::web_server(certificates, private).context("--tls-key is not the key of --tls-cert")
}

pub(crate) async fn serve(proxy: &Proxy, tls: TlsStream) {
    let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(respond(proxy, &request))));
    let mut http = http1::Builder::new();
    let connection =
        http.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES).serve_connection(TokioIo::new(tls), service);
    let _ = tokio::time::timeout(DEADLINE, connection).await;
}

fn respond<B>(proxy: &Proxy, request: &Request<B>) -> Response<String> {
    let cas;
    let (status, text) = match request.uri().path() {
        "/readyz" if proxy.member.feed().fresh().is_ok() => (StatusCode::OK, "ready\n"),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "policy is stale\n"),
        // For a first `limen login`, which can trust it only if `--tls-cert` is one that the system does.
        "/ca.pem" if let Roots::Certificates(all) = proxy.member.feed().state().roots() => {
            cas = all.iter().map(|ca| to_pem(ca)).collect::<String>();
            (StatusCode::OK, &*cas)
        }
        _ => (StatusCode::NOT_FOUND, "This is a Limen proxy. Connect with the `limen` command.\n"),
    };
    let mut response = Response::new(text.to_owned());
    *response.status_mut() = status;
    response
}
