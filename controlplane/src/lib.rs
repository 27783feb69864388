//! Limen's control plane: decides and records.
