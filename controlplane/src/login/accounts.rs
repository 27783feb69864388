//! Which of the provider's accounts an address belongs to.
//!
//! Policy names addresses, and providers reuse them. So an address and an account are bound at first login: a new
//! account inherits no access, and an old one escapes no lock or deny by changing its address.

use limen_schemas::wire::unbind_request::Whom;
use limen_schemas::wire::{UnbindReply, UnbindRequest};
use tonic::Status;

use crate::audit::Event;
use crate::cluster::Change;
use crate::ledger::Binding;
use crate::people::voids;
use crate::{Result, people, quoted};

/// A person, on the provider's word.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Account {
    pub(crate) issuer: String,
    pub(crate) subject: String,
    pub(crate) address: String,
    pub(crate) groups: Vec<String>,
}

impl Account {
    /// Refuses someone who is locked, or is not who the address belongs to. A first login binds the two.
    pub(crate) fn admit(&self, change: &mut Change<'_>) -> Result<()> {
        let Self { issuer, subject, address, .. } = self;
        people::check_unlocked(change, address)?;
        let is_this_account = |binding: &&Binding| (&binding.issuer, &binding.subject) == (issuer, subject);
        let accounts = &mut change.ledger.accounts;
        let (why, bound) = match accounts.get(address).or_else(|| accounts.iter().find(is_this_account)) {
            None => {
                accounts.put(Binding { address: address.clone(), issuer: issuer.clone(), subject: subject.clone() });
                return Ok(());
            }
            Some(Binding { address: old, .. }) if old != address => {
                (format!("this account first logged in as {old}, not {address}"), old)
            }
            Some(binding) if is_this_account(&binding) => return Ok(()),
            Some(_) => (format!("{address} belongs to another account of the identity provider"), address),
        };
        Err(Status::permission_denied(format!(
            "{why}; if both are the same person, an admin can run `limen admin users unbind {bound}`"
        )))
    }
}

/// What the holder of a login is told once its address has been unbound.
pub(crate) const UNBOUND: &str = "your login was ended when its address was unbound from its account";

/// The logins of an address go with its binding, or its last holder would keep what is given to the next.
pub(crate) async fn unbind(mut change: Change<'_>, request: &UnbindRequest, by: &str) -> Result<UnbindReply> {
    let reason = people::reason(&request.reason)?;
    let accounts = &mut change.ledger.accounts;
    let (unbound, named) = match &request.whom {
        Some(Whom::Address(address)) => {
            let normal = people::identity(address, Vec::new())?.to_string();
            (accounts.remove_where(|binding| binding.address == normal), address)
        }
        Some(Whom::Issuer(issuer)) => (accounts.remove_where(|binding| binding.issuer == *issuer), issuer),
        None => return Err(Status::invalid_argument("name an address or an issuer")),
    };
    if unbound.is_empty() {
        let named = quoted(named);
        return Err(Status::not_found(format!(
            "no account is bound to {named}; `limen admin users --format json` lists those that are"
        )));
    }
    let mut reply = UnbindReply { addresses: unbound.len() as u64, sessions: 0 };
    for Binding { address, issuer, subject } in unbound {
        change.db.prolong();
        reply.sessions += voids::end_all(&mut change, &address, UNBOUND).await?;
        let event = Event::new("user.unbind").with("user", address).with("by", by).with("reason", reason);
        change.audit(event.with("issuer", issuer).with("subject", subject));
    }
    change.commit().await.map(|()| reply)
}
