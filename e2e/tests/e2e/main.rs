//! The one end-to-end test binary. Each module tells the stories of one subject.

#![cfg(test)]

mod commands;
mod dev;
mod joining;
mod local_policy;
mod mocks;
mod networks;
mod outages;
mod plans;
mod promises;
mod releases;
mod reviews;
mod revocation;
mod routing;
mod ssh;
mod tcp;
