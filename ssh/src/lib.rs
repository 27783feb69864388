//! The SSH transport and key authentication, both roles, with no I/O.
