//! The console's pages about policy say what the commands say.

use std::collections::BTreeSet;

use limen_e2e::{ADMIN, Browser, Cluster, Options, Person, Run, Web, eventually, program};
use serde_json::{Value, json};

const MARKUP: &str = "<img/src=x>";
const REPOSITORY: &str = "https://git.invalid/acme/infra/-";

const POLICY: &str = r#"
[group.sre]
members = ["idp:SRE", "idp:<img/src=x>"]
[group.engineering]
members = ["group:sre", "idp:Payments", "CROWD"]

[allow.deploy]
who = "group:engineering"
kind = "ssh"
on = "*"
as = "deploy"

[allow.root]
who = "group:sre"
kind = "ssh"
on = { env = "prod" }
as = ["root", "<img/src=x>';id"]
until = 2099-01-01T00:00:00Z

[deny.contractors]
who = "idp:Contractors"
on = { env = "prod" }

[allow]
data = { who = "group:sre", kind = "postgres", on = "*", as = "readonly" }
cache = { who = "alice@example.com", kind = "tcp", on = { name = "cache" } }
kube = { who = "*@example.com", kind = "kubernetes", on = "*", as = "viewers" }

[grant.edge]
kind = "worker"
join = "token"
labels.pool = "edge"

[resource]
api = { kind = "ssh", address = "api.invalid", labels.env = "prod", via.pool = "main" }
cache = { kind = "tcp", address = "cache.invalid:6379", labels.env = "prod", via.pool = "edge" }
eks = { kind = "kubernetes", labels.env = "staging", via.pool = "edge" }
orders = { kind = "postgres", address = "orders.invalid", labels.env = "prod", via.pool = "main" }
vault = { kind = "tcp", address = "vault.invalid:8200", labels.env = "prod", via.pool = "main" }
"#;

#[test]
fn the_pages_about_policy_agree_with_the_commands() {
    let crowd: Vec<_> = (0..30).map(|nth| format!("dev{nth}@example.com")).collect();
    let host = |nth| format!("ci-{nth} = {{ kind = 'ssh', address = 'ci{nth}.invalid', via.pool = 'edge' }}\n");
    let policy = POLICY.replace("CROWD", &crowd.join("\", \"")) + &(0..30).map(host).collect::<String>();
    let control_plane = vec![("LIMEN_POLICY_URL", format!("{REPOSITORY}/tree/main/limen"))];
    let cluster = Cluster::start(Options { policy, control_plane, ..Options::default() });
    let alice = cluster.person("alice@example.com", &["--idp-group", MARKUP]);
    cluster.person("carl@example.com", &["--idp-group", "Payments", "--idp-group", "Contractors"]);
    let first = cluster.git(&["rev-parse", "HEAD"]).ok().trim().to_owned();

    let browser = Browser::start();
    let origin = browser.enter(&alice);
    my_access_is_what_ls_lists(&browser, &origin, &alice, &first);
    the_rule_to_ask_for_applies(&browser, &origin, &cluster, &alice);
    browser.enter(&cluster.admin);
    a_resource_lists_whom_who_lists(&browser, &origin, &cluster);
    a_release_shows_its_plan(&browser, &origin, &cluster, &first);
}

