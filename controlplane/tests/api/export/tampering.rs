//! Each kind of edit to an export or to a recording is found, and named.

use std::fs;

use limen_e2e::{Run, program};
use limen_identity::Fingerprint;
use limen_schemas::wire::{Cause, RevokeRequest};
use limen_trail::gzip;
use serde_json::Value;
use tonic::Code::DataLoss;

use super::servers::Fault;
use super::{Export, assert_finds};
use crate::database::Backend;
use crate::plane::{Plane, assert_refused};
use crate::sessions::{Scene, end, play, segment};

on_both_databases!(the_chain_covers_every_recording_however_its_session_ended);

type Objects = Vec<Vec<String>>;

fn field(line: &str, name: &str) -> Value {
    serde_json::from_str::<Value>(line).unwrap()[name].take()
}

/// Makes each `prev` right again, as someone without the key could.
fn rechain(objects: &mut Objects) {
    let mut hash = "0".repeat(64);
    for line in objects.iter_mut().flatten() {
        *line = line.replace(field(line, "prev").as_str().unwrap(), &hash);
        hash = Fingerprint::of(line.as_bytes()).to_string();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn each_edit_to_an_export_is_named_with_only_the_bucket_and_the_key() {
    let export = Export::new(Plane::new(Backend::Sqlite).await, "plain").await;
    export.caught_up(&["s3"]).await;
    for _ in 0..2 {
        export.emit(4).await;
        export.caught_up(&["s3"]).await;
    }
    let (paths, pristine): (Vec<_>, Objects) = export.objects().into_iter().unzip();
    // Objects `a` and `b` each hold four denials and a checkpoint, from the events `at` and `at + 5`.
    let (a, b) = (paths.len() - 2, paths.len() - 1);
    let at = field(&pristine[a][0], "seq").as_i64().unwrap();
    let check = |flags: &[&str], edit: &dyn Fn(&mut Objects)| {
        let (copy, mut objects) = (format!("plain/{}", limen_identity::random_id::<4>()), pristine.clone());
        edit(&mut objects);
        for (path, lines) in paths.iter().zip(objects).filter(|(_, lines)| !lines.is_empty()) {
            export.minio.put(&path.replace(&export.folder, &copy), &gzip(&(lines.join("\n") + "\n")).unwrap());
        }
        export.verify(&copy, flags)
    };
    let finds = |seq: i64, how: &str, edit: &dyn Fn(&mut Objects)| {
        assert_finds(&check(&[], edit), &format!("event {seq} {how}"))
    };
    let alter = |objects: &mut Objects| objects[a][1] = objects[a][1].replace("bob", "eve");

    assert!(check(&[], &|_| {}).ok().contains(&format!("Events 1 to {} are whole and signed", at + 9)));
    finds(at + 1, "was altered", &alter);
    finds(at + 1, "was altered", &|objects| objects[a][1].truncate(20));
    finds(at + 1, "is missing", &|objects| drop(objects[a].remove(1)));
    finds(at + 1, "is out of order", &|objects| objects[a].swap(1, 2));
    finds(at + 2, "is out of order", &|objects| objects[a].insert(1, pristine[a][1].clone()));
    finds(at + 9, "is followed", &|objects| objects[b].push(pristine[a][1].clone()));
    finds(at + 9, "is missing", &|objects| drop(objects[b].pop()));
    finds(at, "is missing", &|objects| objects[a].clear());
    finds(at, "or one after it was altered", &|objects| {
        alter(objects);
        rechain(objects);
    });
    let unsigned = check(&[], &|objects| {
        alter(objects);
        [a, b].into_iter().for_each(|it| objects[it][4] = objects[it][4].replace("audit.checkpoint", "user.unlock"));
        rechain(objects);
    });
    assert_finds(&unsigned, &format!("events {at} to {} are unsigned", at + 9));

    let behead = |objects: &mut Objects| objects[..a].fill(Vec::new());
    finds(1, "is missing", &behead);
    check(&["--from", &at.to_string()], &behead).ok();
    assert!(check(&[], &|objects| objects[b].clear()).ok().contains("cannot show whether later events were cut off"));
    let cut = check(&["--through", &(at + 9).to_string()], &|objects| objects[b].clear());
    assert_finds(&cut, &format!("event {} is missing", at + 5));

    // As docs/audit.md says that a checkpoint can be checked.
    let (plane, line) = (&export.scene.plane, &pristine[b][4]);
    let signature = field(line, "signature").as_str().unwrap().to_owned();
    fs::write(plane.path("signed"), line.replace(&signature, "")).unwrap();
    fs::write(plane.path("signature"), hex::decode(signature).unwrap()).unwrap();
    let openssl = "pkeyutl -verify -pubin -inkey audit.pem -rawin -in signed -sigfile signature";
    program("openssl").current_dir(plane.path("")).args(openssl.split(' ')).ok();

    // The next object is there already, with other contents: it is neither replaced nor passed over.
    let squatted = format!("{}/{:020}-{:020}.jsonl.gz", paths[b].rsplit_once('/').unwrap().0, at + 10, at + 11);
    export.minio.put(&squatted, b"squatter");
    export.emit(1).await;
    export.logs("exists with other contents").await;
    assert_eq!((export.minio.get(&squatted), export.lag("s3").await), (b"squatter".into(), 2.0));
    assert_finds(&export.verify(&export.folder, &[]), "is damaged");
    export.minio.put(&format!("{}/events/extra.json", export.folder), b"{}");
    assert_finds(&export.verify(&export.folder, &[]), "extra.json` was not written by Limen");
    assert_finds(&export.verify("plain/nothing", &[]), "holds no events");
    assert_finds(&export.verify("absent", &[]), "NoSuchBucket");
    fs::copy(plane.path("data/cluster-ca.pem"), plane.path("audit.pem")).unwrap();
    assert_finds(&export.verify(&export.folder, &[]), "is not the cluster's audit key");
}

async fn the_chain_covers_every_recording_however_its_session_ended(plane: Plane) {
    let export = Export::new(plane, "plain").await;
    let scene @ Scene { plane, .. } = &export.scene;
    let (closed, cut) = (scene.session().await, scene.session().await);
    scene.ship(segment(&closed, 0, vec![], "one ")).await.unwrap();
    scene.ship(segment(&closed, 1, vec![], "")).await.unwrap();
    scene.ship(segment(&closed, 2, vec![end(Cause::Closed)], "two")).await.unwrap();
    scene.ship(segment(&cut, 0, vec![], "before ")).await.unwrap();
    let (edited, lost) = (scene.session().await, scene.session().await);
    plane.owner().admin().revoke(RevokeRequest { component: "w".into(), ..Default::default() }).await.unwrap();
    // A revoked worker may ship for a minute, which a busy machine could use up.
    plane.database.edit("UPDATE components SET revoked_ms = revoked_ms + 3600000").await;
    scene.ship(segment(&cut, 1, vec![], "after")).await.unwrap();
    export.caught_up(&["s3"]).await;
    assert_eq!(export.verify_database().await.unwrap().recordings, 2);
    export.verify(&export.folder, &[]).ok();

    let forged = zstd::encode_all(&b"forged"[..], 0).unwrap();
    for (session, index, kind) in [(&closed, 2, "session.end"), (&cut, 0, "session.end"), (&cut, 1, "recording.extend")]
    {
        let event = plane.events(kind).await.into_iter().find(|event| event["session"] == **session).unwrap();
        let finding = format!("event {} does not match the recording of session {session}", event["seq"]);
        let name = format!("recordings/{session}/{index:010}.zst");
        let (file, object) = (plane.path(&format!("data/{name}")), format!("{}/{name}", export.folder));
        let (genuine, played) = (fs::read(&file).unwrap(), play(plane.owner(), session).await.unwrap());

        fs::write(&file, &forged).unwrap();
        assert_eq!(play(plane.owner(), session).await.unwrap(), played, "S3's copy stands in");
        export.minio.put(&object, &forged);
        assert_refused(play(plane.owner(), session).await, DataLoss, "the recording is damaged");
        assert_finds(&export.verify(&export.folder, &[]), &finding);
        let list = |bytes| {
            format!(
                "UPDATE segments SET sha256 = '{}' WHERE session = '{session}' AND number = {index}",
                Fingerprint::of(bytes)
            )
        };
        for listed in [&forged, &genuine] {
            plane.database.edit(&list(listed)).await;
            assert_refused(export.verify_database().await, DataLoss, &format!("the recording of session {session}"));
        }
        export.minio.delete(&object);
        assert_finds(&export.verify(&export.folder, &[]), &finding);
        export.minio.put(&object, &genuine);
        export.verify_database().await.unwrap();
    }

    // A segment that is lost before it is sent holds nothing up, and is missed.
    export.s3.set(Fault::Slow);
    plane.token("blue").await;
    export.s3.awaits_a_victim().await;
    scene.ship(segment(&lost, 0, vec![], "gone")).await.unwrap();
    let file = plane.path(&format!("data/recordings/{lost}/0000000000.zst"));
    fs::rename(&file, plane.path("aside")).unwrap();
    export.s3.set(Fault::None);
    export.caught_up(&["s3"]).await;
    assert_finds(&export.verify(&export.folder, &[]), &format!("the recording of session {lost}"));
    fs::rename(plane.path("aside"), file).unwrap();
    export.verify_database().await.unwrap();

    // Nor can a digest be swapped while it waits in its row for the next event.
    scene.ship(segment(&edited, 0, vec![], "one ")).await.unwrap();
    plane.database.edit(&format!("UPDATE sessions SET recorded_bytes = 1 WHERE id = '{edited}'")).await;
    assert_refused(export.verify_database().await, DataLoss, &format!("the recording of session {edited}"));
}
