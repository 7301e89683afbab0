use std::collections::BTreeSet;

use super::*;

fn on_timeout(timeout: u64, lifecycle: Lifecycle) -> Request {
    Request {
        timeout: Some(timeout),
        lifecycle: Some(lifecycle),
        ..Request::default()
    }
}

#[tokio::test]
async fn children_differ_in_everything_that_the_contract_names() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let parent = rig
        .create_with(
            "snap",
            Request {
                env: pairs(&[("A", "1")]),
                ..Request::default()
            },
        )
        .await;
    let children = rig
        .control
        .starts
        .fork(&PROJECT, parent.id.as_str(), 16, Request::default())
        .await
        .unwrap();
    let mut seen = BTreeSet::new();
    for (index, child) in children.into_iter().map(Result::unwrap).enumerate() {
        let guest = rig.node.guest(&child.id);
        assert_eq!(
            (
                &guest.env["AENV_FORK_INDEX"],
                &*guest.env["AENV_FORK_COUNT"]
            ),
            (&index.to_string(), "16")
        );
        assert_eq!(
            [&guest.env["AENV_SANDBOX_ID"], &guest.env["E2B_SANDBOX_ID"]],
            [child.id.as_str(); 2]
        );
        assert_eq!(
            (&*guest.env["A"], child.source.clone()),
            ("1", parent.id.to_string())
        );
        seen.extend([
            guest.hostname,
            guest.machine_id,
            child.access_token.clone(),
            guest.env["AENV_FORK_SEED"].clone(),
        ]);
    }
    assert_eq!(seen.len(), 4 * 16);
    assert_eq!(rig.state(&parent.id), Some(State::Running));
    eventually("the fork's snapshot going", || {
        rig.node.world.lock().snapshots.len() == 1
    })
    .await;
}

#[test]
fn seeds_are_distinct_and_fit_32_bits() {
    let seeds: BTreeSet<_> = (0..MAX_FORKS).map(|index| child_seed(42, index)).collect();
    assert_eq!(seeds.len(), MAX_FORKS as usize);
    assert!(seeds.iter().all(|seed| *seed <= u32::MAX.into()));
    assert_ne!(child_seed(42, 1), child_seed(43, 0));
}

#[tokio::test]
async fn a_fork_says_which_child_failed_and_leaves_nothing_of_it() {
    let rig = Rig::new().await;
    rig.template("snap", with_hook("fail in child 1")).await;
    let children = rig
        .control
        .starts
        .fork(&PROJECT, "snap", 3, Request::default())
        .await
        .unwrap();
    assert_eq!(
        children.iter().map(Result::is_ok).collect::<Vec<_>>(),
        [true, false, true]
    );
    assert_eq!(
        (
            rig.node.ids().len(),
            rig.control.sandboxes.list(&PROJECT).len()
        ),
        (2, 2)
    );
}

#[tokio::test]
async fn a_create_finishes_after_its_caller_hangs_up_and_a_repeat_finds_it() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let request = |fingerprint: &str| {
        let idempotency = Some(Idempotency {
            key: "key".into(),
            fingerprint: fingerprint.into(),
        });
        Request {
            idempotency,
            ..Request::default()
        }
    };
    let gate = rig.node.gate.write().await;
    tokio::select! {
        _ = rig.control.starts.create(&PROJECT, "snap", request("a")) => unreachable!("the gate is shut"),
        () = eventually("a start", || rig.node.world.lock().starting == 1) => drop(gate),
    }
    let repeat = rig.create_with("snap", request("a")).await;
    assert_eq!(rig.node.ids(), [repeat.id.clone()].into());
    assert_eq!(
        rig.control
            .starts
            .create(&PROJECT, "snap", request("b"))
            .await
            .unwrap_err()
            .kind,
        ErrorKind::Conflict
    );
}

#[tokio::test]
async fn a_timeout_kills_or_pauses_and_retention_deletes() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let pause = Lifecycle {
        on_timeout: OnTimeout::Pause,
        ..Lifecycle::default()
    };
    let lasting = rig
        .create_with("snap", on_timeout(600, Lifecycle::default()))
        .await;
    let killed = rig
        .create_with("snap", on_timeout(0, Lifecycle::default()))
        .await;
    let paused = rig.create_with("snap", on_timeout(0, pause)).await;
    eventually("both timeouts", || {
        rig.state(&killed.id).is_none() && rig.state(&paused.id) == Some(State::Paused)
    })
    .await;
    assert_eq!(
        rig.control
            .sandboxes
            .visit(&paused.id)
            .await
            .err()
            .unwrap()
            .kind,
        ErrorKind::NotRunning
    );

    rig.control
        .sandboxes
        .set_retention(&PROJECT, &paused.id, Some(0))
        .await
        .unwrap();
    eventually("retention", || {
        rig.node.ids() == [lasting.id.clone()].into()
    })
    .await;
}

