//! Nothing of a user's runs once their session has ended. A millisecond lies between the worker and the server, since on
//! bare loopback a server learns of a closed connection sooner than on any network.

use std::time::Duration;

use limen_e2e::{Forward, Link, Run, Signal, eventually};

use super::wire::Client;
use super::{RULE, Scene};

const NAP: &str = "select pg_sleep(600)";

/// It catches each cancel, and has the server stop checking the connection.
const STUBBORN: &str = "do $$ begin perform set_config('client_connection_check_interval', '0', false); \
    loop begin perform pg_sleep(600); exception when query_canceled then end; end loop; end $$";

struct Distant {
    scene: Scene,
    forward: Forward,
    _link: Link,
}

impl Distant {
    fn new() -> Self {
        let scene = Scene::new();
        let link = Link::delaying(scene.database.port, Duration::from_millis(1));
        let resource =
            scene.database.resource("db").replace(&format!(":{}", scene.database.port), &format!(":{}", link.port));
        scene.cluster.apply(&[("policy/db.toml", &format!("{resource}databases = 'shop'\n{RULE}"))]);
        scene.ask("app@db", "create table t (n int)");
        Self { forward: scene.alice.forward("app@db"), scene, _link: link }
    }

    /// A client whose `first` statement is running, with two inserts queued behind it.
    fn pipeline(&self, first: &str) -> Client {
        let mut client = Client::ready(self.forward.port);
        client.queries(&[first, "insert into t values (1)", "insert into t values (2)"]);
        client
    }

    fn lock(&self) {
        self.scene.cluster.admin(&["lock", "alice@example.com"]).ok();
    }

    #[track_caller]
    fn nothing_more_ran(&self) {
        let left = || self.scene.database.sql("select count(*) from pg_stat_activity where usename = 'app'");
        eventually("the server's processes to end", || (left() == "0").then_some(()));
        assert_eq!(self.scene.database.sql("\\connect shop\nselect count(*) from t"), "0");
    }

    /// The `stopped` of each `postgres.stop`.
    fn stops(&self) -> Vec<bool> {
        self.scene.audited();
        self.scene.cluster.events("postgres.stop").iter().map(|stop| stop["stopped"] == true).collect()
    }
}

#[test]
fn a_lock_stops_what_is_running_and_what_is_queued() {
    let distant = Distant::new();
    let _clients = [distant.pipeline(NAP), Client::ready(distant.forward.port)];
    distant.scene.sleeps(&[NAP]);
    distant.lock();
    distant.nothing_more_ran();
    assert_eq!(distant.stops(), [true]);
}

#[test]
fn leaving_stops_a_statement_that_catches_the_cancel() {
    let distant = Distant::new();
    let client = distant.pipeline(STUBBORN);
    distant.scene.sleeps(&[STUBBORN]);
    drop(client);
    assert_eq!(distant.stops(), [true]);
    distant.nothing_more_ran();
}

#[test]
fn a_role_cannot_spoil_the_workers_second_login_with_its_own_defaults() {
    let distant = Distant::new();
    let _client = distant.pipeline(STUBBORN);
    distant.scene.sleeps(&[STUBBORN]);
    let spoil = "alter role app set local_preload_libraries = 'nope'; alter role app set idle_session_timeout = 1";
    distant.scene.ask("app@db", spoil);
    distant.lock();
    assert_eq!(distant.stops(), [true]);
    distant.nothing_more_ran();
}

#[test]
fn a_lock_stops_a_statement_that_has_outlived_the_sessions_first_certificate() {
    let distant = Distant::new();
    let _client = distant.pipeline(STUBBORN);
    let expired =
        "select count(*) from pg_stat_activity where usename = 'app' and backend_start < now() - interval '92 s'";
    eventually("the certificate to expire", || (distant.scene.database.sql(expired) == "1").then_some(()));
    distant.lock();
    assert_eq!(distant.stops(), [true]);
    distant.nothing_more_ran();
}

#[test]
fn a_process_that_the_worker_cannot_end_is_audited_and_loses_its_connection() {
    let distant = Distant::new();
    let _client = distant.pipeline(NAP);
    distant.scene.sleeps(&[NAP]);
    distant.scene.database.sql("alter role app nologin");
    distant.lock();
    distant.nothing_more_ran();
    assert_eq!(distant.stops(), [false]);
    distant
        .scene
        .cluster
        .event("postgres.stop", |stop| stop["error"].as_str().unwrap().contains("not permitted to log in"));
}

#[test]
fn a_killed_worker_leaves_nothing_running() {
    let mut distant = Distant::new();
    let _client = distant.pipeline(NAP);
    distant.scene.sleeps(&[NAP]);
    distant.scene.cluster.worker.stop(Signal::KILL);
    distant.nothing_more_ran();
}
