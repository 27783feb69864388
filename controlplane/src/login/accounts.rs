//! Which of the provider's accounts an address belongs to.
//!
//! Policy names addresses, and providers reuse them. So an address and an account are bound at first login: a new
//! account inherits no access, and an old one escapes no lock or deny by changing its address.

use limen_schemas::wire::UnbindRequest;
use limen_schemas::wire::unbind_request::Whom;
use tonic::Status;

use crate::audit::Event;
use crate::cluster::Change;
use crate::store::sql;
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
    pub(crate) async fn admit(&self, change: &mut Change<'_>) -> Result<()> {
        let Self { issuer, subject, address, .. } = self;
        people::check_unlocked(change, address).await?;
        let select =
            "SELECT address, issuer, subject FROM accounts WHERE address = $1 OR (issuer = $2 AND subject = $3)";
        let (why, bound) =
            match change.db.one::<(String, String, String)>(sql!(select, address, issuer, subject)).await? {
                None => {
                    let insert = sql!("INSERT INTO accounts VALUES ($1, $2, $3)", address, issuer, subject);
                    return change.db.run(insert).await.map(drop);
                }
                Some((old, ..)) if old != *address => {
                    (format!("this account first logged in as {old}, not {address}"), old)
                }
                Some((_, i, s)) if (&i, &s) == (issuer, subject) => return Ok(()),
                Some((same, ..)) => (format!("{address} belongs to another account of the identity provider"), same),
            };
        Err(Status::permission_denied(format!(
            "{why}; if both are the same person, an admin can run `limen admin users unbind {bound}`"
        )))
    }
}

/// Returns how many addresses were unbound.
pub(crate) async fn unbind(mut change: Change<'_>, request: &UnbindRequest, by: &str) -> Result<u64> {
    let reason = people::reason(&request.reason)?;
    let (delete, named) = match &request.whom {
        Some(Whom::Address(address)) => {
            let normal = people::identity(address, Vec::new())?.to_string();
            (sql!("DELETE FROM accounts WHERE address = $1", normal), address)
        }
        Some(Whom::Issuer(issuer)) => (sql!("DELETE FROM accounts WHERE issuer = $1", issuer), issuer),
        None => return Err(Status::invalid_argument("name an address or an issuer")),
    };
    let unbound: Vec<(String, String, String)> =
        change.db.all(delete.then(" RETURNING address, issuer, subject")).await?;
    if unbound.is_empty() {
        let named = quoted(named);
        return Err(Status::not_found(format!(
            "no account is bound to {named}; `limen admin users --format json` lists those that are"
        )));
    }
    let count = unbound.len() as u64;
    for (address, issuer, subject) in unbound {
        let event = Event::new("user.unbind").with("user", address).with("by", by).with("reason", reason);
        change.audit(event.with("issuer", issuer).with("subject", subject));
    }
    change.commit().await?;
    Ok(count)
}
