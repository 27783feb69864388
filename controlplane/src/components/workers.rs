//! Which resources have a worker up.

use jiff::Timestamp;
use limen_identity::Role;
use limen_snapshot::{Grant, Policy, Resource};

use super::connected;
use crate::Result;
use crate::store::Db;

/// How many workers of each grant are connected.
pub(crate) struct Workers<'a>(Vec<(&'a Grant, i64)>);

impl<'a> Workers<'a> {
    pub(crate) async fn up(db: &mut Db, policy: &'a Policy, now: Timestamp) -> Result<Self> {
        let select = connected("SELECT grant_name, COUNT(*)", Role::Worker, now).then(" GROUP BY grant_name");
        let counts = db.all::<(String, i64)>(select).await?;
        Ok(Self(counts.iter().filter_map(|(grant, count)| Some((policy.grant(grant)?, *count))).collect()))
    }

    pub(crate) fn carrying(&self, resource: &Resource) -> u32 {
        let count: i64 = self.0.iter().filter(|(grant, _)| resource.carried_by(grant)).map(|(_, count)| count).sum();
        count.try_into().unwrap_or(u32::MAX)
    }
}
