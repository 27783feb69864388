//! Limen's contracts: the policy language's JSON Schemas and the wire messages.

pub mod policy;
pub mod wire;
