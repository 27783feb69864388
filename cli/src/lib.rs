//! The limen command.
