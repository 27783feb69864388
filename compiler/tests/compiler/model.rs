//! Small random policies that use every construct, and a slow, obvious evaluator that shares no code with the real one.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use limen_compiler::{Compiled, Source, compile};
use proptest::collection::{btree_map, vec};
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

type Word = &'static str;

pub(crate) const ADDRESSES: [Word; 5] = ["ann@a.com", "bob@a.com", "root@a.com", "9lives@a.com", "ann@b.com"];
pub(crate) const IDP_GROUPS: [Word; 2] = ["Ops", "Équipe B"];
pub(crate) const RESOURCES: [Word; 6] = ["r0", "r1", "r2", "r3", "r4", "limen"];
pub(crate) const PRINCIPALS: [Word; 8] = ["root", "ann", "bob", "deploy", "admin", "auditor", "9lives", "{user}"];
const KINDS: [Word; 6] = ["ssh", "ssh", "ssh", "postgres", "tcp", "kubernetes"];
const FEATURES: [Word; 3] = ["port-forward", "remote-forward", "agent"];
const CAP_HOURS: u64 = 3;

pub(crate) fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() }
}

pub(crate) fn year(year: u32) -> Timestamp {
    format!("{year}-01-01T00:00:00Z").parse().unwrap()
}

#[derive(Debug, Clone)]
pub(crate) struct Model {
    pub(crate) domain: Word,
    pub(crate) reserves_bob: bool,
    /// Group `gN` may hold only groups with a higher number.
    pub(crate) groups: Vec<Vec<Word>>,
    /// `r0` and `r1` always exist, so that rules can name them.
    pub(crate) resources: Vec<Option<Host>>,
    pub(crate) rules: Vec<Rule>,
}

#[derive(Debug, Clone)]
pub(crate) struct Host {
    kind: Word,
    pub(crate) labels: BTreeMap<Word, Word>,
}

#[derive(Debug, Clone)]
pub(crate) struct Rule {
    pub(crate) allow: bool,
    pub(crate) who: Vec<Word>,
    pub(crate) except: Vec<Word>,
    pub(crate) kind: Option<Word>,
    pub(crate) on: BTreeMap<Word, Condition>,
    pub(crate) principals: Vec<Word>,
    pub(crate) from: Option<u32>,
    pub(crate) until: Option<u32>,
    features: Vec<Word>,
    hours: Option<u64>,
}

#[derive(Debug, Clone)]
pub(crate) enum Condition {
    Present,
    In(Vec<Word>),
    Not(Vec<Word>),
}

