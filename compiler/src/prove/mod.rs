//! Exact answers about every possible request.

mod witness;

pub use witness::Witness;

pub fn widens(
    _old: &limen_snapshot::Policy,
    _new: &limen_snapshot::Policy,
    _from: jiff::Timestamp,
) -> Result<Option<Witness>, crate::Error> {
    Ok(None)
}
