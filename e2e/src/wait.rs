//! Awaiting conditions. Deadlines here only keep a broken test from hanging: they measure nothing.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Long enough for a busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(150);

/// Polls until `check` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, what, check)
}

#[track_caller]
pub fn within<T>(deadline: Duration, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(started.elapsed() < deadline, "waited {deadline:?} in vain for {what}");
        std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(500)));
    }
}

/// A loopback port that no other test here is given, below the range from which the kernel picks.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    eventually("a free port", || {
        let port = fastrand::u16(10_000..32_000);
        // Connecting, not binding: a child that another thread forks just now would keep a listener open.
        let free = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err();
        (free && GIVEN.lock().unwrap().insert(port)).then_some(port)
    })
}
