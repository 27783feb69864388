//! Joining on the word of a workload's platform.

use super::{Refusal, Ticket};
use crate::cluster::Change;
use crate::store::sql;
use crate::workload::{Attested, told};

pub(super) async fn redeem(change: &mut Change<'_>, attested: Box<Attested>) -> Result<Ticket, Refusal> {
    attested.spend(change).await?;
    // A workload can make itself any number of keys, so a revocation holds against the workload.
    let (grant, workload) = (&attested.grant, attested.workload());
    let revoked =
        "SELECT id FROM components WHERE workload = $1 AND grant_name = $2 AND revoked_ms IS NOT NULL LIMIT 1";
    if let Some((id,)) = change.db.one::<(String,)>(sql!(revoked, workload, &grant.name)).await? {
        let workload = workload.escape_debug();
        return Err(told(format!(
            "`{workload}` joined as component {id}, which was revoked; replace the pod or machine"
        )));
    }
    let ticket = Ticket::new(&grant.name, grant.join.method());
    Ok(Ticket { attested: Some(attested), ..ticket })
}

pub(super) async fn spend(change: &mut Change<'_>, ticket: &Ticket, id: &str) -> crate::Result<()> {
    if let Some(attested) = &ticket.attested {
        change.db.run(sql!("UPDATE components SET workload = $2 WHERE id = $1", id, attested.workload())).await?;
    }
    Ok(())
}
