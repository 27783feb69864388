//! Components, and the tokens with which more could join.

use jiff::Timestamp;
use limen_schemas::wire::{ComponentInfo, TokenInfo};
use serde_json::{Value, json};

use super::paging::{Links, ROWS};
use super::{Reply, Visit};
use crate::Result;
use crate::components::{self, MEMBER, is_connected};
use crate::store::{Statement, sql};

pub(super) async fn list(visit: Visit) -> Result<Reply> {
    let (now, mut db) = (Timestamp::now(), visit.call.cluster.read().await?);
    let narrow = |select: Statement| {
        let select = match visit.query("state") {
            Some("connected") => is_connected(select.then("WHERE "), now),
            Some("offline") => is_connected(select.then("WHERE NOT "), now).then(" AND ").then(MEMBER),
            Some("revoked") => select.then("WHERE NOT ").then(MEMBER),
            _ => select.then("WHERE ").then(MEMBER),
        };
        let select = select.when(" AND kind = ?", visit.query("kind")).when(
            " AND (REPLACE(LOWER(name), ?, '') <> LOWER(name) OR grant_name = ? OR id = ?)",
            visit.query("name").map(str::to_ascii_lowercase),
        );
        let select = match visit.query("after").and_then(|key| key.split_once('.')) {
            Some((id, name)) => select.then(" AND (name, id) > ").list([name, id]),
            None => select,
        };
        select.when(" ORDER BY name, id LIMIT ?", Some(ROWS as u64 + 1))
    };
    let mut found = components::describe(&mut db, &visit.call.live, narrow).await?;
    let links = Links::trim(&visit, &mut found, |it| format!("{}.{}", it.id, it.name));
    let select = is_connected(sql!("SELECT kind, COUNT(CASE WHEN "), now);
    let select = select.then(" THEN 1 END), COUNT(*) FROM components WHERE ").then(MEMBER);
    let totals: Vec<(String, i64, i64)> = db.all(select.then(" GROUP BY kind ORDER BY kind")).await?;
    let describe = |it: &ComponentInfo| {
        json!({
            "id": it.id, "name": it.name, "kind": it.kind().to_string(), "grant": it.grant, "connected": it.connected,
            "revoked": it.revoked, "cut_off": it.cut_off, "tunnels": it.tunnels, "version": it.version,
            "serial": it.serial, "trouble": it.trouble, "expires": it.expires_ms,
            "expired": it.expires_ms <= now.as_millisecond(),
        })
    };
    let components: Vec<Value> = found.iter().map(describe).collect();
    Ok(Reply::page("components.html", json!({ "components": components, "totals": totals, "links": links })))
}

/// The nearest deadline first.
pub(super) async fn tokens(visit: Visit) -> Result<Reply> {
    let mut usable = components::tokens::usable(&mut visit.call.cluster.read().await?, &visit.call.live).await?;
    let key = |token: &TokenInfo| format!("{:016}.{}", token.expires_ms, token.name);
    usable.retain(|token| visit.query("after").is_none_or(|after| *key(token) > *after));
    let links = Links::trim(&visit, &mut usable, key);
    let now = Timestamp::now().as_millisecond();
    let describe = |it: &TokenInfo| {
        json!({
            "name": it.name, "kind": it.kind().to_string(), "grant": it.grant, "type": it.r#type,
            "created_by": it.created_by, "expires": it.expires_ms, "left": it.expires_ms - now,
            "old_valid_until": it.old_valid_until_ms.filter(|until| *until > now),
        })
    };
    let tokens: Vec<Value> = usable.iter().map(describe).collect();
    Ok(Reply::page("tokens.html", json!({ "tokens": tokens, "links": links })))
}
