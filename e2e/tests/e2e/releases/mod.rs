//! Releases: the ways that a genuine one becomes live, and that no other does.

mod at_components;
mod at_the_control_plane;
mod hardware_keys;
mod signing;