fn my_access_is_what_ls_lists(browser: &Browser, origin: &str, alice: &Person, commit: &str) {
    let row = "{
        name: it.dataset.resource, up: !it.textContent.includes('no worker up'),
        as: [...it.querySelectorAll('[data-allowed]')].map(way => way.dataset.allowed).filter(name => name != '-'),
    }";
    for label in ["", "env=prod"] {
        let listed = alice.limen(&["ls", "--format", "json"]).args(label.split_whitespace()).json();
        let listed = rows(&listed).map(|it| json!({ "name": it["name"], "up": it["workers"] != 0, "as": it["as"] }));
        assert_eq!(pages(browser, &format!("{origin}/console/?q={label}"), ".reach", row), Vec::from_iter(listed));
    }
    browser.click("[data-resource=api] summary");
    browser.fits("access");
    let why = browser.text("[data-resource=api] [data-allowed=deploy]");
    let chain = each(browser, "[data-resource=api] [data-allowed=deploy] li", "it.textContent");
    assert_eq!(chain, ["you", &format!("idp:{MARKUP}"), "group:sre", "group:engineering", "allow.deploy"], "{why}");
    let link = each(browser, "[data-resource=api] [data-allowed=deploy] a", "it.href");
    assert_eq!(link, [format!("{REPOSITORY}/blob/{commit}/limen/policy/test.toml#L7")]);
    assert_no_markup(browser);

    let commands = each(browser, ".reach .command code", "it.textContent");
    for command in ["limen ssh deploy@api", "limen forward cache", "limen psql readonly@orders"] {
        assert!(commands.contains(&command.into()), "{commands:?}");
    }
    let odd = commands.iter().filter_map(Value::as_str).find(|command| command.contains(MARKUP)).unwrap();
    let words = program("sh").args(["-c", &format!("printf '%s\\n' {odd}")]).ok();
    assert_eq!(words, format!("limen\nssh\n{MARKUP}';id@api\n"));

    let web = Web::enter(alice);
    web.get("/console/?q=stag").says(200, "limen kubeconfig eks");
    web.get("/console/?q=vault").says(200, "Nothing that you can reach matches");
    web.get("/console/?kind=ftp").says(400, "there is no kind");
    web.get("/console/?page=0").says(400, "is not a page");
    web.get("/console/?q=a+b+c+d+e+f+g+h+i").says(400, "8 words");
}

fn the_rule_to_ask_for_applies(browser: &Browser, origin: &str, cluster: &Cluster, alice: &Person) {
    let web = Web::enter(alice);
    let ask = |name| web.get(&format!("/console/ask?resource={name}&kind=tcp&hours=4")).body.replace(name, "NAME");
    let timeless = |name| ask(name).replace(|c: char| c.is_ascii_digit(), "");
    assert_eq!(timeless("vault"), timeless("nowhere"));
    web.get("/console/ask?resource=api&as=a,b&hours=4").says(200, "is not a valid principal");
    web.get("/console/ask?resource=api&as=ops&hours=9999").says(400, "lengths of time");

    browser.go(&format!("{origin}/console/ask?resource=api&kind=ssh"));
    browser.types("[name=as]", "ops");
    browser.types("[name=reason]", &format!("INC-7 \"{MARKUP}\""));
    browser.click("button.primary");
    let rule = browser.text("#toml");
    assert!(rule.contains(MARKUP), "{rule}");
    assert_no_markup(browser);
    browser.fits("ask");

    cluster.commit(&[("policy/asked.toml", &rule)]);
    let plan = cluster.in_repo(&["plan", "--base", "HEAD~", "--format", "json"]).json();
    let blocks = rows(&plan["access"]).map(|it| json!([it["change"], it["who"], it["resources"], it["as"]]));
    assert_eq!(Vec::from_iter(blocks), [json!(["gain", ["alice@example.com"], ["api"], ["ops"]])]);
    let later = (jiff::Timestamp::now() + std::time::Duration::from_hours(25)).to_string();
    cluster.in_repo(&["plan", "--base", "HEAD~", "--at", &later, "--no-new-access"]).ok();

    let policy = std::fs::read_to_string(cluster.path("repo/policy/test.toml")).unwrap();
    let policy = policy.replace("\"dev7@example.com\", ", "").replace("api.invalid", "api-2.invalid");
    cluster.apply(&[("policy/test.toml", &policy.replace("\"readonly\"", &format!("[\"readonly\", \"{MARKUP}\"]")))]);
    web.get("/console/?q=api").says(200, "limen ssh ops@api");
}