fn subjects(first_group: usize, everyone: bool, size: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Word>> {
    let mut all = vec!["ann@a.com", "Bob@A.com", "root@a.com", "ann@b.com", "*@a.com", "*@b.com"];
    all.extend(["idp:Ops", "idp:Équipe B", "bot:ci"]);
    all.extend(&["group:g0", "group:g1", "group:g2"][first_group..]);
    all.extend(everyone.then_some(["*", "*"]).into_iter().flatten());
    vec(select(all), size)
}

fn condition(values: [Word; 2]) -> impl Strategy<Value = Condition> {
    let some = || subsequence(values.to_vec(), 1..=2);
    prop_oneof![Just(Condition::Present), some().prop_map(Condition::In), some().prop_map(Condition::Not)]
}

pub(crate) fn host() -> impl Strategy<Value = Host> {
    let labels = btree_map(select(vec!["env", "team"]), select(vec!["x", "y"]), 0..=2);
    (select(KINDS.to_vec()), labels).prop_map(|(kind, labels)| Host { kind, labels })
}

prop_compose! {
    pub(crate) fn rule()(
        allow in proptest::bool::weighted(0.75),
        (who, except) in (subjects(0, true, 1..4), subjects(0, false, 0..2)),
        (kind, any_kind) in (select([&KINDS[..], &["limen"]].concat()), any::<bool>()),
        on in [weighted(0.4, condition(["x", "y"])), weighted(0.2, condition(["x", "y"])), weighted(0.2, condition(["r0", "r1"]))],
        (principals, any_principal) in (vec(select(vec!["root", "ann", "deploy", "{user}", "{user}"]), 1..3), any::<bool>()),
        (from, until) in (weighted(0.2, 2030..2032u32), weighted(0.2, 2032..2034u32)),
        (features, hours) in (subsequence(FEATURES.to_vec(), 0..=2), weighted(0.6, 1..5u64)),
    ) -> Rule {
        let kind = (allow || !any_kind).then_some(kind);
        let on = ["env", "team", "name"].into_iter().zip(on).filter_map(|(key, it)| Some((key, it?)));
        let fit = |name| match (kind, name) {
            (Some("limen"), "root") => "admin",
            (Some("limen"), _) => "auditor",
            (_, "{user}") if !allow || kind == Some("kubernetes") => "bob",
            _ => name,
        };
        let has_principals = kind != Some("tcp") && (allow || !any_principal);
        Rule {
            allow, who, except, kind, from, until,
            on: on.filter(|_| kind != Some("limen")).collect(),
            principals: principals.into_iter().map(fit).filter(|_| has_principals).collect(),
            features: if allow { features } else { Vec::new() },
            hours: hours.filter(|_| allow),
        }
    }
}

prop_compose! {
    pub(crate) fn model()(
        domain in select(vec!["a.com", "a.com", "b.com"]),
        reserves_bob in any::<bool>(),
        groups in [subjects(1, true, 0..3), subjects(2, true, 0..3), subjects(3, true, 0..3)],
        (fixed, optional) in (vec(host(), 2), vec(weighted(0.8, host()), 3)),
        rules in vec(rule(), 3..10),
    ) -> Model {
        let resources = fixed.into_iter().map(Some).chain(optional).collect();
        Model { domain, reserves_bob, groups: groups.to_vec(), resources, rules }
    }
}

/// What a request comes to: the rule reported and, if it is allowed, the features and the hours.
pub(crate) type Outcome = (Option<String>, Option<(BTreeSet<Word>, u64)>);

impl Model {
    pub(crate) fn compile(&self) -> Compiled {
        let reserved = if self.reserves_bob { "\"bob\"" } else { "" };
        let settings = format!(
            "{}[sessions]\nuser_domain = \"{}\"\nreserved = [{reserved}]\nmax_duration = \"{CAP_HOURS}h\"",
            crate::settings("acme", 1, &[1, 2]),
            self.domain
        );
        compile(&Source::from_files([("limen.toml", settings), ("policy/all.toml", self.toml())])).unwrap()
    }

    fn toml(&self) -> String {
        let mut lines = vec![
            "label = { env = {}, team = {}, pool = {} }".to_owned(),
            "grant.ci = { kind = 'bot', join = 'aws-iam', account = '123456789012', roles = 'ci' }".to_owned(),
        ];
        lines.extend(self.groups.iter().enumerate().map(|(n, members)| format!("group.g{n}.members = {members:?}")));
        for (n, host) in self.resources.iter().enumerate() {
            let Some(Host { kind, labels }) = host else { continue };
            lines.push(format!("[grant.w{n}]\nkind = 'worker'\njoin = 'token'\nlabels.pool = 'p{n}'"));
            lines.push(format!("[resource.r{n}]\nkind = '{kind}'\nvia.pool = 'p{n}'"));
            lines.extend((*kind != "kubernetes").then(|| "address = '10.0.0.1:1'".to_owned()));
            lines.extend(labels.iter().map(|(key, value)| format!("labels.{key} = '{value}'")));
        }
        for (n, rule) in self.rules.iter().enumerate() {
            lines.push(format!("[{}]", rule.name(n)));
            let lists =
                [("who", &rule.who), ("except", &rule.except), ("as", &rule.principals), ("features", &rule.features)];
            lines.extend(
                lists.iter().filter(|(_, list)| !list.is_empty()).map(|(key, list)| format!("{key} = {list:?}")),
            );
            lines.extend(rule.kind.map(|kind| format!("kind = '{kind}'")));
            lines.extend((rule.on.is_empty() && rule.kind != Some("limen")).then(|| "on = '*'".to_owned()));
            lines.extend(rule.on.iter().map(|(key, condition)| match condition {
                Condition::Present => format!("on.{key} = '*'"),
                Condition::In(values) => format!("on.{key} = {values:?}"),
                Condition::Not(values) => format!("on.{key}.not = {values:?}"),
            }));
            lines.extend(rule.from.map(|from| format!("from = {}", year(from))));
            lines.extend(rule.until.map(|until| format!("until = '{}'", year(until))));
            lines.extend(rule.hours.map(|hours| format!("max_duration = '{hours}h'")));
        }
        lines.join("\n")
    }

    pub(crate) fn kind_of(&self, resource: &str) -> Option<Word> {
        if resource == "limen" { Some("limen") } else { self.host(resource).map(|host| host.kind) }
    }

    pub(crate) fn host(&self, resource: &str) -> Option<&Host> {
        self.resources[resource.strip_prefix('r')?.parse::<usize>().unwrap()].as_ref()
    }

    pub(crate) fn decide(
        &self,
        user: &str,
        groups: &[Word],
        resource: &str,
        principal: Option<&str>,
        at: u32,
    ) -> Outcome {
        let is = |subjects: &[Word]| subjects.iter().any(|subject| self.is(subject, user, groups));
        let names = |name: &Word| if *name == "{user}" { self.login(user) } else { Some(*name) };
        let mut matching: Vec<(String, &Rule)> = (self.rules.iter().enumerate())
            .filter(|(_, rule)| is(&rule.who) && !is(&rule.except))
            .filter(|(_, rule)| rule.kind.is_none() || rule.kind == self.kind_of(resource))
            .filter(|(_, rule)| self.selects(rule, resource))
            .filter(|(_, rule)| {
                rule.principals.is_empty()
                    || rule.principals.iter().filter_map(names).any(|name| Some(name) == principal)
            })
            .filter(|(_, rule)| rule.from.unwrap_or(0) <= at && at < rule.until.unwrap_or(9999))
            .map(|(n, rule)| (rule.name(n), rule))
            .collect();
        matching.sort_by_key(|(name, rule)| (rule.allow, name.clone()));
        let Some((name, first)) = matching.first() else { return (None, None) };
        let of_ssh = matching.iter().filter(|(_, rule)| rule.kind == Some("ssh"));
        let features = of_ssh.flat_map(|(_, rule)| rule.features.clone()).collect();
        let hours = matching.iter().map(|(_, rule)| rule.hours.unwrap_or(CAP_HOURS)).max().unwrap().min(CAP_HOURS);
        (Some(name.clone()), first.allow.then_some((features, hours)))
    }

    pub(crate) fn is(&self, subject: &str, user: &str, groups: &[Word]) -> bool {
        match subject.split_once(':') {
            Some(("idp", group)) => groups.contains(&group),
            Some(("group", name)) => {
                self.groups[name[1..].parse::<usize>().unwrap()].iter().any(|member| self.is(member, user, groups))
            }
            _ => subject.strip_prefix('*').map_or(subject.eq_ignore_ascii_case(user), |rest| user.ends_with(rest)),
        }
    }

    fn selects(&self, rule: &Rule, resource: &str) -> bool {
        let Some(host) = self.host(resource) else { return rule.on.is_empty() };
        rule.on.iter().all(|(&key, condition)| {
            let value = if key == "name" { Some(resource) } else { host.labels.get(key).copied() };
            match condition {
                Condition::Present => value.is_some(),
                Condition::In(values) => values.iter().any(|listed| Some(*listed) == value),
                Condition::Not(values) => values.iter().all(|listed| Some(*listed) != value),
            }
        })
    }

    pub(crate) fn login<'a>(&self, user: &'a str) -> Option<&'a str> {
        let (login, domain) = user.split_once('@')?;
        let refused = login == "root" || login == "9lives" || (login == "bob" && self.reserves_bob);
        (domain == self.domain && !refused).then_some(login)
    }
}

impl Rule {
    /// Names run against the order of the file, so that "first by name" cannot pass as "first written".
    pub(crate) fn name(&self, nth: usize) -> String {
        format!("{}.n{}", if self.allow { "allow" } else { "deny" }, 99 - nth)
    }
}
