//! Samples, and figures set against their goals.

use std::process::{Command, Stdio};
use std::time::Instant;

pub(crate) enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

/// How many seconds `command` takes to succeed.
pub(crate) fn seconds(command: &mut Command) -> f64 {
    let started = Instant::now();
    let status = command.stdout(Stdio::null()).status().unwrap();
    assert!(status.success(), "{command:?}: {status}");
    started.elapsed().as_secs_f64()
}

pub(crate) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub(crate) fn report(what: &str, measured: &str, figure: f64, goal: Goal, unit: &str) {
    let (met, goal) = match goal {
        Goal::AtLeast(goal) => (figure >= goal, format!("at least {goal}")),
        Goal::AtMost(goal) => (figure <= goal, format!("at most {goal}")),
    };
    println!(
        "{what}\n    {measured}\n    {figure:.2} {unit}; the goal is {goal}: {}",
        if met { "met" } else { "MISSED" }
    );
}
