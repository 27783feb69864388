//! First contact, logging out, and having several clusters.

use std::net::{TcpListener, TcpStream};
use std::{fs, io, thread};

use limen_e2e::{Person, Process, Run, binary, free_port, program, variables};
use serde_json::json;

use super::{first_contact, login, mocked};

/// A port whose connections go to each of `ports` in turn.
fn relay(ports: [u16; 3]) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for port in ports {
            let (client, server) = (listener.accept().unwrap().0, TcpStream::connect(("127.0.0.1", port)).unwrap());
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    own
}

#[test]
fn a_cluster_is_known_by_its_ca_and_remembered_through_a_logout() {
    let (_mock, cluster) = mocked();
    let (person, [proxy, _]) = (Person::at(cluster.path("home")), first_contact(&cluster));
    login(&person).fails_with("run `limen login --proxy HOST`");
    login(&person).arg(&proxy).fails_with("pass --ca-file or --ca-pin");
    login(&person).args([&proxy, "--ca-pin", &"0".repeat(64)]).fails_with("cannot trust localhost");

    let public = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let (port, certificate, key) = (free_port(), cluster.path("public.pem"), cluster.path("public.key"));
    fs::write(&certificate, public.cert.pem()).unwrap();
    fs::write(&key, public.signing_key.serialize_pem()).unwrap();
    let mut edge = cluster.proxy("edge", port);
    edge.args(["--join-token", &cluster.token("proxies"), "--tls-cert"]).arg(&certificate).arg("--tls-key").arg(key);
    let mut edge = cluster.spawn("edge", &mut edge);
    edge.logs("listening");
    let pin = &cluster.control_plane.log().split_once("ca_pin=").unwrap().1[..64].to_owned();
    let mut unpinned = login(&person);
    unpinned.env("SSL_CERT_FILE", certificate).env("LIMEN_PROXY", format!("localhost:{port}"));
    let answer_in_terminal = |answer: &[u8]| {
        let mut terminal = program("script");
        let command = format!("{} login", unpinned.get_program().display());
        terminal.envs(variables(&unpinned)).args(["-qec", &command, "/dev/null"]).feed(answer)
    };
    let ran = answer_in_terminal(b"\n");
    assert!(!ran.status.success() && String::from_utf8_lossy(&ran.stdout).contains("nothing was trusted"), "{ran}");
    let ran = login(&person).envs(variables(&unpinned)).feed(b"y\n");
    assert!(!ran.status.success() && ran.stderr.contains("no terminal to confirm that on; get the pin"), "{ran}");
    assert!(!person.home.exists());
    assert!(answer_in_terminal(b"y\n").ok().contains(&format!("whose pin is {pin}")));
    unpinned.ok();

    person.limen(&["logout"]).ok();
    person.limen(&["ls"]).fails_with("you are logged out of `test`; run `limen login test`");
    let left = fs::read_dir(person.home.join("clusters/test")).unwrap().map(|file| fs::read(file.unwrap().path()));
    assert!(!String::from_utf8(left.flatten().flatten().collect()).unwrap().contains("PRIVATE KEY"));
    login(&person).ok();
    assert!(person.limen(&["ls"]).ok().contains("web"));

    let namesake = super::cluster(Vec::new());
    login(&person).args(first_contact(&namesake)).fails_with("you know another cluster named `test`");
    // Even if the connection that checks for that is led to the known one.
    let switching = relay([namesake.proxy_port, cluster.proxy_port, namesake.proxy_port]);
    let flags = [&format!("--proxy=localhost:{switching}"), &first_contact(&namesake)[1]];
    assert!(!login(&person).args(flags).fails_with("cannot trust localhost").contains("you know another"));
    person.limen(&["logout", "test", "--forget"]).ok();
    login(&person).args(first_contact(&namesake)).fails_with("this cluster has no single sign-on");
    login(&person).args([&proxy, "--ca-pin", pin]).ok();

    cluster.apply(&[("policy/more.toml", "[label.team]")]);
    let releases = cluster.admin(&["releases", "--format", "json"]).json();
    let head = cluster.git(&["rev-parse", "HEAD"]).ok();
    assert_eq!([&releases[0]["serial"], &releases[1]["serial"], &releases[2]], [&json!(2), &json!(1), &json!(null)]);
    assert_eq!([&releases[0]["commit"], &releases[0]["by"]], [head.trim(), "admin@example.com"]);
    assert_eq!([&releases[0]["signed_by"][0], &releases[1]["signed_by"][0]], ["ci", "ci"]);
}

#[test]
fn a_person_switches_between_a_cluster_and_a_development_stack_with_a_provider() {
    let (mock, cluster) = mocked();
    let (person, dir, port) = (Person::at(cluster.path("home")), cluster.path("dev"), free_port());
    let mut dev = binary("limen");
    dev.args(["dev", "--port", &port.to_string(), "--oidc-issuer", &mock.issuer, "--dir"]).arg(&dir);
    let mut dev = Process::start(dev.env("LIMEN_OIDC_CLIENT_ID", "limen"), &cluster.path("dev.log"));
    dev.logs("run `limen login`");
    login(&person).args(first_contact(&cluster)).ok();
    login(&person).args([&format!("--proxy=localhost:{port}"), "--ca-file"]).arg(dir.join("internal-ca.pem")).ok();

    let status = || person.limen(&["status", "--format", "json"]);
    assert_eq!(status().json()["cluster"], "dev");
    assert_eq!(status().env("LIMEN_CLUSTER", "test").json()["cluster"], "test");
    person.limen(&["use", "../test"]).fails_with("`limen clusters` lists");
    person.limen(&["use", "test"]).ok();
    assert_eq!(status().json()["cluster"], "test");
    person.limen(&["logout", "dev"]).ok();
    let all = person.limen(&["clusters", "--format", "json"]).json();
    let seen = [0, 1].map(|index| json!([all[index]["name"], all[index]["current"], all[index]["user"]]));
    assert_eq!(seen, [json!(["dev", false, null]), json!(["test", true, "alice@example.com"])]);
    login(&person).arg("dev").ok();
    assert_eq!(status().json()["cluster"], "dev");
    person.limen(&["logout", "--all"]).ok();
    assert_eq!(person.limen(&["clusters"]).ok().matches("logged out").count(), 2);
    assert!(dev.stop(limen_e2e::Signal::TERM).success());
}
