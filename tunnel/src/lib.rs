//! Being connected to a cluster: dialling, streams, joining and renewal, and following the snapshot.
//!
//! A proxy or a worker becomes a [`Member`]. Its [`Feed`] gives the latest [`Snapshot`], which turns a [`Request`]
//! into a [`Permit`]; the same feed then says when that permit is revoked.

mod admission;
mod audit;
mod backlog;
mod backoff;
mod budget;
pub mod client_address;
pub mod control;
pub mod daemon;
pub mod dial;
mod feed;
pub mod frame;
mod intake;
pub mod job;
pub mod kubernetes;
mod lobby;
mod member;
pub mod metrics;
pub mod pump;
pub mod replicas;
mod socket;
mod state;
pub mod stream;
mod tunnels;
pub mod version;
pub mod websocket;
pub mod workload;

pub use admission::{
    Permit, Request, Retired, Running, Snapshot, check_host, check_kind, distrusted, ends_logins, identity_of, is_id,
};
pub use audit::{Auditor, event};
pub use backoff::Backoff;
pub use budget::Budgets;
pub use feed::{FRESH, Feed};
pub use intake::Intake;
pub use lobby::Lobby;
pub use member::{INVALID_TOKEN, Member, MemberArgs, Repin, Vitals};
pub use socket::Socket;
pub use state::{State, StateError, StateKey};
pub use tunnels::Tunnels;
pub use version::VERSION;
