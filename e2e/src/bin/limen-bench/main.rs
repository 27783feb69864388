//! Measures Limen beside OpenSSH, HAProxy and Cedar, in one run on one machine, with recording and audit on.
//! `ci/bench` runs it.

#![expect(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

mod audit;
mod console;
mod figure;
mod haproxy;
mod kubernetes;
mod memory;
mod player;
mod policy;
mod postgres;
mod rotation;
mod scale;
mod sessions;
mod shipper;
mod ssh;
mod start;
mod swarm;
mod target;
mod tcp;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use limen_e2e::Chaos;

#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    /// What to measure [default: all]
    groups: Vec<String>,
    /// The sizes of the fleet, for `scale`
    #[arg(long, value_delimiter = ',', default_values_t = [1000, 10_000])]
    workers: Vec<usize>,
    /// How many sessions `sessions` and `soak` open [default: 10,000 and 100,000]
    #[arg(long)]
    sessions: Option<usize>,
    /// Another `limen` for `start` to time, such as the one from `cargo install`
    #[arg(long)]
    limen: Option<PathBuf>,
    /// Fixes the faults of `chaos` [default: at random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long `chaos` goes on
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    #[command(subcommand)]
    child: Option<Child>,
}

/// What this program runs in a process of its own.
#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Shard(swarm::Shard),
    #[command(hide = true)]
    ScaleHere { workers: usize },
}

fn main() {
    let args = Args::parse();
    match args.child {
        Some(Child::Shard(shard)) => shard.run(),
        Some(Child::ScaleHere { workers }) => scale::measure_here(workers),
        None => measure(&args),
    }
}

fn measure(args: &Args) {
    let cores = std::thread::available_parallelism().unwrap();
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": ")).unzip().1;
    println!("{cores} cores of {}\n", model.unwrap_or("an unknown processor"));
    let chaos = Chaos {
        seed: args.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        duration: Duration::from_mins(args.minutes),
        // Past a revocation's bound, and past a session's lease.
        longest_fault: Duration::from_mins(1),
    };
    for (group, measure) in [
        ("ssh", &ssh::measure as &dyn Fn()),
        ("start", &|| start::measure(args.limen.as_deref())),
        ("sessions", &|| sessions::measure(args.sessions)),
        ("memory", &memory::measure),
        ("soak", &|| memory::soak(args.sessions)),
        ("tcp", &tcp::measure),
        ("postgres", &postgres::measure),
        ("kubernetes", &kubernetes::measure),
        ("rotation", &rotation::measure),
        ("policy", &policy::measure),
        ("audit", &audit::measure),
        ("console", &console::measure),
        ("player", &player::measure),
        ("scale", &|| scale::measure(&args.workers)),
        ("chaos", &|| chaos.run()),
    ] {
        if args.groups.is_empty() || args.groups.iter().any(|wanted| wanted == group) {
            measure();
        }
    }
}
