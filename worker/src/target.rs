//! Dialling a target: the address that local policy was shown is the address that is dialled.

use std::net::SocketAddr;
use std::time::Duration;

use limen_schemas::wire::{Cause, Reason};
use limen_snapshot::{Address, Resource, Target};
use limen_tunnel::Permit;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::Worker;
use crate::local::Rules;
use crate::session::unsupported;

/// For resolving, and again for connecting.
const DEADLINE: Duration = Duration::from_secs(3);

/// Of a name's addresses, so many are tried.
const MAX_ADDRESSES: usize = 3;

/// A host, and the address that it was reached at.
pub(crate) struct Dialled {
    pub(crate) host: String,
    pub(crate) address: SocketAddr,
}

pub(crate) async fn dial(worker: &Worker, permit: &Permit, local: &Rules) -> Result<(TcpStream, Dialled), Reason> {
    let target = address(worker, permit)?;
    let (host, failed) = (target.host.clone(), |why: &str| unreachable(why, &target));
    let resolved = match timeout(DEADLINE, lookup_host((host.clone(), target.port))).await {
        Ok(Ok(resolved)) => resolved,
        Ok(Err(error)) => return Err(failed(&error.to_string())),
        Err(_) => return Err(failed("its name was not resolved in time")),
    };
    let (mut permitted, mut failure) = (Vec::new(), failed("its name has no address"));
    for address in resolved {
        match check_fleet(permit.resource(), &host, address).and_then(|()| local.check_target(&host, address)) {
            Ok(()) => permitted.push(address),
            Err(rejection) => failure = rejection,
        }
    }
    permitted.truncate(MAX_ADDRESSES);
    for &address in &permitted {
        match connect(address, DEADLINE / permitted.len() as u32).await {
            Ok(tcp) => return Ok((tcp, Dialled { host, address })),
            Err(why) => failure = failed(&why),
        }
    }
    Err(failure)
}

pub(crate) async fn redial(dialled: &Dialled) -> Result<TcpStream, Reason> {
    connect(dialled.address, DEADLINE).await.map_err(|why| unreachable(&why, dialled.address))
}

fn address(worker: &Worker, permit: &Permit) -> Result<Address, Reason> {
    match (&permit.resource().target, &permit.request().host) {
        (Target::Ssh { address, .. } | Target::Postgres { address, .. } | Target::Tcp { address }, _) => {
            Ok(address.clone())
        }
        (Target::Kubernetes, _) => Ok(worker.cluster()?.address.clone()),
        (&Target::SshFleet { port, .. }, Some(host)) => Ok(Address { host: host.clone(), port }),
        _ => Err(unsupported(permit.resource())),
    }
}

/// In a fleet the user chose the host, and whoever answers for its name chose the address.
fn check_fleet(resource: &Resource, host: &str, address: SocketAddr) -> Result<(), Reason> {
    match &resource.target {
        Target::SshFleet { hosts, .. } if !hosts.iter().any(|pattern| pattern.covers(host, address.ip())) => {
            let message = format!("`{host}` is not one of the `hosts` of `{}`", resource.name);
            Err(Reason::new(Cause::NotAllowed, message).with_detail(format_args!("it resolves to {}", address.ip())))
        }
        _ => Ok(()),
    }
}

async fn connect(address: SocketAddr, deadline: Duration) -> Result<TcpStream, String> {
    let connected = timeout(deadline, TcpStream::connect(address)).await.or(Err("it did not answer"))?;
    connected.and_then(|tcp| limen_tunnel::dial::tune(&tcp).map(|()| tcp)).map_err(|error| error.to_string())
}

fn unreachable(why: &str, target: impl std::fmt::Display) -> Reason {
    Reason::new(Cause::TargetUnreachable, format!("the worker cannot reach the target: {why}")).with_detail(target)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_fleets_suffix_covers_the_names_below_it_and_its_range_what_resolves_into_it() {
        let hosts = json!([{ "suffix": "pay.internal" }, { "network": "10.0.4.0/24" }]);
        let target = json!({ "ssh_fleet": { "hosts": hosts, "port": 22, "host_ca": [] } });
        let fleet = json!({ "name": "fleet", "labels": {}, "via": [], "target": target });
        let fleet: Resource = serde_json::from_value(fleet).unwrap();
        for (host, address, covered) in [
            ("a.b.pay.internal", "10.9.9.9:22", true),
            ("pay.internal", "10.9.9.9:22", false),
            ("prepay.internal", "10.9.9.9:22", false),
            ("a.pay.internal.example.com", "10.9.9.9:22", false),
            ("any.example.com", "10.0.4.7:22", true),
            ("any.example.com", "[::ffff:10.0.4.7]:22", true),
            ("10.0.4.7.example.com", "10.0.5.7:22", false),
        ] {
            assert_eq!(check_fleet(&fleet, host, address.parse().unwrap()).is_ok(), covered, "{host} at {address}");
        }
    }
}
