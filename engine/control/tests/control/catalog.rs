use std::fs;
use std::os::unix::fs::PermissionsExt;

use futures::FutureExt;

use super::*;

#[tokio::test]
async fn keys_are_private_hashed_and_rotatable() {
    let mut rig = Rig::new().await;
    let file = rig.home.path().join("api-key");
    let admin = fs::read_to_string(&file).unwrap().trim().to_owned();
    assert_eq!(
        hex::decode(admin.strip_prefix("e2b_").unwrap())
            .unwrap()
            .len(),
        20
    );
    let (info, key) = rig.control.keys.create(PROJECT.clone()).await.unwrap();
    for file in fs::read_dir(rig.home.path())
        .unwrap()
        .map(|file| file.unwrap().path())
    {
        assert_eq!(
            fs::metadata(&file).unwrap().permissions().mode() & 0o777,
            0o600,
            "{file:?}"
        );
        assert!(
            !String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(&key),
            "{file:?}"
        );
    }

    let (_, rotated) = rig.control.keys.rotate(ADMIN_KEY_ID).await.unwrap();
    assert_eq!(rig.control.keys.authenticate(&admin), None);
    rig.restart().await;
    assert_eq!(
        rig.control.keys.authenticate(&rotated),
        Some(Principal::Admin)
    );
    assert_eq!(
        rig.control.keys.authenticate(&key),
        Some(Principal::Project(PROJECT.clone()))
    );
    rig.control.keys.revoke(&info.id).await.unwrap();
    assert_eq!(
        [&*key, ""].map(|key| rig.control.keys.authenticate(key)),
        [None, None]
    );
    assert!(rig.control.keys.revoke(ADMIN_KEY_ID).await.is_err());
}

#[tokio::test]
async fn migrations_run_once_and_a_newer_home_is_refused() {
    let rig = Rig::new().await;
    let catalog = catalog(&rig.home).await;
    let migrations = [
        "CREATE TABLE a (x TEXT)",
        "CREATE TABLE b (x TEXT); CREATE TABLE c (x TEXT)",
    ];
    for count in [1, 2, 2] {
        catalog
            .migrate("other", &migrations[..count])
            .await
            .unwrap();
    }
    sqlx::query("SELECT * FROM a, b, c")
        .execute(catalog.pool())
        .await
        .unwrap();
    sqlx::query("UPDATE control_migrations SET version = 99 WHERE version = 3")
        .execute(catalog.pool())
        .await
        .unwrap();
    assert!(
        open(&rig.home, &rig.node)
            .await
            .err()
            .unwrap()
            .message
            .contains("newer aenv")
    );
}

#[tokio::test]
async fn text_sorts_by_its_bytes() {
    let rig = Rig::new().await;
    let catalog = catalog(&rig.home).await;
    let migration = "CREATE TABLE a (x TEXT); INSERT INTO a VALUES ('a/b'), ('ab'), ('B'), ('a-c')";
    catalog.migrate("other", &[migration]).await.unwrap();
    let sorted =
        sqlx::query_scalar::<_, String>("SELECT x FROM a ORDER BY x").fetch_all(catalog.pool());
    assert_eq!(sorted.await.unwrap(), ["B", "a-c", "a/b", "ab"]);
}

#[tokio::test]
async fn builds_wait_for_their_projects_limit() {
    let rig = Rig::new().await;
    rig.control
        .projects
        .set_limits(
            &PROJECT,
            Limits {
                sandboxes: None,
                builds: Some(1),
            },
        )
        .await
        .unwrap();
    let first = rig.control.projects.build_permit(&PROJECT).await;
    let mut second = rig.control.projects.build_permit(&PROJECT).boxed();
    assert!((&mut second).now_or_never().is_none());
    assert!(
        rig.control
            .projects
            .build_permit(&OTHER)
            .now_or_never()
            .is_some()
    );
    drop(first);
    assert!(second.now_or_never().is_some());
}
