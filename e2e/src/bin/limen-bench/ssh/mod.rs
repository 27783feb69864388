//! SSH through Limen, beside two OpenSSH jumps and the direct way to the same sshd.

pub(crate) mod ansible;
pub(crate) mod distance;
pub(crate) mod keystrokes;
mod link;
pub(crate) mod nearby;
pub(crate) mod released;
pub(crate) mod stop;
mod ways;
