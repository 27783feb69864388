//! Listening: TLS, and then gRPC through the gate.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use jiff::Timestamp;
use limen_identity::tls::{self, Protocol};
use limen_identity::{Name, Presented, TlsKey, files};
use limen_tunnel::{Lobby, daemon, identity_of, origin};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::api::{Batches, Gate, Peer, Services};
use crate::args::{Serve, Storage};
use crate::cluster::{CA_FILE, Cluster};
use crate::console::{PolicyPages, Repository, Viewings};
use crate::fleet::{Enroller, Followers};
use crate::login::Provider;
use crate::sessions::Recordings;
use crate::store::Turns;
use crate::sweep;
use crate::workload::Attestor;

const HANDSHAKE: Duration = Duration::from_secs(5);

/// How long a connection without a good certificate may last, and how many of those, or of handshakes, there may be.
/// All that a proxy splices shares its address, so there is no cap for each address.
const STRANGER_LIFETIME: Duration = Duration::from_secs(20);
const MAX_STRANGERS: usize = 4096;

/// Segments, and reports of refusals, that are being stored.
const SEGMENTS_AT_ONCE: usize = 32;
const REPORTS_AT_ONCE: usize = 4;

const PING: Duration = Duration::from_secs(10);
const CERTIFICATE_TTL: Duration = Duration::from_hours(2);

/// How long a stop waits for the database to note that every component is now disconnected.
const PARTING: Duration = Duration::from_secs(1);

pub(crate) async fn run(storage: &Storage, args: Serve, stop: CancellationToken) -> anyhow::Result<()> {
    let (dir, settings) = (storage.dir()?, args.join_settings()?);
    let provider = Provider::new(&args.sign_on)?;
    let repository = Repository::new(args.policy_url.as_deref())?;
    let pipeline = args.export.open().await?;
    let listener = daemon::listen(args.listen, "--listen")?;
    let cluster = Cluster::open(storage, args.first_release.as_deref()).await?;
    let followers = Followers::spawn(cluster.clone(), stop.clone());
    let recordings = Recordings::open(dir.join("recordings"), cluster.clone(), pipeline.bucket.clone())?;
    args.metrics.serve(pipeline.start(&cluster, &recordings).await.map_err(crate::plainly)?)?;
    let services = Services {
        attestor: Attestor::new(&args.sts_region)?,
        enroller: Enroller::new(settings),
        followers: followers.clone(),
        policy_pages: PolicyPages::spawn(&cluster, repository),
        provider,
        recordings,
        viewings: Viewings::default(),
        starts: Batches::spawn(cluster.clone()),
        shipments: Batches::spawn(cluster.clone()),
        shipping: Turns::new(SEGMENTS_AT_ONCE),
        reports: Turns::new(REPORTS_AT_ONCE),
    };
    let server = Arc::new(Server {
        cluster: cluster.clone(),
        gate: Gate::new(cluster.clone(), services),
        handshakes: Lobby::new(MAX_STRANGERS, HANDSHAKE),
        strangers: Lobby::new(MAX_STRANGERS, STRANGER_LIFETIME),
    });
    let mut credential = Credential::issue(&cluster)?;
    tokio::spawn(sweep::run(cluster.clone()));

    let live = cluster.live();
    files::write(&dir.join(CA_FILE), live.keys.cluster.pem())?;
    let (address, ca_pin) = (listener.local_addr()?, live.keys.cluster.signer.fingerprint());
    tracing::info!(%address, cluster = cluster.name, serial = live.manifest().serial, %ca_pin, "listening");
    drop(live);

    while let Some((tcp, address)) = stop.run_until_cancelled(daemon::accept(&listener)).await {
        if credential.is_due(Timestamp::now()) {
            credential = Credential::issue(&cluster)?;
        }
        tokio::spawn(server.clone().serve(credential.acceptor.clone(), tcp, address));
    }
    let _ = timeout(PARTING, followers.parted()).await;
    Ok(())
}

struct Server {
    cluster: Arc<Cluster>,
    gate: Gate,
    handshakes: Lobby,
    strangers: Lobby,
}

impl Server {
    async fn serve(self: Arc<Self>, acceptor: TlsAcceptor, mut tcp: TcpStream, address: SocketAddr) {
        let greet = async { std::io::Result::Ok((origin::read(&mut tcp).await?, acceptor.accept(tcp).await?)) };
        let (client, stream) = match self.handshakes.run(greet).await {
            Some(Ok(greeted)) => greeted,
            Some(Err(error)) => return tracing::debug!(%address, %error, "the TLS handshake failed"),
            None => return tracing::debug!(%address, "the TLS handshake took too long"),
        };
        let peer = Peer { presented: Presented::of(stream.get_ref().1), address, client };
        let known = is_known(&self.cluster, &peer.presented);
        let (streams, window) = if known { (1024, 4 << 20) } else { (8, 64 << 10) };
        let service = service_fn(|request| {
            let (server, peer) = (self.clone(), peer.clone());
            async move { Ok::<_, Infallible>(server.gate.answer(peer, request).await) }
        });
        let serving = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING)
            .keep_alive_timeout(PING)
            .max_concurrent_streams(streams)
            .initial_stream_window_size(window)
            .initial_connection_window_size(4 * window)
            .max_frame_size(64 << 10)
            .serve_connection(TokioIo::new(stream), service);
        let ended = if known { Some(serving.await) } else { self.strangers.run(serving).await };
        if let Some(Err(error)) = ended {
            tracing::debug!(%address, %error, "the connection failed");
        }
    }
}

/// Decides only how much a connection may cost. Each of its calls is authenticated afresh.
fn is_known(cluster: &Cluster, presented: &Presented) -> bool {
    let (live, now) = (cluster.live(), Timestamp::now());
    let trust = live.state.trust();
    trust.user(presented, now).is_ok_and(|user| live.check_user(&identity_of(&user), user.expires(), now).is_ok())
        || trust.component(presented, now).is_ok_and(|component| live.check_component(&component).is_ok())
}

/// The control plane's own certificate. Its key is never written down.
struct Credential {
    acceptor: TlsAcceptor,
    issued: Timestamp,
}

impl Credential {
    fn issue(cluster: &Cluster) -> anyhow::Result<Self> {
        let (live, key, issued) = (cluster.live(), TlsKey::generate()?, Timestamp::now());
        let ca = &live.keys.cluster.signer;
        let leaf = ca.issue(&cluster.name, &Name::ControlPlane, &[], &key.public(), issued, CERTIFICATE_TTL)?;
        let config = tls::server(&[Protocol::Control], vec![leaf.der, ca.certificate().clone()], &key)?;
        Ok(Self { acceptor: config.into(), issued })
    }

    /// Also when the clock has been set back to before it was issued.
    fn is_due(&self, now: Timestamp) -> bool {
        !(self.issued..self.issued + CERTIFICATE_TTL / 2).contains(&now)
    }
}
