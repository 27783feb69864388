//! Connecting and copying, when the target is a round trip of 40 ms away.
//!
//! Half of it lies between the user and the proxy, or the first jump; half between that and the worker, or the second
//! jump. With all of it at the user's end the jumps would do worse, since the first would be twice as far.

use std::time::Duration;

use super::link::Link;
use super::ways::{Direction, Leg, Way, Ways};
use crate::chart;
use crate::figure::{Goal, race, report, size};
use crate::target::assert_audited;

const ROUND_TRIP_MS: u32 = 40;
const CONNECTIONS: usize = size(11, 3);
const COPIES: usize = size(3, 1);
const COPY_MIB: usize = size(128, 16);

const WAYS: [Way; 3] = [Way::Limen, Way::Jumps, Way::Direct];

pub(crate) fn measure() {
    // The near ways have relays too, so that the difference is the delay alone.
    let [near, far] = [0, ROUND_TRIP_MS].map(|milliseconds| {
        let whole = Duration::from_millis(milliseconds.into());
        Ways::over(|leg, port| match leg {
            Leg::UserToProxy | Leg::ProxyToWorker => Link::new(whole / 2).relay(port),
            Leg::UserToTarget => Link::new(whole).relay(port),
        })
    });
    connect(&near, &far);
    for (direction, name) in Direction::BOTH {
        let figures @ [limen, jumps, direct] = race(COPIES, WAYS, |&way| far.copy(way, direction, COPY_MIB));
        let measured = format!("Limen {limen:.1} MiB/s, two jumps {jumps:.1} MiB/s, direct {direct:.1} MiB/s");
        let what = format!("Bulk copy {name}, {ROUND_TRIP_MS} ms away");
        report(&what, &measured, limen / direct, Goal::AtLeast(0.8), "times as fast as direct");
        chart::keep(&format!("distance {name}"), figures);
    }
    assert_audited(&far.cluster, CONNECTIONS + 2 * COPIES);
}

fn connect(near: &Ways, far: &Ways) {
    let times = [near, far].map(|ways| race(CONNECTIONS, WAYS, |&way| ways.connect(way)));
    let trips = [0, 1, 2].map(|way| (times[1][way] - times[0][way]) / f64::from(ROUND_TRIP_MS));
    let [limen, jumps, direct] = [0, 1, 2].map(|way| {
        format!("{:.0} ms, against {:.0} at no distance: {:.1} round trips", times[1][way], times[0][way], trips[way])
    });
    report(
        &format!("ssh host true, {ROUND_TRIP_MS} ms away"),
        &format!("Limen {limen}\n    two jumps {jumps}\n    direct {direct}"),
        trips[1] - trips[0],
        Goal::AtLeast(1.0),
        "round trips fewer than two jumps",
    );
    chart::keep("distance connect", times[1]);
}
