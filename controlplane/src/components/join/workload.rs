//! Joining on the word of a workload's platform.

use limen_identity::Component;

use super::{Basis, Ticket};
use crate::audit::Refusal;
use crate::cluster::Change;
use crate::components::workloads;
use crate::store::sql;
use crate::workload::{Attested, told};

pub(super) async fn redeem(change: &mut Change<'_>, attested: Box<Attested>) -> Result<Ticket, Refusal> {
    attested.spend(change).await?;
    // A workload can make itself any number of keys, so a revocation holds against the workload.
    let (grant, workload) = (&attested.grant, attested.workload());
    let revoked = "SELECT id FROM components WHERE workload = $1 AND grant_name = $2
         AND revoked_ms IS NOT NULL AND cut_off = 0 AND replaced = 0 LIMIT 1";
    if let Some((id,)) = change.db.one::<(String,)>(sql!(revoked, workload, &grant.name)).await? {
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
