//! Who has logged in, what is running and what was used: all that a live plan needs besides the release.

use std::collections::BTreeSet;

use limen_schemas::wire::{Person, RecentUse, RecentUsesRequest, RunningSession};
use limen_snapshot::Identity;
use limen_tunnel::Request;

use crate::api::{Call, Replies};
use crate::cluster::Change;
use crate::store::{BATCH, Db, Value, sql, storable};
use crate::{Result, internal};

const PAGE: u64 = 512;
const MAX_USES: u32 = 50_000;

/// Distinct requests that started sessions, each as its user, resource and principal.
#[derive(Default)]
pub(crate) struct Uses(BTreeSet<[String; 3]>);

pub(crate) async fn note_login(change: &mut Change<'_>, address: &str, idp_groups: &[String]) -> Result<()> {
    let upsert = "INSERT INTO people VALUES ($1, $2, $3) ON CONFLICT (address) DO UPDATE
         SET idp_groups = excluded.idp_groups, last_login_ms = excluded.last_login_ms";
    change.db.run(sql!(upsert, address, groups_column(idp_groups)?, change.now)).await.map(drop)
}

impl Uses {
    pub(crate) fn note(&mut self, request: &Request) {
        let principals = request.principals().chain(request.principal.is_none().then_some(""));
        let row = |principal| [&request.user.to_string(), &*request.resource, principal].map(storable);
        self.0.extend(principals.map(row));
    }

    pub(crate) async fn store(self, change: &mut Change<'_>) -> Result<()> {
        let (uses, now) = (Vec::from_iter(self.0), change.now);
        let row = |names: &[String; 3]| names.clone().map(Value::from).into_iter().chain([now.into()]);
        let upsert = " ON CONFLICT (user_name, resource, principal) DO UPDATE SET last_used_ms = excluded.last_used_ms";
        for batch in uses.chunks(BATCH) {
            change.db.run(sql!("INSERT INTO uses VALUES ").rows(batch.iter().map(row)).then(upsert)).await?;
        }
        Ok(())
    }
}

pub(crate) async fn people(call: Call, replies: Replies<Person>) -> Result<()> {
    type Row = (String, String, i64, Option<String>, Option<String>);
    let select =
        "SELECT address, idp_groups, last_login_ms, issuer, subject FROM people LEFT JOIN accounts USING (address)
         WHERE address > $1 ORDER BY address LIMIT $2";
    let mut after = String::new();
    loop {
        let page: Vec<Row> = call.cluster.read().await?.all(sql!(select, after, PAGE)).await?;
        let Some((last, ..)) = page.last() else { return Ok(()) };
        after = last.clone();
        for (address, idp_groups, last_login_ms, issuer, subject) in page {
            let (idp_groups, earlier_logins) = (groups(&idp_groups)?, Vec::new());
            replies.send(Person { address, idp_groups, last_login_ms, issuer, subject, earlier_logins }).await?;
        }
    }
}

/// Everyone who has logged in, with the groups of their last login.
pub(crate) async fn identities(db: &mut Db) -> Result<Vec<Identity>> {
    // As one text, since the driver takes longer over a row than a page does over a person.
    let select = sql!("SELECT string_agg(address || ' ' || idp_groups, $1) FROM people", "\n");
    let text = db.one::<(Option<String>,)>(select).await?.and_then(|(text,)| text).unwrap_or_default();
    let person = |(address, column): (&str, &str)| {
        Ok(Identity::Person { address: address.to_owned(), idp_groups: groups(column)? })
    };
    text.lines().filter_map(|line| line.split_once(' ')).map(person).collect()
}

pub(crate) async fn running(call: Call, replies: Replies<RunningSession>) -> Result<()> {
    type Row = (String, String, String, String, Option<String>, String, String, String, i64);
    let select = "SELECT id, user_name, idp_groups, resource, principal, features, worker, proxy, started_ms
         FROM sessions WHERE ended_ms IS NULL AND kill_reason IS NULL AND (started_ms, id) > ($1, $2)
         ORDER BY started_ms, id LIMIT $3";
    let mut after = (i64::MIN, String::new());
    loop {
        let page: Vec<Row> = call.cluster.read().await?.all(sql!(select, after.0, after.1, PAGE)).await?;
        let Some((id, .., started_ms)) = page.last() else { return Ok(()) };
        after = (*started_ms, id.clone());
        for (id, user, idp_groups, resource, principal, features, worker, proxy, started_ms) in page {
            let (idp_groups, carriers) = (groups(&idp_groups)?, vec![worker, proxy]);
            let features = features.split_whitespace().map(str::to_owned).collect();
            replies
                .send(RunningSession { id, user, idp_groups, resource, principal, features, carriers, started_ms })
                .await?;
        }
    }
}

/// In one statement, since a use between two pages would move its row past the reader.
pub(crate) async fn recent(call: Call, request: RecentUsesRequest, replies: Replies<RecentUse>) -> Result<()> {
    let select = "SELECT user_name, resource, NULLIF(principal, ''), last_used_ms FROM uses
         WHERE last_used_ms >= $1 ORDER BY last_used_ms DESC LIMIT $2";
    let select = sql!(select, request.since_ms, u64::from(request.limit.min(MAX_USES)));
    let rows = call.cluster.read().await?.all(select).await?;
    for (user, resource, principal, last_used_ms) in rows {
        replies.send(RecentUse { user, resource, principal, last_used_ms }).await?;
    }
    Ok(())
}

pub(crate) fn groups_column(idp_groups: &[String]) -> Result<String> {
    serde_json::to_string(idp_groups).map_err(internal)
}

fn groups(column: &str) -> Result<Vec<String>> {
    serde_json::from_str(column).map_err(internal)
}
