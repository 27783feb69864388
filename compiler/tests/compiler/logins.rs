//! People who hold several valid logins, and groups that no login carries.

use limen_compiler::explain::{Audience, Review, unmatched_groups};
use limen_compiler::plan::{Direction, Plan};
use limen_snapshot::Identity;

use crate::model::year;
use crate::with_base;

fn login(groups: &[&str]) -> Identity {
    Identity::parse("bob@a.com", groups.iter().map(ToString::to_string).collect()).unwrap()
}

fn allow(group: &str, role: &str) -> String {
    format!(
        "allow.{role}-{} = {{ who = 'idp:{group}', kind = 'postgres', on = '*', as = '{role}' }}\n",
        group.to_lowercase()
    )
}

#[test]
fn a_review_adds_what_only_an_earlier_login_gives() {
    let deny = "deny.temps = { who = 'idp:Temps', on = '*', as = 'dba' }\n";
    let policy =
        with_base(&[&allow("Eng", "app"), &allow("Eng", "dba"), &allow("Ops", "ops"), deny].concat()).unwrap().policy;
    let (db, logins) = (policy.resource("db").unwrap(), [login(&["Eng", "Temps"]), login(&["Eng", "Ops"])]);
    let expected = [(Some("app"), false), (Some("dba"), true), (Some("ops"), true)];

    let review = Review::of_people(&policy, logins.clone(), year(2030));
    assert_eq!(Vec::from_iter(review.on(db).map(|it| (it.principal, it.earlier_login.is_some()))), expected);
    let review = Audience::new(&policy, db, &logins, year(2030)).review(0, usize::MAX);
    let (_, verdicts) = review.verdicts(db).find(|(who, _)| who.to_string() == "bob@a.com").unwrap();
    assert_eq!(Vec::from_iter(verdicts.iter().map(|it| (it.principal, it.earlier_login))), expected);
}

#[test]
fn a_person_gains_and_loses_with_all_of_their_logins_together() {
    let logins = [login(&["Eng"]), login(&["Ops"])];
    let bobs = |old: &str, new: &str| {
        let [old, new] = [old, new].map(|text| with_base(text).unwrap());
        let blocks = Plan::with_people((&old).into(), (&new).into(), &logins, year(2030)).access.into_iter();
        Vec::from_iter(blocks.filter(|block| block.who.contains(&"bob@a.com".to_owned())).map(|block| block.change))
    };
    let (eng, ops) = (allow("Eng", "app"), allow("Ops", "app"));
    assert_eq!(bobs("", &ops), [Direction::Gain]);
    assert_eq!(bobs(&format!("{eng}{ops}"), &ops), [], "his earlier login still gets in");
    assert_eq!(bobs(&format!("{eng}{ops}"), ""), [Direction::Lose]);
}

#[test]
fn a_group_in_a_deny_or_an_except_that_no_login_carries_is_named() {
    let policy = "
        group.outside.members = 'idp:Contractors'
        deny.outside = { who = 'group:outside', except = 'idp:Vetted', on = '*' }
        allow.app = { who = 'idp:Unused', except = 'idp:Interns', kind = 'postgres', on = '*', as = 'app' }";
    let policy = with_base(policy).unwrap().policy;
    let warnings = |groups| Vec::from_iter(unmatched_groups(&policy, &[login(groups)]).iter().map(ToString::to_string));

    assert_eq!(warnings(&["Contractors", "Vetted", "Interns"]), [""; 0]);
    assert_eq!(
        warnings(&["/Contractors", "Vetted"]),
        [
            "no login carries `idp:Contractors`, so it matches nobody in deny.outside; did you mean `idp:/Contractors`?",
            "no login carries `idp:Interns`, so it matches nobody in allow.app",
        ]
    );
    let by_id = warnings(&["6f1c2a9e-0b7d-4c55-9a10-3e2f8d4b7c61"]);
    assert!(by_id.len() == 3 && by_id[0].ends_with("so name the group by its id"), "{by_id:?}");
}
