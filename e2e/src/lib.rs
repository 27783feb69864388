//! Limen's binaries, tested against real servers.
