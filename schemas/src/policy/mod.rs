//! The policy language as people write it.

mod words;

pub use words::{GrantKind, Kind, StartTls, is_name};
