//! Joining on the word of a workload's platform.

use limen_identity::Component;

use super::{Basis, Ticket};
use crate::audit::Refusal;
use crate::cluster::Change;
use crate::components::Severance;
use crate::components::workloads;
use crate::ledger::Revocation;
use crate::store::sql;
use crate::workload::{Attested, told};

pub(super) async fn redeem(change: &mut Change<'_>, attested: Box<Attested>) -> Result<Ticket, Refusal> {
    attested.spend(change).await?;
    // A workload can make itself any number of keys, so a revocation holds against the workload.
    let (grant, workload) = (&attested.grant, attested.workload());
    let is_this = |it: &&Revocation| it.grant_name == grant.name && it.workload.as_deref() == Some(workload);
    let mut revoked = change.ledger.revocations.iter().filter(is_this);
    if let Some(Revocation { component: id, .. }) = revoked.find(|it| it.kind == Severance::Revoked.name()) {
        let workload = workload.escape_debug();
        return Err(told(format!(
            "`{workload}` joined as component {id}, which was revoked; replace the pod or machine"
        )));
    }
    Ok(Ticket { grant: grant.name.clone(), dns_names: Vec::new(), basis: Basis::Workload(attested) })
}

pub(super) async fn spend(change: &mut Change<'_>, attested: &Attested, made: &Component) -> crate::Result<()> {
    let update = sql!("UPDATE components SET workload = $2 WHERE id = $1", &made.id, attested.workload());
    change.db.run(update).await?;
    workloads::note(change, made, &attested.narrowest_join()).await
}
