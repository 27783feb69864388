//! The tunnels that this proxy holds, by their workers' grants.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use h2::client::SendRequest;
use limen_identity::{Component, Verified};

/// One worker holds two, or more while it renews. The limit keeps a stolen key from filling the proxy.
const MAX_PER_WORKER: usize = 64;

pub(crate) struct Tunnel {
    pub(crate) worker: Verified<Component>,
    pub(crate) opener: SendRequest<Bytes>,
}

#[derive(Default)]
pub(crate) struct Registry(Mutex<Tunnels>);

#[derive(Default)]
struct Tunnels {
    by_grant: HashMap<String, Vec<Arc<Tunnel>>>,
    per_worker: HashMap<String, usize>,
}

/// A tunnel's place in the registry, given up when dropped.
pub(crate) struct Registered<'a>(&'a Registry, Arc<Tunnel>);

impl Registry {
    pub(crate) fn add(&self, tunnel: Tunnel) -> Result<Registered<'_>, String> {
        let mut tunnels = self.tunnels();
        let held = tunnels.per_worker.entry(tunnel.worker.id.clone()).or_default();
        if *held >= MAX_PER_WORKER {
            return Err(format!("it already has {MAX_PER_WORKER} tunnels"));
        }
        *held += 1;
        let tunnel = Arc::new(tunnel);
        tunnels.by_grant.entry(tunnel.worker.grant.clone()).or_default().push(tunnel.clone());
        Ok(Registered(self, tunnel))
    }

    pub(crate) fn len(&self) -> usize {
        self.tunnels().by_grant.values().map(Vec::len).sum()
    }

    /// Up to `count` tunnels at random, of the grants that `fits` takes.
    pub(crate) fn pick(&self, count: usize, fits: impl Fn(&str) -> bool) -> Vec<Arc<Tunnel>> {
        let tunnels = self.tunnels();
        let fitting = tunnels.by_grant.iter().filter(|(grant, _)| fits(grant)).flat_map(|(_, tunnels)| tunnels);
        let mut picked: Vec<_> = fastrand::choose_multiple(fitting, count).into_iter().cloned().collect();
        fastrand::shuffle(&mut picked);
        // Each worker gets a turn before any gets a second, since one that hangs does so on all its tunnels.
        let mut seen = HashSet::new();
        picked.sort_by_cached_key(|tunnel| !seen.insert(tunnel.worker.id.clone()));
        picked
    }

    fn tunnels(&self) -> MutexGuard<'_, Tunnels> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        let Self(registry, tunnel) = self;
        let mut tunnels = registry.tunnels();
        if let Some(of_grant) = tunnels.by_grant.get_mut(&tunnel.worker.grant) {
            of_grant.retain(|other| !Arc::ptr_eq(other, tunnel));
        }
        if let Some(held @ 2..) = tunnels.per_worker.remove(&tunnel.worker.id) {
            tunnels.per_worker.insert(tunnel.worker.id.clone(), held - 1);
        }
    }
}
