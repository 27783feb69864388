//! The audit trail: events, the chain that orders them, and reading them back. `docs/audit.md` is its reference.

mod chain;
mod checkpoint;
mod event;
mod outbox;
mod page;
mod queries;
mod reader;
mod reads;
mod refusals;
mod stream;
mod verify;

pub(crate) use self::chain::append;
pub(crate) use self::checkpoint::sign;
pub(crate) use self::event::Event;
pub(crate) use self::outbox::{Cursor, Outbox};
pub(crate) use self::page::page;
pub(crate) use self::reader::{Limit, Reader, Stored};
pub(crate) use self::reads::{Read, Reads};
pub(crate) use self::refusals::{Refusal, Refusals, Source};
pub(crate) use self::stream::stream;
pub(crate) use self::verify::{rows, verify};

/// The `by` of what is done on the control plane's own host. No address or bot is spelled like this.
pub(crate) const HOST: &str = "host";
