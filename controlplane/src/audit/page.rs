//! Selecting a page of events that is bounded in bytes too, since one event can hold a very long statement.

use crate::store::{Statement, sql};

/// A page ends with the event that takes it past this.
const MAX_BYTES: u64 = 8 << 20;

/// Selects `columns` of the first events, `limit` at most, that meet the condition which `narrow` adds.
pub(crate) fn page(columns: &'static str, limit: u64, narrow: impl FnOnce(Statement) -> Statement) -> Statement {
    let select = sql!("SELECT ").then(columns).then(
        " FROM audit WHERE seq IN (SELECT seq FROM (SELECT seq, SUM(bytes) OVER (ORDER BY seq) - bytes AS earlier
         FROM (SELECT seq, octet_length(line) AS bytes FROM audit WHERE ",
    );
    narrow(select)
        .when(" ORDER BY seq LIMIT ?) AS matching) AS summed", Some(limit))
        .when(" WHERE earlier < ?) ORDER BY seq", Some(MAX_BYTES))
}
