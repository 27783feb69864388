//! Dialling a target: the address that local policy was shown is the address that is dialled.

use std::net::SocketAddr;
use std::time::Duration;

use limen_schemas::wire::{Cause, Reason};
use limen_snapshot::{Address, Resource, Target};
use limen_tunnel::Permit;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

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

pub(crate) async fn dial(permit: &Permit, local: &Rules) -> Result<(TcpStream, Dialled), Reason> {
    let target = address(permit)?;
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

fn address(permit: &Permit) -> Result<Address, Reason> {
    match (&permit.resource().target, &permit.request().host) {
        (Target::Ssh { address, .. } | Target::Tcp { address }, _) => Ok(address.clone()),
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
