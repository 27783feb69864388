//! Both roles, against each other and against OpenSSH.
#![cfg(test)]

mod authentication;
mod fixtures;
mod openssh;
mod transport;
