//! Measures Limen beside OpenSSH, HAProxy and Cedar, in one run on one machine, with recording and audit on.
//! `ci/bench` runs it.

#![expect(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

mod audit;
mod console;
mod figure;
mod haproxy;
mod kubernetes;
mod player;
mod policy;
mod postgres;
mod rotation;
mod shipper;
mod ssh;
mod swarm;
mod tcp;

fn main() {
    let cores = std::thread::available_parallelism().unwrap();
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": ")).unzip().1;
    println!("{cores} cores of {}\n", model.unwrap_or("an unknown processor"));
    let parts: Vec<String> = std::env::args().skip(1).collect();
    for (part, measure) in [
        ("ssh", ssh::measure as fn()),
        ("tcp", tcp::measure),
        ("postgres", postgres::measure),
        ("kubernetes", kubernetes::measure),
        ("rotation", rotation::measure),
        ("policy", policy::measure),
        ("audit", audit::measure),
        ("console", console::measure),
        ("player", player::measure),
    ] {
        if parts.is_empty() || parts.iter().any(|wanted| wanted == part) {
            measure();
        }
    }
}
