//! Reaching a cluster's control plane without a login, and keeping the login that it gives.

use std::io::{self, IsTerminal};

use anyhow::{Context, ensure};
use limen_identity::tls::Roots;
use limen_identity::{Certificate, Fingerprint, Home, Login, LoginKeys, Profile, TlsKey};
use limen_schemas::wire::{Credentials, StatusRequest};

use super::place::{self, Place, PlaceArgs};
use super::{has_expired, has_its_key, is_void};
use crate::cluster::{Cluster, DEADLINE};

/// A control plane that has proved itself, and the keys for it to certify.
pub(super) struct Contact<'a> {
    pub(super) cluster: String,
    pub(super) keys: LoginKeys,
    home: &'a Home,
    place: Place<'a>,
    roots: Roots,
    key: TlsKey,
}

impl<'a> Contact<'a> {
    /// With the cluster at `--proxy`, or else the one `named`, or else the chosen one.
    pub(super) fn make(home: &'a Home, given: &'a PlaceArgs, named: Option<&str>) -> anyhow::Result<Self> {
        let place = given.locate(home, named)?;
        let (mut roots, unconfirmed) = match place.own_roots()? {
            Some(roots) => (roots, None),
            None => place.claimed_pin().map(|pin| (Roots::Pin(pin), Some(pin)))?,
        };
        let cluster = place.describe(&roots)?.cluster;
        if let Some(named) = named {
            ensure!(named == cluster, "the cluster at {} is `{cluster}`, not `{named}`", place.proxy);
        }
        // A cluster chooses its own name, and must not take another's place by it. Each connection may reach another
        // server, so all from here on must prove the known CA.
        if let Ok(namesake) = home.profile(&cluster) {
            roots = place::roots(&namesake.cluster_cas)?;
            place.describe(&roots).with_context(|| {
                format!(
                    "you know another cluster named `{cluster}`; to replace it, run `limen logout {cluster} --forget`"
                )
            })?;
        } else if let Some(pin) = unconfirmed {
            confirm(&cluster, &place, pin)?;
        }
        Ok(Self { keys: home.keys(&cluster)?, key: home.tls_key(&cluster)?, cluster, home, place, roots })
    }

    /// The keys of a login that is over may have been stolen, and a new certificate for them would be no secret. Those of
    /// one that still works are kept, since other commands are using them.
    pub(super) fn with_keys_for_a_person(self) -> anyhow::Result<Self> {
        let Self { home, cluster, .. } = &self;
        if !home.login(Some(cluster)).is_ok_and(|login| has_its_key(&login) && is_over(&login)) {
            return Ok(self);
        }
        home.replace_keys(cluster)?;
        let (keys, key) = (home.keys(cluster)?, home.tls_key(cluster)?);
        Ok(Self { keys, key, ..self })
    }

    /// A connection that proves the TLS key. Make one for each call: a stranger's is not kept for long.
    pub(super) fn link(&self) -> anyhow::Result<Cluster> {
        self.place.link(&self.roots, &self.key)
    }

    /// Stores the login, and says so.
    pub(super) fn save(&self, credentials: Credentials) -> anyhow::Result<()> {
        let (tls, cluster) = (Certificate::from_der(&credentials.certificate)?, &self.cluster);
        ensure!(tls.cluster == *cluster, "the control plane of `{cluster}` sent a login to another cluster");
        let (proxy, balancer_cas) = (self.place.proxy.to_string(), self.place.balancer_cas.clone());
        let profile = Profile { proxy, cluster_cas: credentials.cluster_cas, balancer_cas };
        self.home.save(&profile, &tls, &credentials.ssh_certificate.parse()?, &credentials.ssh_host_cas)?;
        eprintln!("Logged in to {cluster} as {} until {}.", crate::output::safe(&tls.name.to_string()), tls.expires);
        Ok(())
    }
}

fn is_over(login: &Login) -> bool {
    let ask = |cluster: Cluster| cluster.attempt(DEADLINE, cluster.access().status(StatusRequest {}));
    has_expired(login) || Cluster::with(login).is_ok_and(|cluster| ask(cluster).is_err_and(|refusal| is_void(&refusal)))
}

/// A proxy, or a balancer before it, could name a CA of its own, and would then be the cluster for good.
fn confirm(cluster: &str, Place { proxy, .. }: &Place, pin: Fingerprint) -> anyhow::Result<()> {
    let claim = format!("{proxy} says that it is the cluster `{cluster}`, whose pin is {pin}");
    ensure!(
        io::stdin().is_terminal(),
        "{claim}, and there is no terminal to confirm that on; get the pin from an admin, and pass --ca-pin"
    );
    eprintln!("{claim}.\nCompare that with the pin from an admin, who finds it in `limen admin ca status`.");
    crate::output::confirm("Is it the same?", "trusted")
}
