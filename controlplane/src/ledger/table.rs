//! One table of the ledger: its rows in memory, their digest, and the statements that keep the database in step.

use std::collections::BTreeMap;
use std::ops::Bound;

use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use sqlx::any::AnyRow;

use crate::Result;
use crate::cluster::Sealer;
use crate::store::{BATCH, Db, Value, sql, storable};

pub(crate) trait Row: Clone + Send + Sync + for<'r> FromRow<'r, AnyRow> {
    const TABLE: &str;
    /// The names of the columns that make up the key, with commas between them.
    const KEY: &str;
    const COLUMNS: &str;

    fn key(&self) -> Key;
    fn values(&self) -> Vec<Value>;
}

pub(crate) type Key = Vec<String>;

/// A key and its new row, which is `None` if the row was removed.
#[derive(Serialize, Deserialize)]
pub(super) struct Edit<R>(Key, Option<R>);

#[derive(Clone)]
pub(crate) struct Table<R> {
    rows: RedBlackTreeMapSync<Key, R>,
    /// The XOR of the rows' MACs. It never leaves memory, where nobody can look for other rows with the same.
    sum: [u8; 32],
    /// The row that each key had before it was edited, until the edits are written.
    replaced: BTreeMap<Key, Option<R>>,
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self { rows: RedBlackTreeMapSync::new_sync(), sum: [0; 32], replaced: BTreeMap::new() }
    }
}

impl<R: Row> Table<R> {
    /// The row of a table whose key is one column.
    pub(crate) fn get(&self, key: &str) -> Option<&R> {
        self.rows.get(&[key.to_owned()][..])
    }

    /// The rows whose key begins with `first`.
    pub(crate) fn all_of(&self, first: &str) -> impl Iterator<Item = &R> {
        let rows = self.rows.range((Bound::Included(vec![first.to_owned()]), Bound::Unbounded));
        rows.take_while(move |(key, _)| key[0] == first).map(|(_, row)| row)
    }

    /// Every row, in order of key.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &R> {
        self.rows.values()
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.size()
    }

    /// Adds a row, or replaces the one with its key. The change that owns this copy writes it when it commits.
    pub(crate) fn put(&mut self, row: R) {
        self.edit(Edit(row.key(), Some(row)));
    }

    pub(crate) fn remove(&mut self, key: &str) {
        if self.get(key).is_some() {
            self.edit(Edit(vec![key.to_owned()], None));
        }
    }

    /// Removes the rows that `condition` holds of, and returns them.
    pub(crate) fn remove_where(&mut self, condition: impl Fn(&R) -> bool) -> Vec<R> {
        let removed: Vec<R> = self.iter().filter(|row| condition(row)).cloned().collect();
        removed.iter().for_each(|row| self.edit(Edit(row.key(), None)));
        removed
    }

    pub(super) async fn read(db: &mut Db, sealer: &Sealer) -> Result<Self> {
        let mut table = Self::default();
        db.prolong();
        for row in db.all::<R>(sql!("SELECT ").then(R::COLUMNS).then(" FROM ").then(R::TABLE)).await? {
            table.put(row);
        }
        table.settle(sealer);
        db.prolong();
        Ok(table)
    }

    /// It is `None` for an empty table.
    pub(super) fn digest(&self, sealer: &Sealer) -> Option<String> {
        (!self.rows.is_empty()).then(|| hex::encode(&sealer.tag(&["table", R::TABLE, &hex::encode(self.sum)])[..16]))
    }

    pub(super) fn is_edited(&self) -> bool {
        !self.replaced.is_empty()
    }

    pub(super) async fn write_edits(&mut self, db: &mut Db, sealer: &Sealer) -> Result<Vec<Edit<R>>> {
        let edits = self.settle(sealer);
        // Even a new key is deleted first, or a row that someone had planted would stop a lock from being stored.
        for batch in edits.chunks(BATCH) {
            let delete = sql!("DELETE FROM ").then(R::TABLE).then(" WHERE (").then(R::KEY).then(") IN (VALUES ");
            db.prolong();
            db.run(delete.rows(batch.iter().map(|Edit(key, _)| key)).then(")")).await?;
        }
        insert(db, edits.iter().filter_map(|Edit(_, row)| row.as_ref()).collect()).await?;
        Ok(edits)
    }

    pub(super) async fn rewrite(&self, db: &mut Db) -> Result<()> {
        db.prolong();
        db.run(sql!("DELETE FROM ").then(R::TABLE)).await?;
        insert(db, self.iter().collect()).await
    }

    /// A row goes under its own key whatever the edit says, since the digest covers only rows.
    pub(super) fn replay(&mut self, edits: Vec<Edit<R>>, sealer: &Sealer) {
        for Edit(key, row) in edits {
            self.edit(Edit(row.as_ref().map_or(key, R::key), row));
        }
        self.settle(sealer);
    }

    fn edit(&mut self, Edit(key, row): Edit<R>) {
        self.replaced.entry(key.clone()).or_insert_with(|| self.rows.get(&key).cloned());
        match row {
            Some(row) => self.rows.insert_mut(key, row),
            None => _ = self.rows.remove_mut(&key),
        }
    }

    /// Takes the edits so far into the sum, and returns them.
    fn settle(&mut self, sealer: &Sealer) -> Vec<Edit<R>> {
        let mut edits = Vec::new();
        for (key, old) in std::mem::take(&mut self.replaced) {
            let new = self.rows.get(&key).cloned();
            for row in old.iter().chain(&new) {
                self.sum.iter_mut().zip(mac(row, sealer)).for_each(|(sum, byte)| *sum ^= byte);
            }
            edits.push(Edit(key, new));
        }
        edits
    }
}

async fn insert<R: Row>(db: &mut Db, rows: Vec<&R>) -> Result<()> {
    for batch in rows.chunks(BATCH) {
        let insert = sql!("INSERT INTO ").then(R::TABLE).then(" (").then(R::COLUMNS).then(") VALUES ");
        db.prolong();
        db.run(insert.rows(batch.iter().map(|row| row.values()))).await?;
    }
    Ok(())
}

/// The MAC of a row as the database will hand it back.
fn mac<R: Row>(row: &R, sealer: &Sealer) -> Vec<u8> {
    let columns = row.values().into_iter().map(|value| match value {
        Value::Integer(None) | Value::Text(None) => "null".to_owned(),
        Value::Integer(Some(integer)) => integer.to_string(),
        Value::Text(Some(text)) => format!("'{}", storable(&text)),
        Value::Bytes(bytes) => hex::encode(bytes),
    });
    sealer.tag(&Vec::from_iter(["row".to_owned(), R::TABLE.to_owned()].into_iter().chain(columns)))
}
