//! From a git commit to a checked, signed release; and plans.
