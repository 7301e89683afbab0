use futures::future::join_all;

use super::*;

async fn limit(rig: &Rig, sandboxes: u32) {
    rig.control
        .projects
        .set_limits(
            &PROJECT,
            Limits {
                sandboxes: Some(sandboxes),
                builds: None,
            },
        )
        .await
        .unwrap();
}

async fn template_in(rig: &Rig, project: &Project) -> SnapshotId {
    let held = rig.capture(Profile::default());
    rig.control
        .pools
        .define(project, vec![template("app", Some(&held))], false)
        .await
        .unwrap();
    held.target.snapshot
}

async fn filled_pool(rig: &Rig, warm: u32) {
    rig.pool(Profile::default(), warm, None).await;
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
}

#[tokio::test]
async fn spares_work_and_claims_never_pass_the_limit_together() {
    let rig = Rig::new().await;
    limit(&rig, 3).await;
    filled_pool(&rig, 20).await;
    assert_eq!(rig.node.ids().len(), 3);
    assert!(rig.status().error.unwrap().contains("is 3"));

    template_in(&rig, &PROJECT).await;
    let claimed = rig.create("app").await;
    let held = rig.capture(Profile::default());
    let work = (0..20).map(|_| async {
        let sandbox = rig
            .control
            .starts
            .start_work(&PROJECT, &held.target, WorkOptions::default())
            .await
            .unwrap();
        sandbox.kill().await.unwrap();
    });
    join_all(work).await;
    assert!(
        rig.control
            .pools
            .warm(&PROJECT, "app", 30, 60)
            .await
            .unwrap_err()
            .message
            .contains("is 3")
    );
    assert_eq!(rig.node.world.lock().most_guests, 3);

    limit(&rig, 1).await;
    eventually("the spares' end", || {
        rig.node.ids() == [claimed.id.clone()].into()
    })
    .await;
    let refusal = rig
        .control
        .starts
        .start_work(&PROJECT, &held.target, WorkOptions::default())
        .await
        .err()
        .unwrap();
    assert_eq!(refusal.kind, ErrorKind::Exhausted);
    rig.control
        .sandboxes
        .pause(&PROJECT, &claimed.id, true)
        .await
        .unwrap();
    eventually("a refill", || rig.status().ready == 1).await;
}

#[tokio::test]
async fn a_projects_dev_does_not_drain_its_pools() {
    let rig = Rig::new().await;
    limit(&rig, 2).await;
    filled_pool(&rig, 2).await;
    template_in(&rig, &PROJECT.dev()).await;
    let refusal = rig
        .control
        .starts
        .create(&PROJECT.dev(), "app", Request::default())
        .await
        .unwrap_err();
    assert_eq!(
        (refusal.kind, rig.status().ready),
        (ErrorKind::Exhausted, 2)
    );
}

#[tokio::test]
async fn a_full_host_takes_another_projects_spares_only_down_to_an_even_share() {
    let rig = Rig::new().await;
    rig.node.world.lock().capacity = Some(6);
    filled_pool(&rig, 6).await;
    template_in(&rig, &OTHER).await;
    for _ in 0..3 {
        rig.control
            .starts
            .create(&OTHER, "app", Request::default())
            .await
            .unwrap();
    }
    let tried = rig.node.world.lock().starts.len();
    let make_room = async {
        eventually("more tries", || {
            rig.node.world.lock().starts.len() > tried + 4
        })
        .await;
        assert_eq!(rig.status().ready, 3);
        rig.node.world.lock().capacity = None;
    };
    tokio::join!(
        rig.control.starts.create(&OTHER, "app", Request::default()),
        make_room
    )
    .0
    .unwrap();
}

#[tokio::test]
async fn no_spare_ends_for_memory_that_they_all_could_not_free_and_pools_refill_meanwhile() {
    let rig = Rig::new().await;
    filled_pool(&rig, 3).await;
    let spares = rig.node.ids();
    let large = template_in(&rig, &OTHER).await;
    let refuse = |memory_mib| {
        rig.node
            .world
            .lock()
            .refused
            .insert(large.clone(), Some(Remedy::Free { memory_mib }))
    };
    refuse(100 * fake::GUEST_MIB);
    let meanwhile = async {
        eventually("more tries", || rig.node.world.lock().starts.len() >= 6).await;
        rig.create("pool").await;
        eventually("a refill", || rig.status().ready == 3).await;
        assert!(rig.node.ids().is_superset(&spares));
        refuse(3 * fake::GUEST_MIB);
        eventually("an eviction", || rig.status().ready == 2).await;
        rig.node.world.lock().refused.clear();
    };
    tokio::join!(
        rig.control.starts.create(&OTHER, "app", Request::default()),
        meanwhile
    )
    .0
    .unwrap();
}

#[tokio::test]
async fn a_volume_stays_while_a_job_has_no_child_running() {
    let rig = Rig::new().await;
    rig.control.volumes.create(&PROJECT, "data").await.unwrap();
    let job = rig
        .control
        .volumes
        .keep_for_work(
            &PROJECT,
            &[Mount {
                volume: "data".into(),
                path: "/data".into(),
            }],
        )
        .unwrap();
    assert_eq!(
        rig.control
            .volumes
            .delete(&PROJECT, "data")
            .await
            .unwrap_err()
            .kind,
        ErrorKind::Conflict
    );
    drop(job);
    rig.control.volumes.delete(&PROJECT, "data").await.unwrap();
}

#[tokio::test]
async fn work_that_is_starting_when_its_grant_is_revoked_does_not_run() {
    let rig = Rig::new().await;
    let needs = aenv_model::Grants {
        dockerfiles: true,
        ..Default::default()
    };
    rig.control
        .projects
        .grant(&PROJECT, needs.clone())
        .await
        .unwrap();
    let held = rig.capture(Profile {
        needs: needs.clone(),
        ..Profile::default()
    });
    let gate = rig.node.gate.write().await;
    let revoke = async {
        eventually("a start", || rig.node.world.lock().starting == 1).await;
        rig.control.sandboxes.revoke(&PROJECT, needs).await.unwrap();
        drop(gate);
    };
    let (work, ()) = tokio::join!(
        rig.control
            .starts
            .start_work(&PROJECT, &held.target, WorkOptions::default()),
        revoke
    );
    assert_eq!(work.err().unwrap().kind, ErrorKind::Forbidden);
    eventually("its end", || rig.node.ids().is_empty()).await;
}
