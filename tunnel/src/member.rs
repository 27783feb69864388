//! A proxy's or worker's membership of a cluster, from joining until it is disowned.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jiff::Timestamp;
use limen_identity::tls::{self, Protocol};
use limen_identity::{Certificate, Component, Name, Role, TlsKey};
use limen_snapshot::Head;
use rustls::ClientConfig;
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::control;
use crate::dial::Route;
use crate::enroll::{Enroller, MemberArgs};
use crate::feed::{Feed, Publisher};
use crate::follow::Follower;
use crate::keep::{Keep, Kept};
use crate::wallet::Wallet;

/// The monotonic clock stops while a machine is suspended, so the calendar is consulted this often.
const CALENDAR_CHECK: Duration = Duration::from_secs(30);

/// A component that has joined. [`Self::run`] keeps its certificate and its snapshot current.
pub struct Member {
    enroller: Enroller,
    component: Component,
    head: Head,
    certificate: watch::Sender<Certificate>,
    control: watch::Sender<Channel>,
    publisher: Publisher,
    feed: Feed,
}

/// What a component tells the control plane about itself with each heartbeat.
pub trait Vitals: Sync {
    fn tunnels(&self) -> u32;

    /// The sessions whose leases to renew.
    fn sessions(&self) -> Vec<String> {
        Vec::new()
    }

    /// The port that it listens on.
    fn port(&self) -> u16 {
        0
    }

    /// Returns when there is news that should not wait for the next heartbeat.
    fn changed(&self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }
}

impl Member {
    /// Loads this component's identity, joining first if it has none, or only an expired one.
    pub async fn start(role: Role, args: MemberArgs, route: Route, dns_names: Vec<String>) -> anyhow::Result<Self> {
        let keep = Keep::open(&args.data_dir)?;
        let enroller = Enroller { key: keep.key()?, wallet: args.wallet(), args, role, dns_names, route, keep };
        if !enroller.keep.has_joined() {
            enroller.join_first().await?;
        }
        let Kept { mut certificate, state, head } = enroller.keep.load(&enroller.key)?;
        let named_in = |certificate: &Certificate| match &certificate.name {
            Name::Component(component) if component.role == role => Ok(component.clone()),
            other => {
                bail!("`{}` belongs to {other}; give this {role} its own --data-dir", enroller.args.data_dir.display())
            }
        };
        let mut component = named_in(&certificate)?;
        if certificate.expires <= Timestamp::now() {
            certificate = enroller.replace(&certificate, state.roots()).await?;
            // One that was away for long enough has been forgotten, and now has another id.
            component = named_in(&certificate)?;
        }
        enroller.wallet.open();
        let tls = tls::client(Protocol::Control, state.roots(), certificate.der.clone(), &enroller.key)?;
        let control = watch::Sender::new(control::channel(enroller.route.clone(), tls));
        let (publisher, feed) = Feed::new(state);
        Ok(Self { enroller, component, head, certificate: watch::Sender::new(certificate), control, publisher, feed })
    }

    /// Returns only when this component can no longer be part of the cluster, with the reason.
    pub async fn run(&self, vitals: &impl Vitals) -> anyhow::Error {
        let follower = Follower { member: self, publisher: &self.publisher, vitals };
        tokio::select! {
            error = follower.states() => error,
            error = follower.releases(self.head.clone()) => error,
            error = self.renew() => error,
        }
    }

    pub fn component(&self) -> &Component {
        &self.component
    }

    pub fn feed(&self) -> &Feed {
        &self.feed
    }

    pub fn key(&self) -> &TlsKey {
        &self.enroller.key
    }

    /// The current certificate, and each that replaces it.
    pub fn certificate(&self) -> watch::Receiver<Certificate> {
        self.certificate.subscribe()
    }

    /// For calls to the control plane. Take it anew for each, since it is replaced with the certificate.
    pub fn control(&self) -> Channel {
        self.control.borrow().clone()
    }

    pub fn route(&self) -> &Route {
        &self.enroller.route
    }

    /// For dialling [`Self::route`] as this component.
    pub fn tls(&self, protocol: Protocol) -> Result<Arc<ClientConfig>, rustls::Error> {
        tls::client(protocol, self.feed.state().roots(), self.certificate.borrow().der.clone(), self.key())
    }

    async fn renew(&self) -> anyhow::Error {
        loop {
            let current = self.certificate.borrow().clone();
            // Around half-life, so that a fleet that joined together does not renew together.
            let life = current.expires.duration_since(current.issued).unsigned_abs();
            let due = current.issued + life.mul_f64(0.45 + 0.1 * fastrand::f64());
            // Even when due at once: a clock that is far ahead must not turn renewal into a busy loop.
            tokio::time::sleep(CALENDAR_CHECK.min(life / 10)).await;
            while let Ok(left) = Duration::try_from(due.duration_since(Timestamp::now())) {
                tokio::time::sleep(CALENDAR_CHECK.min(left)).await;
            }
            match self.enroller.replace(&current, self.feed.state().roots()).await {
                Ok(renewed) if renewed.name != current.name => {
                    return anyhow!("{} was away for so long that it joined afresh; start it again", self.component);
                }
                Ok(renewed) => {
                    self.certificate.send_replace(renewed);
                    self.reconnect();
                }
                Err(error) if current.expires <= Timestamp::now() => return error,
                Err(error) => tracing::warn!(error = format!("{error:#}"), "renewal failed; retrying"),
            }
        }
    }

    /// Joins again after being cut off from a fleet, which the control plane explained with `why`.
    pub(crate) async fn rejoin(&self, why: &str) -> anyhow::Result<()> {
        let certificate = self.enroller.rejoin(self.feed.state().roots()).await.map_err(|error| {
            let fleet = &self.component.grant;
            anyhow!("{why} ({error:#}); start it with the token from `limen admin token reveal {fleet}`")
        })?;
        self.certificate.send_replace(certificate);
        Ok(())
    }

    pub(crate) async fn renewed(&self) {
        let _ = self.certificate.subscribe().changed().await;
    }

    /// Sends later calls over a new connection.
    pub(crate) fn reconnect(&self) {
        match self.tls(Protocol::Control) {
            Ok(tls) => drop(self.control.send_replace(control::channel(self.route().clone(), tls))),
            Err(error) => tracing::error!(%error, "cannot use the certificate"),
        }
    }

    pub(crate) fn wallet(&self) -> &Wallet {
        &self.enroller.wallet
    }

    pub(crate) fn keep(&self) -> &Keep {
        &self.enroller.keep
    }

    pub(crate) fn disowned(&self, why: &str) -> anyhow::Error {
        anyhow!("{why}; to enroll this host again, remove `{}` and pass a new token", self.keep().dir().display())
    }
}
