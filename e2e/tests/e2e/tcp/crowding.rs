//! A worker makes room as it fills, and one user's crowd of connections harms nobody else.

use limen_e2e::{Signal, eventually};

use super::{Forwarded, connect, is_reset, passes};

#[test]
fn one_user_gets_half_of_a_worker_and_each_limit_is_named() {
    let mut it = Forwarded::start();
    it.cluster.apply(&[("policy/carol.toml", "[allow.carol]\nwho = 'carol@example.com'\nkind = 'tcp'\non = '*'")]);
    let [mut bob, mut carol] =
        ["bob@example.com", "carol@example.com"].map(|name| it.cluster.person(name, &[]).forward("cache"));
    let tunnels = |it: &Forwarded| it.cluster.proxy.log().matches("tunnel open").count();
    let (before, mut worker) = (tunnels(&it), it.cluster.worker("worker"));
    it.cluster.replace_worker(worker.args(["--max-sessions", "16"]));
    // Each tunnel now holds 4 sessions.
    let awaits_room = |it: &Forwarded, held: usize| {
        eventually("another tunnel", || ((tunnels(it) - before) * 4 > held).then_some(()));
    };
    let mut held = Vec::new();
    let mut fill = |it: &Forwarded| {
        for _ in 0..8 {
            awaits_room(it, held.len());
            held.push(it.greeted());
        }
        awaits_room(it, held.len());
    };

    fill(&it);
    it.refuses("alice@example.com has 8 sessions on this worker, the limit for one user");
    (0..30).map(|_| connect(&it.forward)).collect::<Vec<_>>().iter().for_each(is_reset);
    std::mem::swap(&mut it.forward, &mut bob);
    fill(&it);
    std::mem::swap(&mut it.forward, &mut carol);
    it.refuses("the worker has 16 sessions, the limit of its `--max-sessions`");

    // Offers that nobody answers take the last tunnel's room.
    it.cluster.worker.signal(Signal::STOP);
    let crowd: Vec<_> = (0..12).map(|_| connect(&it.forward)).collect();
    it.forward.process.logs("no worker that may carry `cache` has room: a tunnel holds 4 sessions");
    crowd.iter().for_each(is_reset);
    it.cluster.worker.signal(Signal::CONT);
    it.cluster.event("session.denied", |denied| denied["cause"] == "busy" && denied["user"] == "carol@example.com");

    held.iter().for_each(|(client, target)| passes(client, target, b"still here"));
    assert_eq!(tunnels(&it) - before, 5);
    assert!(!it.cluster.worker.log().contains("tunnel failed"));
}
