//! The content calls, and a volume's life.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use aenv_model::ErrorKind;
use aenv_node_api::VolumeId;
use aenv_volume::{VolumeSize, Volumes};
use axum::body::{Body, Bytes, to_bytes};
use axum::http::Request;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use serde_json::{Value, json};

struct Fixture {
    home: tempfile::TempDir,
    volumes: Volumes,
    id: VolumeId,
    root: PathBuf,
}

impl Fixture {
    async fn new() -> Self {
        assert!(
            rustix::process::geteuid().is_root(),
            "giving files to a guest's users needs root"
        );
        let home = tempfile::tempdir().unwrap();
        let id = VolumeId::random();
        let volumes = Volumes::open(home.path().join("volumes"), VolumeSize::Unlimited).unwrap();
        volumes.create(&id).await.unwrap();
        Self {
            root: volumes.path(&id).unwrap(),
            home,
            volumes,
            id,
        }
    }

    async fn send(&self, call: &str, body: impl Into<Body>) -> (u16, Bytes) {
        let (method, uri) = call.split_once(' ').unwrap();
        let request = Request::builder()
            .method(method)
            .uri(uri)
            .body(body.into())
            .unwrap();
        let response = self.volumes.content(&self.id, request).await.unwrap();
        (
            response.status().as_u16(),
            to_bytes(response.into_body(), usize::MAX).await.unwrap(),
        )
    }

    async fn expect(&self, status: u16, call: &str, body: &'static str) -> Value {
        let (got, bytes) = self.send(call, body).await;
        assert_eq!(got, status, "{call}: {bytes:?}");
        let value = serde_json::from_slice(&bytes)
            .unwrap_or_else(|_| json!(String::from_utf8_lossy(&bytes)));
        assert!(
            status < 400 || (value["code"].is_string() && value["message"].is_string()),
            "{call}: {value}"
        );
        value
    }
}

fn owner_and_mode(entry: &Value) -> [u64; 3] {
    ["uid", "gid", "mode"].map(|key| entry[key].as_u64().unwrap())
}

