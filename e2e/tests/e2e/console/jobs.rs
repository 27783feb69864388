//! An admin looks after certificate jobs, in Chromium and at the command line.

use std::fs;

use limen_e2e::{ADMIN, Browser, Cluster, Options, Run, eventually};
use serde_json::Value;

/// A rejection repeats the path.
const MARKUP: &str = "<img src=x id=injected>";

#[test]
fn an_admin_sees_why_a_job_was_rejected_and_runs_it_again() {
    let cluster = Cluster::start(Options::default());
    let browser = Browser::start();
    let origin = browser.enter(&cluster.admin);
    browser.go(&format!("{origin}/console/jobs"));
    browser.shows("No certificates");

    let [allowed, forbidden] = ["tls", MARKUP].map(|name| cluster.path(name).display().to_string());
    [&allowed, &forbidden].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let allow = |folders: &[&String]| {
        cluster.set_local_policy(&format!("certificate_targets = ['pay.internal']\nallowed_paths = {folders:?}\n"));
    };
    let table = |name: &str, folder: &str| {
        let paths = format!("key_path = '{folder}/{name}.key'\ncert_path = '{folder}/{name}.pem'");
        format!("[certificate.{name}]\nvia = '*'\ndns_names = '{name}.pay.internal'\n{paths}\n")
    };
    allow(&[&allowed]);
    let tables = table("orders", &allowed) + &table("ledger", &forbidden) + &table("shop", &allowed);
    cluster.apply(&[("policy/certificates.toml", &(tables + "reload = 'reload-nginx'\n"))]);
    let awaits = |wanted: [&str; 3]| {
        eventually("the jobs have settled", || {
            let jobs = cluster.admin(&["jobs", "--format", "json"]).json();
            let statuses = jobs.as_array().unwrap().iter().map(|job| &job["status"]);
            statuses.eq(&wanted.map(Value::from)).then_some(jobs)
        })
    };
    let jobs = awaits(["rejected", "succeeded", "unrouted"]);
    let id = jobs[0]["id"].as_str().unwrap();

    let lack = "the worker `worker` lacks `reload-nginx` in `allowed_commands`";
    let (listed, shown) = (cluster.admin(&["jobs"]).ok(), cluster.admin(&["jobs", "show", id]).ok());
    assert!(listed.contains("path_not_allowlisted: ") && listed.contains(lack), "{listed}");
    assert!(shown.contains("Reason        path_not_allowlisted\n") && shown.contains(" dispatched "), "{shown}");
    cluster.admin(&["jobs", "rerun", "unrouted-shop"]).fails_with(lack);

    let shows_as_text = |page: &str| {
        browser.shows(MARKUP);
        assert_eq!(browser.run("return document.querySelectorAll('#injected').length"), 0);
        browser.fits(page);
    };
    browser.go(&format!("{origin}/console/jobs"));
    shows_as_text("jobs");
    browser.shows(&lack.replace('`', ""));
    let order = "return [...document.querySelectorAll('tbody b')].map(it => it.textContent).join()";
    assert_eq!(browser.run(order), "ledger,shop,orders");
    browser.go(&format!("{origin}/console/jobs?status=rejected&name=PAY"));
    assert_eq!(browser.run(order), "ledger");
    browser.click("tbody a");
    browser.shows("Timeline");
    shows_as_text("job-rejected");

    allow(&[&allowed, &forbidden]);
    browser.click("#rerun");
    browser.shows("The job was queued again");
    let jobs = awaits(["succeeded", "succeeded", "unrouted"]);
    assert_eq!(cluster.event("job.rerun", |event| event["job"] == id)["by"], ADMIN);
    browser.go(&format!("{origin}/console/jobs/{id}"));
    browser.shows(jobs[0]["fingerprint"].as_str().unwrap());
    shows_as_text("job");
}