#[tokio::test]
async fn traffic_wakes_an_auto_resuming_sandbox_but_never_one_without_memory() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let lifecycle = Lifecycle {
        on_timeout: OnTimeout::Pause,
        auto_resume: true,
        ..Lifecycle::default()
    };
    let sandbox = rig.create_with("snap", on_timeout(0, lifecycle)).await;
    eventually("the pause", || {
        rig.state(&sandbox.id) == Some(State::Paused)
    })
    .await;
    let (first, second) = tokio::join!(
        rig.control.sandboxes.visit(&sandbox.id),
        rig.control.sandboxes.visit(&sandbox.id)
    );
    assert_eq!(first.unwrap().sandbox().access_token, sandbox.access_token);
    assert_eq!(second.unwrap().sandbox().state(), State::Running);

    rig.control
        .sandboxes
        .pause(&PROJECT, &sandbox.id, false)
        .await
        .unwrap();
    assert_eq!(
        rig.control
            .sandboxes
            .pause(&PROJECT, &sandbox.id, true)
            .await
            .unwrap_err()
            .kind,
        ErrorKind::Conflict
    );
    assert!(rig.control.sandboxes.visit(&sandbox.id).await.is_err());
}

#[tokio::test]
async fn an_open_request_keeps_a_sandbox_from_being_idle() {
    let rig = Rig::new().await;
    rig.template(
        "snap",
        Profile {
            timeouts: Timeouts {
                idle: Some(1),
                ..Timeouts::default()
            },
            ..Profile::default()
        },
    )
    .await;
    let busy = rig.create("snap").await;
    let visit = rig.control.sandboxes.visit(&busy.id).await.unwrap();
    let idle = rig.create("snap").await;
    eventually("the idle one going", || rig.state(&idle.id).is_none()).await;
    assert_eq!(rig.state(&busy.id), Some(State::Running));
    drop(visit);
    eventually("the other going", || rig.node.ids().is_empty()).await;
}

#[tokio::test]
async fn connect_only_extends_and_nothing_passes_max() {
    let rig = Rig::new().await;
    let timeouts = Timeouts {
        default: Some(1000),
        max: Some(2000),
        idle: None,
    };
    rig.template(
        "snap",
        Profile {
            timeouts,
            ..Profile::default()
        },
    )
    .await;
    let sandbox = rig
        .create_with(
            "snap",
            Request {
                fallback_timeout: Some(300),
                ..Request::default()
            },
        )
        .await;
    let connect = async |timeout| {
        let options = Connect {
            timeout: Some(timeout),
            ..Connect::default()
        };
        rig.control
            .sandboxes
            .connect(&PROJECT, &sandbox.id, options)
            .await
            .unwrap()
            .0
            .ends_at
            .unwrap()
    };
    assert_eq!(connect(500).await, sandbox.ends_at.unwrap());
    assert_eq!(
        connect(u64::MAX).await,
        sandbox.started_at + chrono::TimeDelta::seconds(2000)
    );
}

#[tokio::test]
async fn a_projects_limit_counts_running_sandboxes_and_others_cannot_touch_them() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    rig.control
        .projects
        .set_limits(
            &PROJECT,
            Limits {
                sandboxes: Some(1),
                builds: None,
            },
        )
        .await
        .unwrap();
    assert_eq!(
        rig.control
            .starts
            .fork(&PROJECT, "snap", 2, Request::default())
            .await
            .unwrap_err()
            .kind,
        ErrorKind::Exhausted
    );
    let first = rig.create("snap").await;
    assert_eq!(
        rig.control
            .sandboxes
            .kill(&OTHER, &first.id)
            .await
            .unwrap_err()
            .kind,
        ErrorKind::NotFound
    );
    rig.control
        .sandboxes
        .pause(&PROJECT, &first.id, true)
        .await
        .unwrap();
    rig.create("snap").await;
    let error = rig
        .control
        .sandboxes
        .connect(&PROJECT, &first.id, Connect::default())
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind, rig.state(&first.id)),
        (ErrorKind::Exhausted, Some(State::Paused))
    );
}

