//! Compiled policy: verify it, decide with it.
