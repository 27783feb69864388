//! Reaching a cluster's control plane without a login, and keeping the login that it gives.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytes::Bytes;
use limen_identity::tls::{self, Protocol, Roots};
use limen_identity::{Certificate, Fingerprint, Home, LoginKeys, Profile, TlsKey, files, pem_certificates};
use limen_outside::Http;
use limen_schemas::policy::is_name;
use limen_schemas::wire::sign_on_client::SignOnClient;
use limen_schemas::wire::{Credentials, DescribeRequest};
use limen_tunnel::dial::{Address, Route};

use super::{FIRST_LOGIN, chosen};
use crate::cluster::Cluster;

/// Where a cluster is and how to know it. Needed only the first time.
#[derive(Default, clap::Args)]
pub(super) struct Whereabouts {
    /// The cluster's proxy; needed only the first time
    #[arg(long, env = "LIMEN_PROXY", value_name = "HOST[:PORT]")]
    proxy: Option<Address>,
    /// The cluster's CA certificate [default: fetched from the proxy, if the system trusts its certificate]
    #[arg(long, env = "LIMEN_CA_FILE", value_name = "FILE")]
    pub(super) ca_file: Option<PathBuf>,
    /// The SHA-256 fingerprint of that certificate, in its place
    #[arg(long, env = "LIMEN_CA_PIN", value_name = "SHA256")]
    pub(super) ca_pin: Option<Fingerprint>,
}

/// A control plane that has proved itself, and the keys for it to certify.
pub(super) struct Contact<'a> {
    pub(super) cluster: String,
    pub(super) keys: LoginKeys,
    home: &'a Home,
    proxy: Address,
    roots: Roots,
    key: TlsKey,
}

impl<'a> Contact<'a> {
    /// With the cluster at `--proxy`, or else the one `named`, or else the chosen one.
    pub(super) fn make(home: &'a Home, given: &Whereabouts, named: Option<&str>) -> anyhow::Result<Self> {
        let (proxy, known) = given.locate(home, named)?;
        let mut roots = match (given.ca_pin, &given.ca_file, known) {
            (Some(pin), ..) => Roots::Pin(pin),
            (_, Some(file), _) => {
                roots(&files::read_text(file)?).with_context(|| format!("in `{}`", file.display()))?
            }
            (.., Some(profile)) => roots(&profile.cluster_cas)?,
            _ => fetch_roots(&proxy)?,
        };
        let cluster = name_at(&proxy, &roots)?;
        if let Some(named) = named {
            ensure!(named == cluster, "the cluster at {proxy} is `{cluster}`, not `{named}`");
        }
        // A cluster chooses its own name, and must not take another's place by it. Each connection may reach another
        // server, so all from here on must prove the known CA.
        if let Ok(namesake) = home.profile(&cluster) {
            roots = self::roots(&namesake.cluster_cas)?;
            name_at(&proxy, &roots).with_context(|| {
                format!(
                    "you know another cluster named `{cluster}`; to replace it, run `limen logout {cluster} --forget`"
                )
            })?;
        }
        Ok(Self { keys: home.keys(&cluster)?, key: home.tls_key(&cluster)?, cluster, home, proxy, roots })
    }

    /// A connection that proves the TLS key. Make one for each call: a stranger's is not kept for long.
    pub(super) fn link(&self) -> anyhow::Result<Cluster> {
        link(&self.proxy, &self.roots, &self.key)
    }

    /// Stores the login, and says so.
    pub(super) fn save(&self, credentials: Credentials) -> anyhow::Result<()> {
        let (tls, cluster) = (Certificate::from_der(&credentials.certificate)?, &self.cluster);
        ensure!(tls.cluster == *cluster, "the control plane of `{cluster}` sent a login to another cluster");
        let profile = Profile { proxy: self.proxy.to_string(), cluster_cas: credentials.cluster_cas };
        self.home.store(&profile, &tls, &credentials.ssh_certificate.parse()?, &credentials.ssh_host_cas)?;
        eprintln!("Logged in to {cluster} as {} until {}.", crate::output::safe(&tls.name.to_string()), tls.expires);
        Ok(())
    }
}

impl Whereabouts {
    fn locate(&self, home: &Home, named: Option<&str>) -> anyhow::Result<(Address, Option<Profile>)> {
        let Some(proxy) = &self.proxy else {
            let cluster = named.map(str::to_owned).or_else(|| chosen(home));
            let cluster = cluster.with_context(|| format!("no cluster is chosen; {FIRST_LOGIN}"))?;
            let profile = home.profile(&cluster).with_context(|| format!("pass --proxy HOST for `{cluster}`"))?;
            return Ok((profile.proxy.parse().map_err(anyhow::Error::msg)?, Some(profile)));
        };
        let mut profiles = home.clusters().into_iter().filter_map(|cluster| home.profile(&cluster).ok());
        let by_name = named.and_then(|cluster| home.profile(cluster).ok());
        Ok((proxy.clone(), by_name.or_else(|| profiles.find(|profile| profile.proxy == proxy.to_string()))))
    }
}

/// Takes the proxy's word, once, as far as the system's roots vouch for the proxy.
fn fetch_roots(proxy: &Address) -> anyhow::Result<Roots> {
    let fetch = || {
        let request = http::Request::get(format!("https://{proxy}/ca.pem")).body(Bytes::new())?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let reply = runtime.block_on(Http::new(None)?.send(request))?;
        anyhow::Ok(pem_certificates(str::from_utf8(reply.body())?)?)
    };
    let cas = fetch().context("cannot fetch the cluster's CA; get it from an admin, and pass --ca-file or --ca-pin")?;
    for ca in &cas {
        eprintln!(
            "Fetched the cluster's CA from https://{proxy}, which this system trusts. Its pin is {}.",
            Fingerprint::of(ca)
        );
    }
    Ok(Roots::Certificates(cas))
}

fn name_at(proxy: &Address, roots: &Roots) -> anyhow::Result<String> {
    let link = link(proxy, roots, &TlsKey::generate()?)?;
    let name = link.call(SignOnClient::new(link.channel()).describe(DescribeRequest {}))?.cluster;
    ensure!(is_name(&name), "the cluster at {proxy} calls itself `{name}`, which is not a name");
    Ok(name)
}

fn link(proxy: &Address, roots: &Roots, key: &TlsKey) -> anyhow::Result<Cluster> {
    let tls = tls::client(Protocol::Control, roots.clone(), key.self_signed()?, key)?;
    Cluster::over(Route::to_proxy(proxy.clone(), None), tls)
}

fn roots(pem: &str) -> anyhow::Result<Roots> {
    Ok(Roots::Certificates(pem_certificates(pem)?))
}
