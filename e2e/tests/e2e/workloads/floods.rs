//! The rate limit on calls that need no login.

use std::net::{Ipv4Addr, SocketAddr};

use hyper_util::rt::TokioIo;
use limen_e2e::{Cluster, Options};
use limen_identity::TlsKey;
use limen_identity::tls::{self, Protocol, Roots};
use limen_schemas::wire::ChallengeRequest;
use limen_schemas::wire::workloads_client::WorkloadsClient;
use tokio::net::TcpSocket;
use tokio_rustls::TlsConnector;
use tonic::Code;
use tonic::transport::Endpoint;

use super::{ca_pin, oidc_grant};

/// Calls through the proxy from `source`, and returns how many of `calls` were answered before one was limited.
#[tokio::main(flavor = "current_thread")]
async fn answered(cluster: &Cluster, source: Ipv4Addr, calls: usize) -> usize {
    let (key, proxy) = (TlsKey::generate().unwrap(), SocketAddr::from((Ipv4Addr::LOCALHOST, cluster.proxy_port)));
    let tls = tls::client(Protocol::Control, Roots::Pin(ca_pin(cluster)), key.self_signed().unwrap(), &key).unwrap();
    let connect = tower::service_fn(move |_| {
        let connector = TlsConnector::from(tls.clone());
        async move {
            let socket = TcpSocket::new_v4()?;
            socket.bind((source, 0).into())?;
            socket.set_nodelay(true)?;
            connector.connect("localhost".try_into().unwrap(), socket.connect(proxy).await?).await.map(TokioIo::new)
        }
    });
    let client =
        WorkloadsClient::new(Endpoint::from_static("http://control-plane").connect_with_connector_lazy(connect));
    let mut answered = 0;
    while answered < calls {
        let ask = || async { client.clone().challenge(ChallengeRequest { grant: "ci".into() }).await };
        for outcome in <[_; 4]>::from(tokio::join!(ask(), ask(), ask(), ask())) {
            match outcome {
                Ok(_) => answered += 1,
                Err(status) if status.code() == Code::ResourceExhausted => return answered,
                // The control plane closes a stranger's connection after a while.
                Err(status) => assert!(std::error::Error::source(&status).is_some(), "{status}"),
            }
        }
    }
    answered
}

#[test]
fn a_stranger_who_floods_through_the_proxy_is_limited_and_others_are_not() {
    let cluster =
        Cluster::start(Options { policy: oidc_grant("ci", "bot", "http://localhost:1"), ..Options::default() });
    let flood = answered(&cluster, Ipv4Addr::new(127, 0, 0, 2), 10_000);
    assert!((1000..10_000).contains(&flood), "{flood}");
    assert!(answered(&cluster, Ipv4Addr::new(127, 0, 0, 3), 200) >= 200);
    let _worker = cluster.add_worker("late", "workers");
    let refusals = cluster.events("call.refused");
    assert_eq!(refusals.len(), 1, "{refusals:?}");
    assert_eq!([&refusals[0]["client_address"], &refusals[0]["method"]], ["127.0.0.2", "Workloads/Challenge"]);
}