#[tokio::test]
async fn isolation_is_never_downgraded_and_a_microvm_is_never_resized() {
    let bigger = || Request {
        memory_mib: Some(2048),
        ..Request::default()
    };
    let containers = Rig::new().await;
    containers
        .template(
            "vm",
            Profile {
                require_vm: true,
                ..Profile::default()
            },
        )
        .await;
    containers.template("any", Profile::default()).await;
    let error = containers
        .control
        .starts
        .create(&PROJECT, "vm", Request::default())
        .await
        .unwrap_err();
    assert!(error.message.contains("isolation \"vm\""), "{error}");
    let resized = containers.create_with("any", bigger()).await;
    assert_eq!(
        containers.node.guest(&resized.id).status.machine.memory_mib,
        2048
    );

    let microvms = Rig::on(BackendKind::Firecracker).await;
    microvms
        .template(
            "vm",
            Profile {
                require_vm: true,
                ..Profile::default()
            },
        )
        .await;
    microvms.create("vm").await;
    assert_eq!(
        microvms
            .control
            .starts
            .create(&PROJECT, "vm", bigger())
            .await
            .unwrap_err()
            .kind,
        ErrorKind::Invalid
    );
}

#[tokio::test]
async fn a_rollback_keeps_the_identity() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let sandbox = rig
        .create_with(
            "snap",
            Request {
                env: pairs(&[("A", "1")]),
                ..Request::default()
            },
        )
        .await;
    let before = rig.node.guest(&sandbox.id);
    let (_, build) = rig
        .control
        .sandboxes
        .snapshot(&PROJECT, &sandbox.id, Some("good".into()), true)
        .await
        .unwrap();
    rig.control
        .sandboxes
        .pause(&PROJECT, &sandbox.id, true)
        .await
        .unwrap();
    rig.control
        .sandboxes
        .rollback(&PROJECT, &sandbox.id, "good")
        .await
        .unwrap();
    let after = rig.node.guest(&sandbox.id);
    assert_eq!(
        (after.snapshot, rig.state(&sandbox.id)),
        (build.target.unwrap().snapshot, Some(State::Running))
    );
    assert_eq!(
        (after.hostname, after.machine_id, after.env),
        (before.hostname, before.machine_id, before.env)
    );
}

#[tokio::test]
async fn a_death_is_reported_with_its_cause() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let sandbox = rig.create("snap").await;
    rig.node.crash(&sandbox.id, "out of memory");
    eventually("the news", || {
        rig.state(&sandbox.id) == Some(State::Stopped)
    })
    .await;
    assert!(
        rig.control
            .sandboxes
            .visit(&sandbox.id)
            .await
            .err()
            .unwrap()
            .message
            .contains("out of memory")
    );
    rig.control
        .sandboxes
        .kill(&PROJECT, &sandbox.id)
        .await
        .unwrap();
    assert!(rig.node.ids().is_empty());
}

#[tokio::test]
async fn a_restart_adopts_what_was_handed_out_and_removes_the_rest() {
    let mut rig = Rig::new().await;
    rig.pool(Profile::default(), 2, None).await;
    let kept = rig.create("snap").await;
    let lost = rig.create("snap").await;
    eventually("a full pool", || rig.status().ready == 2).await;
    let held = rig.control.names.resolve(&PROJECT, "snap").await.unwrap();
    std::mem::forget(
        rig.control
            .starts
            .start_work(&PROJECT, &held.target, WorkOptions::default())
            .await
            .unwrap(),
    );
    let unnamed = rig.capture(Profile::default());
    rig.node.world.lock().guests.remove(&lost.id);
    let before = rig.node.ids();

    rig.restart().await;
    assert_eq!(&before & &rig.node.ids(), [kept.id.clone()].into());
    assert_eq!(
        rig.control
            .sandboxes
            .get(&PROJECT, &kept.id)
            .unwrap()
            .access_token,
        kept.access_token
    );
    assert_eq!((rig.state(&lost.id), rig.status().claimed), (None, 1));
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
    eventually("the sweep", || {
        !rig.node.has_snapshot(unnamed.reference.id())
    })
    .await;
    assert!(rig.node.has_snapshot(held.reference.id()));
}

#[tokio::test]
async fn a_shutdown_pauses_sandboxes_and_traffic_wakes_them() {
    let mut rig = Rig::new().await;
    rig.pool(Profile::default(), 2, None).await;
    let sandbox = rig
        .create_with("snap", on_timeout(600, Lifecycle::default()))
        .await;
    assert_eq!(
        rig.control.sandboxes.shut_down().await,
        ShutDown {
            paused: 1,
            warnings: Vec::new()
        }
    );
    assert_eq!(rig.node.ids(), [sandbox.id.clone()].into());
    assert_eq!(rig.node.guest(&sandbox.id).status.state(), State::Paused);

    rig.restart().await;
    let woken = rig
        .control
        .sandboxes
        .visit(&sandbox.id)
        .await
        .unwrap()
        .sandbox();
    assert_eq!(
        (woken.state(), woken.ends_at),
        (State::Running, sandbox.ends_at)
    );

    rig.node.world.lock().fail_memory_pauses = true;
    let shut_down = rig.control.sandboxes.shut_down().await;
    assert!(
        shut_down.warnings[0]
            .contains("kept its files but not its processes: a process cannot be dumped")
    );
}

