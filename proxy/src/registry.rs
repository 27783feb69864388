//! The tunnels that this proxy holds, by their workers' grants.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use h2::client::SendRequest;
use limen_identity::{Component, Verified};
use limen_tunnel::stream::MAX_STREAMS;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// One worker holds two, or more while it is busy or renews. The limit keeps a stolen key from filling the proxy.
const MAX_PER_WORKER: usize = 64;

pub(crate) struct Tunnel {
    pub(crate) worker: Verified<Component>,
    pub(crate) opener: SendRequest<Bytes>,
    /// How many sessions it can carry.
    pub(crate) streams: usize,
    /// On a full tunnel h2 would queue a stream, which would look like a worker that hangs.
    room: Arc<Semaphore>,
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

impl Tunnel {
    /// For a connection on which the worker's settings have come.
    pub(crate) fn new(worker: Verified<Component>, opener: SendRequest<Bytes>) -> Self {
        let streams = opener.current_max_send_streams().min(MAX_STREAMS as usize);
        Self { worker, opener, streams, room: Arc::new(Semaphore::new(streams)) }
    }

    pub(crate) fn take_place(&self) -> Option<OwnedSemaphorePermit> {
        self.room.clone().try_acquire_owned().ok()
    }
}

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

    /// Up to `count` tunnels at random, of the grants that `fits` takes. Full ones only make up the number.
    pub(crate) fn pick(&self, count: usize, fits: impl Fn(&str) -> bool) -> Vec<Arc<Tunnel>> {
        let tunnels = self.tunnels();
        let fitting = tunnels.by_grant.iter().filter(|(grant, _)| fits(grant)).flat_map(|(_, tunnels)| tunnels);
        let (full, free): (Vec<_>, Vec<_>) = fitting.partition(|tunnel| tunnel.room.available_permits() == 0);
        let mut picked: Vec<_> = fastrand::choose_multiple(free, count).into_iter().cloned().collect();
        fastrand::shuffle(&mut picked);
        // Each worker gets a turn before any gets a second, since one that hangs does so on all its tunnels.
        let mut seen = HashSet::new();
        picked.sort_by_cached_key(|tunnel| !seen.insert(tunnel.worker.id.clone()));
        picked.extend(full.into_iter().take(count - picked.len()).cloned());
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
