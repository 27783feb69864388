//! The one port: reading each ClientHello, and sending the connection where its ALPN or its SNI says.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use limen_identity::KUBERNETES_SERVER_NAME;
use limen_identity::tls::{self, Protocol};
use limen_schemas::wire::Open;
use limen_tunnel::{Lobby, Member, Socket, daemon, frame, origin};
use rustls::ServerConfig;
use rustls::server::{Accepted, Acceptor};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::server::StartHandshake;

use crate::{Proxy, kubernetes, session, tunnel, web};

const MAX_CONNECTIONS: usize = 100_000;
const MAX_HANDSHAKES: usize = 2048;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const MAX_HELLO_BYTES: usize = 16 * 1024;

pub(crate) type TlsStream = tokio_rustls::server::TlsStream<Socket>;

/// What the proxy shows, to Limen's own programs and to others.
#[derive(Clone)]
struct Faces {
    cluster: Arc<ServerConfig>,
    /// Never the public certificate, since a kubeconfig names the cluster's CA.
    kubernetes: Arc<ServerConfig>,
    web: Arc<ServerConfig>,
}

/// A connection that has said what it is for.
enum Arrival {
    /// With the bytes read so far, since its TLS ends at the control plane.
    Control(TcpStream, Vec<u8>),
    Tunnel(TlsStream),
    Session(TlsStream, Open),
    Kubernetes(TlsStream, kubernetes::First),
    Web(TlsStream),
}

pub(crate) async fn serve(
    proxy: &Arc<Proxy>,
    listener: TcpListener,
    public: Option<Arc<ServerConfig>>,
) -> anyhow::Result<Infallible> {
    let mut feed = proxy.member.feed().clone();
    while feed.latest().is_none() {
        feed.tick().await;
    }
    let mut certificate = proxy.member.certificate();
    let mut faces = Faces::new(&proxy.member, public.clone())?;
    let lobby = Arc::new(Lobby::new(MAX_HANDSHAKES, HANDSHAKE_DEADLINE));
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    tracing::info!(address = %listener.local_addr()?, "listening");
    loop {
        tokio::select! {
            (tcp, peer) = daemon::accept(&listener) => {
                let Ok(place) = room.clone().try_acquire_owned() else {
                    tracing::warn!(%peer, "rejected connection: {MAX_CONNECTIONS} are open");
                    continue;
                };
                let (proxy, lobby, faces) = (proxy.clone(), lobby.clone(), faces.clone());
                tokio::spawn(async move {
                    let _place = place;
                    match lobby.run(greet(tcp, faces)).await.unwrap_or(Err(io::ErrorKind::TimedOut.into())) {
                        Ok(arrival) => dispatch(&proxy, arrival, peer).await,
                        Err(error) => tracing::debug!(%peer, %error, "handshake failed"),
                    }
                });
            }
            Ok(()) = certificate.changed() => faces = Faces::new(&proxy.member, public.clone())?,
        }
    }
}

async fn greet(mut tcp: TcpStream, faces: Faces) -> io::Result<Arrival> {
    let (hello, bytes) = read_hello(&mut tcp).await?;
    let protocol = hello.client_hello().alpn().and_then(|mut offered| offered.find_map(Protocol::from_alpn));
    let is_kubectl = hello.client_hello().server_name() == Some(KUBERNETES_SERVER_NAME);
    let accept = |tcp: TcpStream, face| StartHandshake::from_parts(hello, Socket::from(tcp)).into_stream(face);
    Ok(match protocol {
        Some(Protocol::Control) => Arrival::Control(tcp, bytes),
        Some(Protocol::Tunnel) => Arrival::Tunnel(accept(tcp, faces.cluster).await?),
        Some(Protocol::Session) => {
            let mut tls = accept(tcp, faces.cluster).await?;
            let open = frame::read(&mut tls).await?;
            Arrival::Session(tls, open)
        }
        None if is_kubectl => {
            let mut tls = accept(tcp, faces.kubernetes).await?;
            let first = kubernetes::read_first(&mut tls).await?;
            Arrival::Kubernetes(tls, first)
        }
        None => Arrival::Web(accept(tcp, faces.web).await?),
    })
}

async fn read_hello(tcp: &mut TcpStream) -> io::Result<(Accepted, Vec<u8>)> {
    let (mut acceptor, mut bytes) = (Acceptor::default(), Vec::with_capacity(2048));
    loop {
        let seen = bytes.len();
        if tcp.take((MAX_HELLO_BYTES - seen) as u64).read_buf(&mut bytes).await? == 0 {
            return Err(io::Error::other("no whole ClientHello came"));
        }
        let mut unseen = &bytes[seen..];
        while !unseen.is_empty() && acceptor.read_tls(&mut unseen)? > 0 {}
        if let Some(hello) = acceptor.accept().map_err(|(error, _alert)| io::Error::other(error))? {
            return Ok((hello, bytes));
        }
    }
}

async fn dispatch(proxy: &Proxy, arrival: Arrival, peer: SocketAddr) {
    match arrival {
        Arrival::Control(tcp, hello) => {
            if let Err(error) = splice(proxy, tcp, [origin::preamble(peer.ip()), hello].concat()).await {
                tracing::debug!(%peer, error = format!("{error:#}"), "a connection to the control plane failed");
            }
        }
        Arrival::Tunnel(tls) => tunnel::serve(proxy, tls, peer).await,
        Arrival::Session(tls, open) => proxy.sessions.track_future(session::serve(proxy, tls, open, peer)).await,
        Arrival::Kubernetes(tls, first) => {
            proxy.sessions.track_future(kubernetes::serve(proxy, tls, first, peer)).await
        }
        Arrival::Web(tls) => web::serve(proxy, tls, peer).await,
    }
}

/// Passes bytes that the proxy can neither read nor forge, until either side stops.
async fn splice(proxy: &Proxy, mut client: TcpStream, hello: Vec<u8>) -> anyhow::Result<()> {
    let mut control_plane = proxy.member.route().tcp().await?;
    control_plane.write_all(&hello).await?;
    let ((mut from_client, mut to_client), (mut from_control, mut to_control)) =
        (client.split(), control_plane.split());
    tokio::select! {
        copied = tokio::io::copy(&mut from_client, &mut to_control) => copied?,
        copied = tokio::io::copy(&mut from_control, &mut to_client) => copied?,
    };
    Ok(())
}

impl Faces {
    fn new(member: &Member, public: Option<Arc<ServerConfig>>) -> Result<Self, rustls::Error> {
        let chain = vec![member.certificate().borrow().der.clone()];
        let cluster = tls::server(&[Protocol::Tunnel, Protocol::Session], chain.clone(), member.key())?;
        let kubernetes = tls::web_server(chain, member.key().private())?;
        Ok(Self { cluster, web: public.unwrap_or_else(|| kubernetes.clone()), kubernetes })
    }
}
