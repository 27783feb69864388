//! What an admin does with the cluster's authorities: list, export and rotate. Their keys are kept by `cluster`.

pub(crate) mod ca_file;
mod export;
mod obstacles;
mod rotate;

pub(crate) use self::export::export;
pub(crate) use self::rotate::{Turned, list, step};