#[tokio::test]
async fn deleting_by_label_takes_only_those_with_the_label() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let labels = pairs(&[("run", "42")]);
    let other = rig.create("snap").await;
    let parent = rig
        .create_with(
            "snap",
            Request {
                labels: labels.clone(),
                ..Request::default()
            },
        )
        .await;
    rig.control
        .starts
        .fork(&PROJECT, parent.id.as_str(), 2, Request::default())
        .await
        .unwrap();
    assert_eq!(
        rig.control
            .sandboxes
            .kill_matching(&PROJECT, |sandbox| sandbox.has_labels(&labels))
            .await
            .unwrap()
            .len(),
        3
    );
    assert_eq!(rig.node.ids(), [other.id.clone()].into());
}

#[tokio::test]
async fn a_mounted_volume_is_not_deleted() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let at = |path: &str| Request {
        mounts: vec![Mount {
            volume: "data".into(),
            path: path.into(),
        }],
        ..Request::default()
    };
    assert!(
        rig.control
            .starts
            .create(&PROJECT, "snap", at("/data"))
            .await
            .unwrap_err()
            .message
            .contains("does not exist")
    );
    rig.control.volumes.create(&PROJECT, "data").await.unwrap();
    for path in ["/", "data", "/a/../b"] {
        assert_eq!(
            rig.control
                .starts
                .create(&PROJECT, "snap", at(path))
                .await
                .unwrap_err()
                .kind,
            ErrorKind::Invalid
        );
    }
    let sandbox = rig.create_with("snap", at("/data")).await;
    assert_eq!(
        rig.control
            .volumes
            .delete(&PROJECT, "data")
            .await
            .unwrap_err()
            .kind,
        ErrorKind::Conflict
    );
    rig.control
        .sandboxes
        .kill(&PROJECT, &sandbox.id)
        .await
        .unwrap();
    rig.control.volumes.delete(&PROJECT, "data").await.unwrap();
    assert!(rig.node.world.lock().volumes.is_empty());
}

#[tokio::test]
async fn a_stray_whose_kill_fails_at_a_restart_is_killed_later() {
    let mut rig = Rig::new().await;
    let held = rig.capture(Profile::default());
    std::mem::forget(
        rig.control
            .starts
            .start_work(&PROJECT, &held.target, WorkOptions::default())
            .await
            .unwrap(),
    );
    rig.node.world.lock().fail_kills = true;
    rig.restart().await;
    assert_eq!(
        (rig.node.ids().len(), rig.control.sandboxes.all().len()),
        (1, 0)
    );
    rig.node.world.lock().fail_kills = false;
    eventually("another kill", || rig.node.ids().is_empty()).await;
}

#[tokio::test]
async fn a_resume_that_was_never_recorded_restarts_the_clock() {
    let mut rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let sandbox = rig
        .create_with("snap", on_timeout(600, Lifecycle::default()))
        .await;
    rig.control
        .sandboxes
        .pause(&PROJECT, &sandbox.id, true)
        .await
        .unwrap();
    let resume = aenv_node_api::Resume {
        sandbox: sandbox.id.clone(),
        boot: false,
        machine: None,
    };
    aenv_node_api::Node::call(&*rig.node, resume.into())
        .await
        .unwrap();
    rig.restart().await;
    assert!(rig.control.sandboxes.find(&sandbox.id).unwrap().ends_at > sandbox.ends_at);
}

#[tokio::test]
async fn a_sandbox_that_resumes_between_two_pages_is_listed_once() {
    let rig = Rig::new().await;
    rig.template("snap", Profile::default()).await;
    let sandboxes = &rig.control.sandboxes;
    let oldest = rig.create("snap").await.id.clone();
    let middle = rig.create("snap").await.id.clone();
    let newest = rig.create("snap").await.id.clone();
    for (newest_first, expected) in [
        (true, [&newest, &middle, &oldest]),
        (false, [&oldest, &middle, &newest]),
    ] {
        let mut query = PageQuery {
            running: true,
            paused: true,
            newest_first,
            after: None,
            limit: 1,
            matches: &|_| true,
        };
        let mut listed = sandboxes.page(&PROJECT, &query);
        sandboxes.pause(&PROJECT, &oldest, true).await.unwrap();
        sandboxes
            .connect(&PROJECT, &oldest, Connect::default())
            .await
            .unwrap();
        query.after = Some(listed[0].cursor());
        query.limit = 10;
        listed.extend(sandboxes.page(&PROJECT, &query));
        assert_eq!(listed.iter().map(|it| &it.id).collect::<Vec<_>>(), expected);
    }
}
