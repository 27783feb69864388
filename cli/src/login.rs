//! Finding the person's login, and dialling with it.

use std::sync::Arc;

use anyhow::{anyhow, ensure};
use etcetera::BaseStrategy;
use jiff::Timestamp;
use limen_identity::tls::{self, Protocol, Roots};
use limen_identity::{Home, Login, LoginError};
use limen_tunnel::dial::Route;
use rustls::ClientConfig;

const HOW_TO_LOG_IN: &str = "for a development stack, source its `env` file or run `limen dev login`; \
    otherwise run `limen-control-plane identity` on the control plane's host, and set LIMEN_HOME to what it writes";

/// `LIMEN_HOME`, or the platform's folder for configuration.
pub(crate) fn home() -> anyhow::Result<Home> {
    let dir = match std::env::var_os("LIMEN_HOME").filter(|dir| !dir.is_empty()) {
        Some(dir) => std::path::absolute(dir)?,
        None => etcetera::choose_base_strategy()?.config_dir().join("limen"),
    };
    Ok(Home::new(dir))
}

/// The login to `LIMEN_CLUSTER`, or else the latest. It may have expired.
pub(crate) fn current() -> anyhow::Result<Login> {
    load(&home()?, std::env::var("LIMEN_CLUSTER").ok().as_deref())
}

pub(crate) fn load(home: &Home, cluster: Option<&str>) -> anyhow::Result<Login> {
    home.login(cluster).map_err(|error| match error {
        LoginError::None(_) => anyhow!("{error}; {HOW_TO_LOG_IN}"),
        error => error.into(),
    })
}

pub(crate) fn check_unexpired(login: &Login) -> anyhow::Result<()> {
    let expires = login.certificate.expires;
    ensure!(Timestamp::now() < expires, "your login expired at {expires}; {HOW_TO_LOG_IN}");
    Ok(())
}

/// How to reach the login's cluster for `protocol`.
pub(crate) fn dialler(login: &Login, protocol: Protocol) -> anyhow::Result<(Route, Arc<ClientConfig>)> {
    check_unexpired(login)?;
    let route = Route::to_proxy(login.proxy.parse().map_err(anyhow::Error::msg)?, None);
    let roots = Roots::Certificates(login.cluster_cas.clone());
    Ok((route, tls::client(protocol, roots, login.certificate.der.clone(), &login.key)?))
}
