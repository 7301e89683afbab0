use std::collections::BTreeSet;

use futures::future::join_all;

use super::*;

#[tokio::test]
async fn a_plain_claim_takes_a_spare_without_calling_it_and_the_pool_refills() {
    let rig = Rig::new().await;
    rig.pool(Profile::default(), 3, None).await;
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
    let spares = rig.node.ids();
    assert_eq!(
        (spares.len(), rig.control.sandboxes.list(&PROJECT).len()),
        (3, 0)
    );

    for name in ["snap", "pool"] {
        let sandbox = rig.create(name).await;
        assert!(spares.contains(&sandbox.id));
        let guest = rig.node.guest(&sandbox.id);
        assert_eq!((guest.rehearsals, guest.configured), (1, 0));
    }
    eventually("a refill", || rig.status().ready == 3).await;
    assert_eq!(rig.status().claimed, 2);
}

#[tokio::test]
async fn a_refill_leaves_the_claimer_as_long_as_a_command_takes_on_this_host() {
    const COMMAND: Duration = Duration::from_millis(200);
    let rig = Rig::new().await;
    rig.node.world.lock().configure_delay = COMMAND;
    rig.pool(Profile::default(), 1, None).await;
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();

    let claimed = std::time::Instant::now();
    rig.create("pool").await;
    eventually("a refill", || rig.node.world.lock().starts.len() == 2).await;
    assert!(claimed.elapsed() >= COMMAND);
}

