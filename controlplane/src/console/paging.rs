//! Paging through a long history, newest first, at a cost that no filter can raise.
//!
//! One filter leads, along an index of its own. The others are tried on a bounded stretch of what it finds, and a page
//! that comes out short says where to look on from.

use jiff::Timestamp;
use serde::Serialize;
use tonic::Status;

use super::Visit;
use crate::store::{Db, Statement, Value, sql};
use crate::{Result, quoted};

pub(super) const ROWS: usize = 50;
const STRETCH: u64 = 4000;
const DAY_MS: i64 = 86_400_000;

pub(super) struct History {
    pub(super) table: &'static str,
    pub(super) time: &'static str,
    /// The two columns in which every leading index ends. The second names a row.
    pub(super) order: [&'static str; 2],
    /// Turns the second back from text.
    pub(super) id: fn(&str) -> Option<Value>,
}

/// A condition, with `?` for its value if it has one.
pub(super) type Filter = (&'static str, Option<String>);

#[derive(Default, Serialize)]
pub(super) struct Links {
    first: Option<String>,
    next: Option<String>,
    /// The page is short only because the stretch ended.
    partial: bool,
}

impl History {
    /// The ids of a page. `filters` come with the most selective first; `from` and `to` are read from the query.
    pub(super) async fn page(&self, db: &mut Db, visit: &Visit, filters: &[Filter]) -> Result<(Vec<Value>, Links)> {
        let (days, [major, minor]) = ([day(visit, "from", 0)?, day(visit, "to", DAY_MS)?], self.order);
        let (leading, others) = filters.split_at(filters.len().min(1));
        let by_time = major == self.time;
        let unreadable = || Status::invalid_argument("this link to a page is damaged; start from the first page");
        let before = visit.query("after").map(|key| self.key(key).ok_or_else(unreadable)).transpose()?;

        let keys = || sql!("SELECT ").then(major).then(", CAST(").then(minor).then(" AS TEXT) FROM ");
        let sorted =
            |select: Statement| select.then(" ORDER BY t.").then(major).then(" DESC, t.").then(minor).then(" DESC");
        let stretch = |select: Statement| {
            let mut select = narrow(select.then(self.table).then(" t WHERE 1 = 1"), leading);
            if by_time {
                // Given two upper bounds, SQLite may seek by the looser.
                select = self.within(select, [days[0], days[1].filter(|_| before.is_none())]);
            }
            if let Some((at, Some(id))) = before.map(|(at, id)| (at, (self.id)(id))) {
                select = select.then(" AND (").then(major).then(", ").then(minor).then(") < ").list([at.into(), id]);
            }
            sorted(select)
        };
        let select = stretch(keys().then("(SELECT * FROM ")).when(" LIMIT ?) t WHERE 1 = 1", Some(STRETCH));
        let select = sorted(self.within(narrow(select, others), days)).when(" LIMIT ?", Some(ROWS as u64 + 1));
        let mut found: Vec<(i64, String)> = db.all(select).await?;
        let full = found.len() > ROWS;
        found.truncate(ROWS);
        let last = match full {
            true => found.last().cloned(),
            false => db.one(stretch(keys()).when(" LIMIT 1 OFFSET ?", Some(STRETCH - 1))).await?,
        };
        let partial = !full && last.is_some();
        let links = Links { partial, ..Links::new(visit, last.map(|(at, id)| format!("{at}.{id}"))) };
        Ok((found.iter().filter_map(|(_, id)| (self.id)(id)).collect(), links))
    }

    fn key<'a>(&self, text: &'a str) -> Option<(i64, &'a str)> {
        let (at, id) = text.split_once('.')?;
        (self.id)(id).and(Some((at.parse().ok()?, id)))
    }

    fn within(&self, mut select: Statement, days: [Option<i64>; 2]) -> Statement {
        for (comparison, ms) in [" >= ?", " < ?"].into_iter().zip(days).filter(|(_, ms)| ms.is_some()) {
            select = select.then(" AND ").then(self.time).when(comparison, ms);
        }
        select
    }
}

impl Links {
    /// `last` is the key of this page's last row, if more may follow.
    pub(super) fn new(visit: &Visit, last: Option<String>) -> Self {
        let link = |after: Option<String>| {
            let kept = visit.asked.query.iter().filter(|(name, _)| !["after", "done"].contains(&name.as_str()));
            let mut query = form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(kept).extend_pairs(after.map(|key| ("after", key)));
            format!("{}?{}", visit.pattern, query.finish())
        };
        Self { first: visit.query("after").map(|_| link(None)), next: last.map(Some).map(link), partial: false }
    }

    /// For `rows` that were asked for with one to spare, which this drops.
    pub(super) fn trim<T>(visit: &Visit, rows: &mut Vec<T>, key: impl Fn(&T) -> String) -> Self {
        let more = rows.len() > ROWS;
        rows.truncate(ROWS);
        Self::new(visit, rows.last().filter(|_| more).map(key))
    }
}

fn narrow(select: Statement, filters: &[Filter]) -> Statement {
    filters.iter().fold(select, |select, (condition, value)| match value {
        Some(value) => select.then(" AND ").when(condition, Some(value)),
        None => select.then(" AND ").then(condition),
    })
}

/// The start of a day in UTC, plus `offset`.
fn day(visit: &Visit, name: &str, offset: i64) -> Result<Option<i64>> {
    let read = |text| {
        let malformed = |_| Status::invalid_argument(format!("{} is not a day such as `2030-01-31`", quoted(text)));
        format!("{text}T00:00:00Z").parse().map(|start: Timestamp| start.as_millisecond() + offset).map_err(malformed)
    };
    visit.query(name).map(read).transpose()
}
