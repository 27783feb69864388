//! The console as a proxy sees it: who may pass requests on, and paging through long histories.

use limen_schemas::wire::console_client::ConsoleClient;
use limen_schemas::wire::{InviteRequest, RevokeRequest, WebRequest};
use tonic::{Code, Status};

use crate::client::{Client, collect};
use crate::database::Backend;
use crate::plane::{Plane, assert_refused};

on_both_databases!(pages_go_only_to_proxies_in_good_standing, paging_finds_each_match_once_however_rare);

struct Browser {
    through: Client,
    cookie: String,
}

impl Browser {
    async fn of_owner(plane: &Plane) -> Self {
        let invitation = ConsoleClient::new(plane.owner().0.clone()).invite(InviteRequest {}).await.unwrap();
        let stranger = Self { through: plane.enroll("edge", "proxy").await.client, cookie: String::new() };
        let (_, cookie, _) = stranger.get(&invitation.into_inner().target).await.unwrap();
        Self { cookie, ..stranger }
    }

    /// The status, the cookie that is set, and the body.
    async fn get(&self, target: &str) -> Result<(u32, String, String), Status> {
        let headers = [("cookie".into(), self.cookie.clone())].into();
        let request = WebRequest { method: "GET".into(), target: target.into(), headers, ..Default::default() };
        let replies = collect(ConsoleClient::new(self.through.0.clone()).serve(request).await).await?;
        let cookie = replies[0].headers.iter().find(|header| header.name == "set-cookie");
        let body = replies.iter().flat_map(|reply| reply.body.to_vec()).collect();
        Ok((replies[0].status, cookie.map(|it| it.value.clone()).unwrap_or_default(), String::from_utf8(body).unwrap()))
    }

    /// The number after each `mark`, on this page and all that follow it, and how many pages that took.
    async fn numbers(&self, first: &str, mark: &str) -> (Vec<u32>, usize) {
        let (mut next, mut found, mut pages) = (Some(format!("/console/{first}")), Vec::new(), 0);
        while let Some(target) = next {
            let (status, _, body) = self.get(&target).await.unwrap();
            assert_eq!(status, 200, "{target}: {body}");
            found.extend(body.split(mark).skip(1).map(|rest| rest.split('<').next().unwrap().parse::<u32>().unwrap()));
            let link = body.split_once("rel=\"next\" href=\"").map(|(_, rest)| rest.split('"').next().unwrap());
            (next, pages) = (link.map(|link| link.replace("&#x2f;", "/").replace("&amp;", "&")), pages + 1);
        }
        (found, pages)
    }
}

async fn pages_go_only_to_proxies_in_good_standing(plane: Plane) {
    let mut plane = plane.serving(&[]).await;
    let browser = Browser::of_owner(&plane).await;
    let through = |through| Browser { through, cookie: browser.cookie.clone() };
    let worker = through(plane.enroll("blue", "worker").await.client);
    assert_refused(worker.get("/console/audit").await, Code::PermissionDenied, "only a proxy may do this");
    assert_eq!(through(plane.owner().clone()).get("/console/audit").await.unwrap_err().code(), Code::Unauthenticated);
    let direct = http::Request::get("http://control-plane/console/audit").body(tonic::body::Body::empty()).unwrap();
    let reply = tower::ServiceExt::oneshot(plane.owner().0.clone(), direct).await.unwrap();
    assert_eq!(Status::from_header_map(reply.headers()).unwrap().code(), Code::Unimplemented);

    let mut links = Vec::new();
    for _ in 0..40 {
        links.push(ConsoleClient::new(plane.owner().0.clone()).invite(InviteRequest {}).await.unwrap().into_inner());
    }
    assert_eq!(browser.get(&links[0].target).await.unwrap().0, 403);
    assert_eq!(browser.get(&links[39].target).await.unwrap().0, 303);

    // The login holds on another replica. The first learns at once that its proxy was revoked there.
    let _first = plane.set_aside();
    plane.start(&[]).await.unwrap();
    let second = through(plane.enroll("edge", "second").await.client);
    assert_eq!(second.get("/console/audit").await.unwrap().0, 200);
    plane.owner().admin().revoke(RevokeRequest { component: "proxy".into(), ..Default::default() }).await.unwrap();
    let refusal = browser.get("/console/audit").await.map_or_else(|status| status.message().into(), |page| page.2);
    assert!(refusal.contains("was revoked"), "{refusal}");

    // What that proxy may have kept is no use through another.
    assert_eq!(second.get("/console/audit").await.unwrap().0, 401);
    assert_eq!(second.get(&links[38].target).await.unwrap().0, 403);
    let link = ConsoleClient::new(plane.owner().0.clone()).invite(InviteRequest {}).await.unwrap().into_inner();
    let second = Browser { cookie: second.get(&link.target).await.unwrap().1, ..second };
    assert_eq!(second.get("/console/audit").await.unwrap().0, 200);

    plane.database.edit("UPDATE console_logins SET sealed = (SELECT tag FROM cluster)").await;
    assert_eq!(second.get("/console/audit").await.unwrap().0, 401);
}

