//! The one way that workers, proxies and the CLI open a connection towards the cluster.

use std::error::Error;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, io};

use http::Uri;
use http::uri::Authority;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use limen_identity::tls;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use crate::socket::Socket;

/// For TCP, and again for TLS.
const DEADLINE: Duration = Duration::from_secs(4);

pub type TlsStream = tokio_rustls::client::TlsStream<Socket>;

/// `HOST:PORT`, where the port is 443 if left out.
#[derive(Clone, Debug)]
pub struct Address {
    uri: Uri,
    name: ServerName<'static>,
}

/// Where to dial: the first of these addresses that answers.
#[derive(Clone, Debug)]
pub struct Route {
    addresses: Vec<Address>,
    /// The index of the address to try first, shared between clones.
    preferred: Arc<AtomicUsize>,
    /// Whether `HTTPS_PROXY` and `NO_PROXY` apply.
    egress: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot reach {0}: {1}")]
    Unreachable(String, String),
    #[error("cannot trust {0}: {1}")]
    Untrusted(String, String),
}

impl Route {
    /// To a proxy, whose certificate must name `name`, or else the address's host.
    pub fn to_proxy(mut address: Address, name: Option<ServerName<'static>>) -> Self {
        address.name = name.unwrap_or(address.name);
        Self { addresses: vec![address], preferred: Arc::default(), egress: true }
    }

    /// From a proxy to the control plane, which is never behind an HTTP proxy.
    pub fn to_control_plane(addresses: Vec<Address>) -> Self {
        Self { addresses, preferred: Arc::default(), egress: false }
    }

    pub async fn tcp(&self) -> Result<TcpStream, DialError> {
        self.first(|address| self.connect(address)).await
    }

    pub async fn tls(&self, config: &Arc<ClientConfig>) -> Result<TlsStream, DialError> {
        self.first(|address| async move {
            let handshake =
                TlsConnector::from(config.clone()).connect(address.name.clone(), self.connect(address).await?.into());
            let answer = timeout(DEADLINE, handshake).await.map_err(|_| address.unreachable("no answer to TLS"))?;
            answer.map_err(|error| match tls::distrust(&error) {
                Some(why) => DialError::Untrusted(address.to_string(), why.to_string()),
                None => address.unreachable(error),
            })
        })
        .await
    }

    async fn first<'a, T, F>(&'a self, attempt: impl Fn(&'a Address) -> F) -> Result<T, DialError>
    where
        F: Future<Output = Result<T, DialError>>,
    {
        let mut failure = DialError::Unreachable("the cluster".into(), "no address was given".into());
        let in_turn = self.addresses.iter().enumerate().cycle().skip(self.preferred.load(Ordering::Relaxed));
        for (index, address) in in_turn.take(self.addresses.len()) {
            let demotion = Demotion(self, index);
            match attempt(address).await {
                Ok(connected) => {
                    std::mem::forget(demotion);
                    return Ok(connected);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn connect(&self, address: &Address) -> Result<TcpStream, DialError> {
        let mut direct = HttpConnector::new();
        direct.enforce_http(false);
        let connecting = async {
            match self.egress.then(|| http_proxy_for(&address.uri)).flatten() {
                None => direct.oneshot(address.uri.clone()).await.map_err(|error| root_cause(&error)),
                Some(proxy) if proxy.uri().scheme_str() != Some("http") => {
                    Err("HTTPS_PROXY must be an `http://` address".to_owned())
                }
                Some(proxy) => {
                    let mut tunnel = Tunnel::new(proxy.uri().clone(), direct);
                    if let Some(password) = proxy.basic_auth() {
                        tunnel = tunnel.with_auth(password.clone());
                    }
                    let connected = tunnel.oneshot(address.uri.clone()).await;
                    connected.map_err(|error| format!("through the HTTP proxy {}: {}", proxy.uri(), root_cause(&error)))
                }
            }
        };
        let answer = timeout(DEADLINE, connecting).await.map_err(|_| address.unreachable("no answer"))?;
        let tcp = answer.map_err(|why| address.unreachable(why))?.into_inner();
        tune(&tcp).map_err(|error| address.unreachable(error))?;
        Ok(tcp)
    }
}

fn http_proxy_for(uri: &Uri) -> Option<Intercept> {
    // The matcher takes `*` for every name but for no IP address, unlike curl and Go.
    let exempt = std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy")).unwrap_or_default();
    if exempt.split(',').any(|entry| entry.trim() == "*") { None } else { Matcher::from_env().intercept(uri) }
}

/// When dropped, moves a route's preference past an address. A caller whose own deadline passes first drops its
/// attempt, and would otherwise wait on the same silent address every time.
struct Demotion<'a>(&'a Route, usize);

impl Drop for Demotion<'_> {
    fn drop(&mut self) {
        let Self(route, index) = *self;
        let next = (index + 1) % route.addresses.len();
        let _ = route.preferred.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed);
    }
}

/// Sets a socket up for carrying keystrokes beside bulk data, and for noticing a peer that has vanished.
pub fn tune(tcp: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(tcp);
    socket.set_tcp_nodelay(true)?;
    // What waits in the kernel cannot be overtaken by another stream's keystroke.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(128 * 1024)?;
    let (idle, interval) = (Duration::from_secs(15), Duration::from_secs(5));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(3))
}

/// `error` and all that caused it.
pub(crate) fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl Address {
    fn unreachable(&self, why: impl ToString) -> DialError {
        DialError::Unreachable(self.to_string(), why.to_string())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let authority: Authority = text.parse().ok()?;
            let host = authority.host();
            let port: u16 = match text.strip_prefix(host)? {
                "" => 443,
                port => port.strip_prefix(':')?.parse().ok()?,
            };
            let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).ok()?;
            Some(Self { uri: format!("https://{host}:{port}").parse().ok()?, name })
        };
        parse().ok_or_else(|| format!("`{}` is not HOST:PORT", text.escape_debug()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.uri.authority().map_or("", Authority::as_str))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_gives_up_on_a_silent_address_tries_the_next_one_first() {
        let route = Route::to_control_plane(["silent:1", "healthy:1"].map(|text| text.parse().unwrap()).into());
        let attempt = |address: &Address| {
            let host = address.to_string();
            async { if host == "silent:1" { std::future::pending().await } else { Ok(host) } }
        };
        assert!(timeout(DEADLINE, route.first(attempt)).await.is_err());
        assert_eq!(timeout(DEADLINE, route.clone().first(attempt)).await.unwrap().unwrap(), "healthy:1");
    }

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for (text, meant) in [("edge.example.com", "edge.example.com:443"), ("[::1]:3443", "[::1]:3443")] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), meant);
        }
        for text in ["", "https://edge:443", "edge:port", "edge:70000", "me@edge:443", "::1", "two words:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
