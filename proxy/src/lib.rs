//! Limen's edge proxy: enforces and relays.