#[tokio::test]
async fn a_flood_without_a_login_is_throttled_and_a_login_is_not() {
    let plane = Plane::new(Backend::Sqlite).await.serving(&[]).await;
    let browser = Browser::of_owner(&plane).await;
    let mut statuses = Vec::new();
    while statuses.last() != Some(&429) {
        assert!(statuses.len() < 200, "strangers are not throttled");
        let mut flood = tokio::task::JoinSet::new();
        for _ in 0..200 {
            let stranger = Browser { through: browser.through.clone(), cookie: String::new() };
            flood.spawn(async move { stranger.get("/console/assets/logo.svg").await.unwrap().0 });
        }
        statuses.extend(flood.join_all().await.into_iter().max());
    }
    for _ in 0..50 {
        assert_eq!(browser.get("/console/assets/console.js").await.unwrap().0, 200);
    }
    assert_eq!(browser.get("/console/locks").await.unwrap().0, 200);
}

/// Three rows share each time, and there are 3,000 a day from 2020-01-01.
const HISTORY: &str = "
    WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 8999)
    INSERT INTO sessions (id, user_name, idp_groups, resource, features, worker, proxy, started_ms, lease_ms, ended_ms)
    SELECT '000000000000000000000000000' || (10000 + i), 'a@example.com', '[]', 'r' || (i % 100), '', 'n' || i, '',
        1577836800000 + CAST(i / 3 AS BIGINT) * 86400, 9000000000000, CASE WHEN i % 8000 <> 7 THEN 1 END FROM n;
    UPDATE sessions SET end_cause = 'closed' WHERE ended_ms IS NOT NULL;
    WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 8999)
    INSERT INTO audit (seq, id, time_ms, type, user_name, session, line, hash)
    SELECT 995000 + i, 'e' || i, 1577836800000 + CAST(i / 3 AS BIGINT) * 86400, 't' || (i % 100), 'a@example.com',
        '0000000000000000000000000000000' || (i % 2), '{\"n\":' || i || '}', '' FROM n;
    WITH RECURSIVE n (i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM n WHERE i < 219)
    INSERT INTO components (id, name, kind, grant_name, key_hash, dns_names, certificate, expires_ms)
    SELECT 'c' || i, 'node' || i, 'worker', 'blue', 'k' || i, '', tag, 9000000000000 FROM n, cluster";

async fn paging_finds_each_match_once_however_rare(plane: Plane) {
    let plane = plane.serving(&[]).await;
    let browser = Browser::of_owner(&plane).await;
    plane.database.edit(HISTORY).await;
    let those = |wanted: fn(&u32) -> bool| (0..9000).rev().filter(wanted).collect::<Vec<_>>();
    let sessions = async |query: &str| browser.numbers(&format!("sessions?{query}"), "via n").await;
    assert_eq!(sessions("resource=r7").await, (those(|i| i % 100 == 7), 2));
    assert_eq!(sessions("state=live").await, (vec![8007, 7], 1));
    assert_eq!(sessions("user=a@example.com&state=live").await, (vec![8007, 7], 3));
    assert_eq!(sessions("resource=r0&from=2020-01-02&to=2020-01-02").await.0, those(|i| i % 100 == 0 && i / 3000 == 1));

    let events = async |query: &str| browser.numbers(&format!("audit?{query}"), "<dt>n</dt><dd>").await.0;
    assert_eq!(events("type=t7&to=2020-01-02").await, those(|i| i % 100 == 7 && *i < 6000));
    assert_eq!(events("type=t7&user=a@example.com").await, those(|i| i % 100 == 7));
    assert_eq!(events(&format!("type=t7&session={:032}&to=2020-01-02", 1)).await, those(|i| i % 100 == 7 && *i < 6000));
    assert_eq!(browser.numbers("components?name=NODE&state=offline", "\">node").await, ((100..220).collect(), 3));
    for (query, words) in [("after=1.x", "is damaged"), ("from=yesterday", "is not a day")] {
        let (status, _, body) = browser.get(&format!("/console/audit?{query}")).await.unwrap();
        assert!(status == 400 && body.contains(words), "{body}");
    }
}
