//! The one end-to-end test binary. Each module tells the stories of one subject.

#![cfg(test)]

mod commands;
mod console;
mod dev;
mod fleet_tokens;
mod joining;
mod kms;
mod kubernetes;
mod local_policy;
mod mocks;
mod networks;
mod outages;
mod plans;
mod postgres;
mod promises;
mod releases;
mod reviews;
mod revocation;
mod routing;
mod sign_on;
mod ssh;
mod systemd;
mod tcp;
mod workloads;
