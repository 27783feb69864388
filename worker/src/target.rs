//! Dialling a target: the address that local policy was shown is the address that is dialled.

use std::net::SocketAddr;
use std::time::Duration;

use limen_schemas::wire::{Cause, Reason};
use limen_snapshot::Address;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::local::Rules;

/// For resolving, and again for connecting.
const DEADLINE: Duration = Duration::from_secs(3);

/// Of a name's addresses, so many are tried.
const MAX_ADDRESSES: usize = 3;

pub(crate) async fn dial(address: &Address, local: &Rules) -> Result<(TcpStream, SocketAddr), Reason> {
    let unreachable = |why: String| {
        Reason::new(Cause::TargetUnreachable, format!("the worker cannot reach the target: {why}")).with_detail(address)
    };
    let resolved = match timeout(DEADLINE, lookup_host((address.host.as_str(), address.port))).await {
        Ok(Ok(resolved)) => resolved,
        Ok(Err(error)) => return Err(unreachable(error.to_string())),
        Err(_) => return Err(unreachable("its name was not resolved in time".into())),
    };
    let (mut permitted, mut failure) = (Vec::new(), unreachable("its name has no address".into()));
    for candidate in resolved {
        match local.check_target(&address.host, candidate) {
            Ok(()) => permitted.push(candidate),
            Err(rejection) => failure = rejection,
        }
    }
    permitted.truncate(MAX_ADDRESSES);
    for &candidate in &permitted {
        let connected = timeout(DEADLINE / permitted.len() as u32, TcpStream::connect(candidate)).await;
        match connected.map(|tcp| tcp.and_then(|tcp| limen_tunnel::dial::tune(&tcp).map(|()| tcp))) {
            Ok(Ok(tcp)) => return Ok((tcp, candidate)),
            Ok(Err(error)) => failure = unreachable(error.to_string()),
            Err(_) => failure = unreachable("it did not answer".into()),
        }
    }
    Err(failure)
}