#[tokio::test]
async fn a_spares_hooks_run_once_at_the_claim_with_the_final_values() {
    let rig = Rig::new().await;
    rig.pool(with_hook("reseed"), 2, None).await;
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
    assert!(
        rig.node
            .ids()
            .iter()
            .all(|id| rig.node.guest(id).hook_runs.is_empty())
    );

    let egress = Some(Egress {
        internet_access: Some(false),
        ..Egress::default()
    });
    let request = Request {
        env: pairs(&[("TASK", "7")]),
        egress,
        ..Request::default()
    };
    for (index, child) in rig
        .control
        .starts
        .fork(&PROJECT, "snap", 4, request)
        .await
        .unwrap()
        .into_iter()
        .enumerate()
    {
        let guest = rig.node.guest(&child.unwrap().id);
        assert_eq!(guest.hook_runs, std::slice::from_ref(&guest.env));
        assert_eq!(
            (&*guest.env["TASK"], &guest.env["AENV_FORK_INDEX"]),
            ("7", &index.to_string())
        );
        assert_eq!(guest.network.requested.deny, [Rule::everything()]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_sandbox_is_handed_out_twice() {
    let rig = Rig::new().await;
    rig.pool(Profile::default(), 4, None).await;
    let claimers = (0..8).map(|_| {
        let control = rig.control.clone();
        tokio::spawn(async move {
            let mut ids = Vec::new();
            for _ in 0..10 {
                let id = control
                    .starts
                    .create(&PROJECT, "pool", Request::default())
                    .await
                    .unwrap()
                    .id
                    .clone();
                control.sandboxes.kill(&PROJECT, &id).await.unwrap();
                ids.push(id);
            }
            ids
        })
    });
    let ids: BTreeSet<_> = join_all(claimers)
        .await
        .into_iter()
        .flat_map(Result::unwrap)
        .collect();
    assert_eq!(ids.len(), 80);
    assert!(rig.node.ids().is_disjoint(&ids));
}

#[tokio::test]
async fn a_change_rolls_over_with_no_empty_moment_and_no_stale_claim() {
    let rig = Rig::new().await;
    let old = rig.pool(Profile::default(), 3, None).await;
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();

    let gate = rig.node.gate.write().await;
    let meanwhile = async {
        eventually("a new spare starting", || {
            rig.node.world.lock().starting > 0
        })
        .await;
        assert_eq!(rig.status().ready, 3);
        let claimed = rig.create("pool").await;
        assert_eq!(rig.node.guest(&claimed.id).snapshot, old);
        drop(gate);
        claimed
    };
    let (new, claimed) = tokio::join!(rig.pool(Profile::default(), 3, None), meanwhile);

    assert_eq!(rig.status().ready, 3);
    for _ in 0..6 {
        assert_eq!(rig.node.guest(&rig.create("pool").await.id).snapshot, new);
    }
    let of_old = || {
        rig.node
            .ids()
            .into_iter()
            .filter(|id| rig.node.guest(id).snapshot == old)
            .collect::<Vec<_>>()
    };
    eventually("the old version going", || {
        of_old() == [claimed.id.clone()] && !rig.node.has_snapshot(&old)
    })
    .await;
}

#[tokio::test]
async fn failing_refills_back_off_show_their_cause_and_recover() {
    let rig = Rig::new().await;
    rig.node.world.lock().fail_starts = true;
    rig.pool(Profile::default(), 16, None).await;
    assert_eq!(
        rig.control
            .pools
            .filled(&PROJECT, "pool")
            .await
            .unwrap_err()
            .message,
        "the disk is full"
    );
    assert_eq!(rig.status().error.as_deref(), Some("the disk is full"));

    // With no pause between tries, the count would be far past 2 by the time that it is read.
    eventually("a retry", || rig.node.world.lock().starts.len() >= 2).await;
    for _ in 0..20 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    assert!(rig.node.world.lock().starts.len() <= 4);

    rig.node.world.lock().fail_starts = false;
    eventually("recovery", || rig.status().ready == 16).await;
    assert_eq!(rig.status().error, None);
}

#[tokio::test]
async fn max_bounds_what_is_out() {
    let rig = Rig::new().await;
    rig.pool(Profile::default(), 1, Some(2)).await;
    let first = rig.create("pool").await;
    rig.create("snap").await;
    let error = rig
        .control
        .starts
        .create(&PROJECT, "pool", Request::default())
        .await
        .unwrap_err();
    assert_eq!(error.kind, ErrorKind::Exhausted);
    assert!(error.message.contains("maximum number of concurrent"));
    rig.control
        .sandboxes
        .kill(&PROJECT, &first.id)
        .await
        .unwrap();
    rig.create("pool").await;
}

#[tokio::test]
async fn refills_wait_for_callers() {
    let rig = Rig::new().await;
    let cold = rig.template("cold", Profile::default()).await;
    let gate = rig.node.gate.write().await;
    let meanwhile = async {
        eventually("the fork starting", || {
            rig.node.world.lock().starting == fake::PARALLELISM
        })
        .await;
        rig.pool(Profile::default(), 2, None).await;
        drop(gate);
    };
    tokio::join!(
        rig.control
            .starts
            .fork(&PROJECT, "cold", 8, Request::default()),
        meanwhile
    )
    .0
    .unwrap();
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
    let world = rig.node.world.lock();
    assert!(world.starts[..8].iter().all(|snapshot| *snapshot == cold));
    assert_eq!(
        (world.starts.len(), world.most_starting),
        (10, fake::PARALLELISM)
    );
}

#[tokio::test]
async fn a_dead_spare_is_replaced_and_a_removed_pool_leaves_nothing() {
    let rig = Rig::new().await;
    let snapshot = rig.pool(Profile::default(), 1, None).await;
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
    let dead = rig.node.ids().pop_first().unwrap();
    rig.node.crash(&dead, "out of memory");
    eventually("a replacement", || {
        !rig.node.ids().contains(&dead) && rig.status().ready == 1
    })
    .await;

    assert_eq!(
        rig.control
            .names
            .remove(&PROJECT, vec!["pool".into(), "snap".into(), "other".into()])
            .await
            .unwrap(),
        2
    );
    assert!(rig.node.ids().is_empty());
    eventually("the snapshot going", || !rig.node.has_snapshot(&snapshot)).await;
}

#[tokio::test]
async fn warm_tops_up_is_not_refilled_and_expires() {
    let rig = Rig::new().await;
    rig.template("task", Profile::default()).await;
    assert_eq!(
        rig.control
            .pools
            .warm(&PROJECT, "task", 0, 600)
            .await
            .unwrap(),
        0
    );
    assert_eq!(
        rig.control
            .pools
            .warm(&PROJECT, "task", 2, 600)
            .await
            .unwrap(),
        2
    );
    assert_eq!(
        rig.control
            .pools
            .warm(&PROJECT, "task", 3, 600)
            .await
            .unwrap(),
        3
    );
    let claimed = rig.create("task").await;
    assert_eq!(
        rig.control.pools.spares(&PROJECT),
        [SpareStatus {
            name: "task".into(),
            ready: 2
        }]
    );

    rig.control
        .pools
        .warm(&PROJECT, "task", 1, 1)
        .await
        .unwrap();
    eventually("expiry", || rig.node.ids() == [claimed.id.clone()].into()).await;
    assert_eq!(rig.node.world.lock().starts.len(), 3);

    rig.node.world.lock().fail_starts = true;
    assert_eq!(
        rig.control
            .pools
            .warm(&PROJECT, "task", 2, 600)
            .await
            .unwrap_err()
            .message,
        "the disk is full"
    );
}
