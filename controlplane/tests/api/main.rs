//! The control plane's binary, through gRPC over mTLS. Each test runs on SQLite and on PostgreSQL.
#![cfg(test)]

macro_rules! on_both_databases {
    ($($test:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            async fn $test() {
                super::$test(crate::plane::Plane::new(crate::database::Backend::Sqlite).await).await;
            })*
        }

        mod postgres {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            async fn $test() {
                super::$test(crate::plane::Plane::new(crate::database::Backend::Postgres).await).await;
            })*
        }
    };
}

mod audit;
mod authorities;
mod catalogue;
mod client;
mod console;
mod crowds;
mod database;
mod export;
mod fleets;
mod following;
mod jobs;
mod joining;
mod permissions;
mod plane;
mod records;
mod releases;
mod replicas;
mod sessions;
mod starting;
mod workloads;
