//! The tables, and bringing an older database up to them.

use anyhow::ensure;

use super::{Store, sql};
use crate::{Result, plainly};

/// Append only: a database's version is how many of these it has had.
const MIGRATIONS: [&str; 1] = [include_str!("0001.sql")];

const VERSION_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS schema_version (id BIGINT PRIMARY KEY, version BIGINT NOT NULL);
    INSERT INTO schema_version VALUES (1, 0) ON CONFLICT DO NOTHING";

/// Also keeps others who would migrate, or found the cluster, waiting until the transaction ends.
pub(crate) const LOCK_SCHEMA: &str = "UPDATE schema_version SET version = version RETURNING version";

pub(super) async fn migrate(store: &Store) -> anyhow::Result<()> {
    let (found, known) = (upgrade(store).await.map_err(plainly)?, MIGRATIONS.len());
    ensure!(
        found <= known,
        "the database is from a newer version of Limen: its schema is version {found}, and this one knows {known}; \
         upgrade limen-control-plane"
    );
    Ok(())
}

/// Returns the version that it found.
async fn upgrade(store: &Store) -> Result<usize> {
    store.read().await?.script(VERSION_TABLE).await?;
    let mut db = store.begin().await?;
    let found = db.one::<(i64,)>(sql!(LOCK_SCHEMA)).await?.map_or(0, |(version,)| version);
    let found = usize::try_from(found).unwrap_or(usize::MAX);
    for migration in MIGRATIONS.iter().skip(found) {
        db.prolong();
        db.script(migration).await?;
        db.run(sql!("UPDATE schema_version SET version = version + 1")).await?;
    }
    db.commit().await?;
    Ok(found)
}
