use super::*;

async fn template_of_other(rig: &Rig) -> SnapshotId {
    let held = rig.capture(Profile::default());
    rig.control
        .pools
        .define(&OTHER, vec![template("small", Some(&held))], false)
        .await
        .unwrap();
    held.target.snapshot
}

#[tokio::test]
async fn a_wide_fork_does_not_hold_up_another_project() {
    let rig = Rig::new().await;
    rig.template("wide", Profile::default()).await;
    let small = template_of_other(&rig).await;
    let gate = rig.node.gate.write().await;
    let is_waiting = |count: usize| {
        rig.control
            .encode_metrics()
            .contains(&format!("aenv_waiting_starts {count}\n"))
    };
    let later = async {
        eventually("the fork's line", || is_waiting(40 - fake::PARALLELISM)).await;
        rig.control
            .starts
            .fork(&OTHER, "small", 3, Request::default())
            .await
    };
    let open = async {
        eventually("both lines", || is_waiting(43 - fake::PARALLELISM)).await;
        drop(gate);
    };
    let (wide, narrow, ()) = tokio::join!(
        rig.control
            .starts
            .fork(&PROJECT, "wide", 40, Request::default()),
        later,
        open
    );
    assert!(
        wide.unwrap()
            .iter()
            .chain(&narrow.unwrap())
            .all(Result::is_ok)
    );
    let world = rig.node.world.lock();
    let last = world
        .starts
        .iter()
        .rposition(|snapshot| *snapshot == small)
        .unwrap();
    assert!(
        last < 20,
        "the other project's last start was number {last} of 43"
    );
    assert_eq!(world.most_starting, fake::PARALLELISM);
}

#[tokio::test]
async fn a_start_that_waits_for_room_holds_up_no_other_project_and_ends_no_spare_in_vain() {
    let rig = Rig::new().await;
    rig.pool(Profile::default(), 2, None).await;
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
    let spares = rig.node.ids();
    let large = rig.template("large", Profile::default()).await;
    template_of_other(&rig).await;

    rig.node.world.lock().refused.insert(large.clone(), None);
    let error = rig
        .control
        .starts
        .create(&PROJECT, "large", Request::default())
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind, rig.node.world.lock().starts.len()),
        (ErrorKind::Exhausted, 3),
        "it is tried once"
    );

    rig.node
        .world
        .lock()
        .refused
        .insert(large, Some(Remedy::Wait));
    let meanwhile = async {
        eventually("a second try", || rig.node.world.lock().starts.len() >= 6).await;
        rig.control
            .starts
            .create(&OTHER, "small", Request::default())
            .await
            .unwrap();
        rig.node.world.lock().refused.clear();
    };
    let (children, ()) = tokio::join!(
        rig.control
            .starts
            .fork(&PROJECT, "large", 5, Request::default()),
        meanwhile
    );
    assert!(children.unwrap().iter().all(Result::is_ok));
    assert!(rig.node.ids().is_superset(&spares));
}
