//! The audit trail: events, the chain that orders them, and reading them back. `docs/audit.md` is its reference.

mod chain;
mod event;
mod queries;
mod read;
mod refusals;

pub(crate) use self::chain::{ChainHead, append, verify};
pub(crate) use self::event::Event;
pub(crate) use self::read::stream;
pub(crate) use self::refusals::{Refusals, Source};

/// The `by` of what is done on the control plane's own host. No address or bot is spelled like this.
pub(crate) const HOST: &str = "host";