#[tokio::test]
#[ignore = "needs root"]
async fn files_are_written_replaced_and_removed() {
    let volume = Fixture::new().await;
    let entry = volume
        .expect(201, "PUT /file?path=a+b%25.txt", "first")
        .await;
    assert_eq!(
        [&entry["name"], &entry["path"], &entry["type"]],
        ["a b%.txt", "/a b%.txt", "file"]
    );
    assert_eq!(
        (owner_and_mode(&entry), &entry["size"]),
        ([1000, 1000, 0o666], &json!(5))
    );
    volume
        .expect(409, "PUT /file?path=a+b%25.txt", "second")
        .await;
    assert_eq!(
        volume.expect(200, "GET /file?path=/a+b%25.txt", "").await,
        "first"
    );

    volume.expect(404, "PUT /file?path=/d/e/f", "").await;
    volume
        .expect(
            201,
            "PUT /file?path=/d/e/f&force=true&uid=7&gid=8&mode=384",
            "old",
        )
        .await;
    assert_eq!(
        owner_and_mode(
            &volume
                .expect(201, "PUT /file?path=/d/e/f&force=true", "new")
                .await
        ),
        [7, 8, 0o600]
    );
    assert_eq!(
        owner_and_mode(&volume.expect(200, "GET /path?path=/d", "").await),
        [7, 8, 0o777]
    );
    let updated = volume
        .expect(
            200,
            "PATCH /path?path=/d/e/f",
            r#"{"uid": 0, "mode": 2541}"#,
        )
        .await;
    assert_eq!(owner_and_mode(&updated), [0, 8, 0o4755]);
    assert_eq!(
        fs::read_to_string(volume.root.join("d/e/f")).unwrap(),
        "new"
    );

    volume.expect(204, "DELETE /path?path=/d", "").await;
    for call in [
        "GET /file",
        "GET /path",
        "GET /dir",
        "DELETE /path",
        "PATCH /path",
    ] {
        volume.expect(404, &format!("{call}?path=/d/e"), "{}").await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn directories_are_made_and_listed_to_a_depth() {
    let volume = Fixture::new().await;
    volume.expect(404, "POST /dir?path=/a/b/c", "").await;
    assert_eq!(
        owner_and_mode(
            &volume
                .expect(201, "POST /dir?path=/a/b/c&force=true&mode=488", "")
                .await
        )[2],
        0o750
    );
    volume.expect(409, "POST /dir?path=/a", "").await;
    volume.expect(201, "POST /dir?path=/a&force=true", "").await;
    symlink("a", volume.root.join("link")).unwrap();
    for (query, expected) in [
        ("path=/", &["/a", "/link"][..]),
        ("path=/&depth=2", &["/a", "/a/b", "/link"]),
        ("path=link/&depth=9", &["/link/b", "/link/b/c"]),
    ] {
        let listed = volume.expect(200, &format!("GET /dir?{query}"), "").await;
        assert_eq!(
            listed
                .as_array()
                .unwrap()
                .iter()
                .map(|entry| &entry["path"])
                .collect::<Vec<_>>(),
            expected
        );
    }
    let link = volume.expect(200, "GET /path?path=/link", "").await;
    assert_eq!([&link["type"], &link["target"]], ["symlink", "a"]);
}

#[tokio::test]
#[ignore = "needs root"]
async fn bad_calls_are_refused_and_change_nothing() {
    let volume = Fixture::new().await;
    volume.expect(201, "PUT /file?path=file", "kept").await;
    rustix::fs::mknodat(CWD, volume.root.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    symlink("loop", volume.root.join("loop")).unwrap();
    for (status, call) in [
        (400, "GET /file"),
        (400, "GET /file?path="),
        (400, "GET /file?path=a%00b"),
        (400, "GET /file?path=fifo"),
        (400, "GET /file?path=loop"),
        (400, "GET /dir?path=fifo"),
        (400, "PUT /file?path=new&mode=99999"),
        (400, "PUT /file?path=new&uid=4294967295"),
        (400, "PUT /file?path=file/below&force=true"),
        (400, "PATCH /path?path=file"),
        (400, "DELETE /path?path=/"),
        (404, "GET /path?path=file/below"),
        (404, "GET /other?path=file"),
        (405, "POST /file?path=file"),
        (409, "GET /file?path=/"),
        (409, "PUT /file?path=/&force=true"),
        (409, "POST /dir?path=file&force=true"),
    ] {
        volume.expect(status, call, "junk").await;
    }

    let cut = futures::stream::iter([Ok("half"), Err(std::io::Error::other("the link dropped"))]);
    assert_eq!(
        volume
            .send("PUT /file?path=file&force=true", Body::from_stream(cut))
            .await
            .0,
        400
    );
    assert_eq!(volume.expect(200, "GET /file?path=file", "").await, "kept");
    assert_eq!(
        fs::read_dir(volume.root.with_file_name(".staging"))
            .unwrap()
            .count(),
        0
    );
    assert_eq!(fs::read_dir(&volume.root).unwrap().count(), 3);
}

#[tokio::test]
#[ignore = "needs root"]
async fn no_path_or_link_leads_out_of_the_volume() {
    let volume = Fixture::new().await;
    let outside = volume.home.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "the host's").unwrap();
    let before = outside.join("file").metadata().unwrap();
    symlink(&outside, volume.root.join("absolute")).unwrap();
    symlink("../../outside", volume.root.join("relative")).unwrap();
    symlink(outside.join("file"), volume.root.join("direct")).unwrap();

    for dir in ["absolute", "relative", "../../outside"] {
        volume
            .expect(404, &format!("GET /dir?path={dir}"), "")
            .await;
        volume
            .expect(404, &format!("POST /dir?path={dir}/new"), "")
            .await;
        for call in [
            "GET /file",
            "GET /path",
            "PUT /file",
            "PATCH /path",
            "DELETE /path",
        ] {
            volume
                .expect(404, &format!("{call}?path={dir}/file"), r#"{"mode": 511}"#)
                .await;
        }
    }
    volume.expect(404, "GET /file?path=direct", "").await;
    volume
        .expect(404, "PATCH /path?path=direct", r#"{"uid": 5}"#)
        .await;
    volume
        .expect(201, "PUT /file?path=direct&force=true", "replaces the link")
        .await;
    volume
        .expect(
            201,
            "PUT /file?path=../../outside/file&force=true",
            "inside",
        )
        .await;
    assert_eq!(
        volume.expect(200, "GET /file?path=relative/file", "").await,
        "inside"
    );
    volume.expect(204, "DELETE /path?path=absolute", "").await;
    symlink(&outside, volume.root.join("outside/link")).unwrap();
    volume.volumes.delete(&volume.id).await.unwrap();

    let after = outside.join("file").metadata().unwrap();
    assert_eq!(
        (after.ctime(), after.ctime_nsec()),
        (before.ctime(), before.ctime_nsec())
    );
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_large_file_streams_both_ways() {
    let volume = Fixture::new().await;
    let chunks: Vec<_> = (0..=255u8).map(|byte| vec![byte; 30_011]).collect();
    let body = Body::from_stream(futures::stream::iter(
        chunks.clone().into_iter().map(std::io::Result::Ok),
    ));
    assert_eq!(volume.send("PUT /file?path=large", body).await.0, 201);
    assert!(volume.send("GET /file?path=large", "").await.1 == chunks.concat());
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_volume_lasts_until_it_is_deleted_however_deep_it_is() {
    let volume = Fixture::new().await;
    let mut dir = rustix::fs::open(&volume.root, OFlags::PATH, Mode::empty()).unwrap();
    for _ in 0..2500 {
        rustix::fs::mkdirat(&dir, "d", Mode::RWXU).unwrap();
        dir = rustix::fs::openat(dir, "d", OFlags::PATH, Mode::empty()).unwrap();
    }
    drop(dir);
    let staging = volume.root.with_file_name(".staging");
    fs::write(staging.join("torn"), "").unwrap();
    let reopened = Volumes::open(volume.root.parent().unwrap(), VolumeSize::Unlimited).unwrap();
    reopened.create(&volume.id).await.unwrap();
    assert!(reopened.path(&volume.id).unwrap().join("d/d").is_dir());

    for _ in 0..2 {
        reopened.delete(&volume.id).await.unwrap();
    }
    assert_eq!(fs::read_dir(staging).unwrap().count(), 0);
    assert_eq!(
        reopened
            .content(&volume.id, Request::default())
            .await
            .unwrap_err()
            .kind,
        ErrorKind::NotFound
    );
}
