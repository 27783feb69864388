//! The runbooks of `docs/recovery.md`, each run from the page itself.

mod drill;
mod emergencies;
mod replaying;
mod restoring;
mod signing_keys;

use std::process::Command;

use limen_e2e::{Cluster, Person, Run, Runbook, eventually};

const PAGE: &str = "recovery.md";

/// A step of the page in the cluster's folder, with the settings of its control plane.
#[track_caller]
fn on_host(cluster: &Cluster, book: &Runbook, heading: &str, nth: usize) -> Command {
    let (mut step, settings) = (book.step(heading, nth), cluster.control_plane());
    step.envs(settings.get_envs().filter_map(|(name, value)| Some((name, value.filter(|_| name != "PATH")?))));
    step.env("LIMEN_DATA_DIR", cluster.path("control-plane")).current_dir(cluster.path(""));
    step
}

/// A step of the page in the policy repository, as the admin.
#[track_caller]
fn in_repo(cluster: &Cluster, book: &Runbook, heading: &str, nth: usize) -> Command {
    let mut step = book.step(heading, nth);
    step.env("LIMEN_HOME", &cluster.admin.home).current_dir(cluster.path("repo"));
    step
}

fn path(cluster: &Cluster, name: &str) -> String {
    cluster.path(name).to_str().unwrap().to_owned()
}

#[track_caller]
fn is_told(person: &Person, why: &str) {
    eventually(why, || person.ssh("web", "true").run().stderr.contains(why).then_some(()));
}

#[test]
fn every_runbook_on_the_page_has_a_story() {
    let told = [&restoring::HEADINGS[..], &signing_keys::HEADINGS, &emergencies::HEADINGS].concat();
    for heading in Runbook::read(PAGE).headings() {
        assert!(told.contains(&heading), "no test follows `{heading}`");
    }
}
