//! Limen's worker: reaches targets and records sessions.