fn a_resource_lists_whom_who_lists(browser: &Browser, origin: &str, cluster: &Cluster) {
    let names = pages(browser, &format!("{origin}/console/resources"), "[data-resource]", "it.dataset.resource");
    assert_eq!(names.len(), 36);
    browser.go(&format!("{origin}/console/resources?q=env%3Dprod"));
    assert_eq!(each(browser, "[data-resource]", "it.dataset.resource"), ["api", "cache", "orders", "vault"]);
    browser.fits("resources");

    for name in ["api", "cache", "eks", "vault", "limen"] {
        let row = "[it.closest('tr').dataset.who, it.dataset.allowed, it.dataset.rule]";
        let shown = pages(browser, &format!("{origin}/console/resources/{name}"), "[data-allowed]", row);
        let is_person = |row: &&Value| row[0].as_str().is_some_and(|who| !who.starts_with('*') && !who.contains(':'));
        let listed = cluster.admin.limen(&["who", name, "--live", "--format", "json"]).json();
        let listed = rows(&listed).map(|it| json!([it["who"], it["as"], it["rule"]]).to_string());
        let shown = shown.iter().filter(is_person).map(Value::to_string);
        assert_eq!(BTreeSet::from_iter(shown), BTreeSet::from_iter(listed), "{name}");
    }

    browser.go(&format!("{origin}/console/resources/api"));
    assert_eq!(each(browser, "[data-who='carl@example.com'] [data-denied]", "it.dataset.rule"), ["deny.contractors"]);
    assert_eq!(each(browser, ".graph g.deny .name", "it.textContent"), ["carl@example.com", "deny.contractors"]);
    // Three groups of the identity provider, Alice, Carl and 29 others, of whom nine are drawn.
    assert_eq!(each(browser, ".graph .more .name", "it.textContent"), ["and 25 more"]);
    assert_no_markup(browser);
    browser.fits("resource");
    browser.run("document.querySelector('#people').scrollIntoView()");
    browser.fits("resource-people");
    Web::enter(&cluster.admin).get("/console/resources/nowhere").says(404, "has no resource");
}

fn a_release_shows_its_plan(browser: &Browser, origin: &str, cluster: &Cluster, first: &str) {
    browser.go(&format!("{origin}/console/releases"));
    browser.fits("releases");
    let listed = cluster.admin(&["releases", "--format", "json"]).json();
    let commits = rows(&listed).map(|it| format!("{REPOSITORY}/commit/{}", it["commit"].as_str().unwrap()));
    assert_eq!(each(browser, "[data-label=Commit] a", "it.href"), Vec::from_iter(commits));

    let web = Web::enter(&cluster.admin);
    eventually("the plan", || web.get("/console/releases/2").body.contains("id=\"totals\"").then_some(()));
    browser.click("a[href='/console/releases/2']");
    let (totals, command) = (browser.text("#totals"), browser.text(".command code"));
    let printed = cluster.in_repo(&Vec::from_iter(command.split(' ').skip(1))).ok();
    let shown = each(browser, ".plan", "it.textContent.replaceAll('−', '-')");
    let shown = format!("{}Plan:{totals}", String::from_iter(shown.iter().filter_map(Value::as_str)));
    assert_eq!(String::from_iter(shown.split_whitespace()), String::from_iter(printed.split_whitespace()));
    assert!(printed.contains("dev7@example.com left group:engineering") && printed.contains(MARKUP), "{printed}");
    assert_eq!(each(browser, "dl.card dd", "it.textContent")[1..3], ["ci", ADMIN]);
    assert_eq!(each(browser, ".minus a", "it.href"), [format!("{REPOSITORY}/blob/{first}/limen/policy/test.toml#L7")]);
    assert_no_markup(browser);
    browser.fits("release");

    web.get("/console/releases/1").says(200, "nothing to compare it with");
    web.get("/console/releases/3").says(404, "there is no release");
}

fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// The value of `expression` for each element `it`.
fn each(browser: &Browser, selector: &str, expression: &str) -> Vec<Value> {
    let script = format!("return [...document.querySelectorAll({})].map(it => ({expression}))", json!(selector));
    rows(&browser.run(&script)).cloned().collect()
}

/// The same, from `url` to the last page of its list.
fn pages(browser: &Browser, url: &str, selector: &str, expression: &str) -> Vec<Value> {
    browser.go(url);
    let mut found = each(browser, selector, expression);
    if let Some(Value::String(next)) = each(browser, "[rel=next]", "it.href").pop() {
        found.extend(pages(browser, &next, selector, expression));
    }
    found
}

#[track_caller]
fn assert_no_markup(browser: &Browser) {
    assert_eq!(each(browser, "main img", "it.outerHTML"), [""; 0]);
    assert!(browser.text("main").contains(MARKUP));
}
