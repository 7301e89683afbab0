use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;

use super::*;

/// Answers control's requests for builds, and gives a count of them.
fn build_on_request(rig: &mut Rig) -> impl Fn() -> usize + use<> {
    let mut requests = rig.builds.take().unwrap();
    let control = rig.control.clone();
    let node = rig.node.clone();
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    tokio::spawn(async move {
        while let Some(request) = requests.recv().await {
            counted.fetch_add(1, Ordering::SeqCst);
            drop(node.gate.read().await);
            let _ = request
                .built
                .send(Ok(capture(&control, &node, Profile::default())));
        }
    });
    move || count.load(Ordering::SeqCst)
}

#[tokio::test]
async fn callers_share_one_lazy_build_which_outlives_them() {
    let mut rig = Rig::new().await;
    let builds = build_on_request(&mut rig);
    rig.control
        .pools
        .define(&PROJECT, vec![template("lazy", None)], false)
        .await
        .unwrap();
    assert_eq!(builds(), 0);
    let gate = rig.node.gate.write().await;
    tokio::select! {
        _ = join_all((0..8).map(|_| rig.control.names.resolve(&PROJECT, "lazy"))) => unreachable!("the gate is shut"),
        () = eventually("a build", || builds() > 0) => drop(gate),
    }
    eventually("its result", || {
        rig.control
            .names
            .get(&PROJECT, "lazy")
            .unwrap()
            .declared_target()
            .is_some()
    })
    .await;
    rig.create("lazy").await;
    assert_eq!(builds(), 1);

    for project in [&*PROJECT, &*OTHER] {
        rig.control.names.resolve(project, "base").await.unwrap();
    }
    assert_eq!(builds(), 2);
    assert!(
        rig.control
            .names
            .resolve(&OTHER, "lazy")
            .await
            .unwrap_err()
            .message
            .contains("does not exist")
    );
}

#[tokio::test]
async fn a_pool_of_a_lazy_template_builds_it() {
    let mut rig = Rig::new().await;
    let builds = build_on_request(&mut rig);
    let pool = pool_of("lazy", None, 2, None);
    rig.control
        .pools
        .define(&PROJECT, vec![template("lazy", None), pool], false)
        .await
        .unwrap();
    rig.control.pools.filled(&PROJECT, "pool").await.unwrap();
    assert_eq!((rig.status().ready, builds()), (2, 1));
}

#[tokio::test]
async fn a_name_belongs_to_its_file() {
    let rig = Rig::new().await;
    rig.template("py", Profile::default()).await;
    let id = rig.control.names.get(&PROJECT, "py").unwrap().id.clone();
    let other = || {
        vec![
            template("new", None),
            (
                Definition {
                    file: Some("other.kdl".into()),
                    ..template("py", None).0
                },
                None,
            ),
        ]
    };
    assert!(
        rig.control
            .pools
            .define(&PROJECT, other(), false)
            .await
            .unwrap_err()
            .message
            .contains("--adopt")
    );
    assert!(rig.control.names.get(&PROJECT, "new").is_none());
    assert_eq!(
        rig.control
            .names
            .delete_template(&PROJECT, "py")
            .await
            .unwrap_err()
            .kind,
        ErrorKind::Conflict
    );
    rig.control
        .pools
        .define(&OTHER, other(), false)
        .await
        .unwrap();
    rig.control
        .pools
        .define(&PROJECT, other(), true)
        .await
        .unwrap();
    assert_eq!(
        rig.control
            .names
            .get(&PROJECT, &id)
            .unwrap()
            .definition
            .file
            .as_deref(),
        Some("other.kdl")
    );
}

#[tokio::test]
async fn fifty_thousand_names_go_in_and_out_in_one_call() {
    let mut rig = Rig::new().await;
    let names: Vec<_> = (0..50_000).map(|row| format!("task-{row}")).collect();
    rig.control
        .pools
        .define(
            &PROJECT,
            names.iter().map(|name| template(name, None)).collect(),
            false,
        )
        .await
        .unwrap();
    assert_eq!(
        rig.control
            .names
            .remove(&PROJECT, names[10..].to_vec())
            .await
            .unwrap(),
        49_990
    );
    rig.restart().await;
    assert_eq!(
        rig.control
            .names
            .list(&PROJECT)
            .iter()
            .map(|entry| entry.name())
            .collect::<Vec<_>>(),
        names[..10]
    );
}

#[tokio::test]
async fn a_tag_serves_the_last_good_build() {
    let mut rig = Rig::new().await;
    let begin = async |control: &Control| {
        control
            .names
            .create_build(&PROJECT, "app:v1", Vec::new(), Machine::default())
            .await
            .map(|(_, build)| build.id)
    };
    let serves = async |control: &Control, reference: &str| {
        control
            .names
            .resolve(&PROJECT, reference)
            .await
            .map(|held| held.target.snapshot)
    };
    let first = begin(&rig.control).await.unwrap();
    assert!(
        rig.control
            .names
            .get(&PROJECT, "app")
            .unwrap()
            .tags()
            .contains_key("v1")
    );
    assert!(
        serves(&rig.control, &format!("app:{first}"))
            .await
            .unwrap_err()
            .message
            .contains("does not exist")
    );
    assert_eq!(
        begin(&rig.control).await.unwrap_err().kind,
        ErrorKind::Conflict
    );
    let good = rig.capture(Profile::default());
    rig.control
        .names
        .finish_build(&PROJECT, "app", &first, Ok(good.target.clone()))
        .await
        .unwrap();

    let cut_short = begin(&rig.control).await.unwrap();
    rig.control
        .names
        .start_build(&PROJECT, "app", &cut_short)
        .await
        .unwrap();
    rig.restart().await;
    assert_eq!(
        rig.control
            .names
            .get(&PROJECT, "app")
            .unwrap()
            .version(&cut_short)
            .unwrap()
            .status,
        BuildStatus::Error
    );
    assert_eq!(
        serves(&rig.control, "team/app:v1").await.unwrap(),
        good.target.snapshot
    );

    let third = begin(&rig.control).await.unwrap();
    let better = rig.capture(Profile::default());
    rig.control
        .names
        .finish_build(&PROJECT, "app", &third, Ok(better.target.clone()))
        .await
        .unwrap();
    assert_eq!(
        serves(&rig.control, "app:v1").await.unwrap(),
        better.target.snapshot
    );
    assert_eq!(
        serves(&rig.control, &format!("app:{first}")).await.unwrap(),
        good.target.snapshot
    );
    assert_eq!(
        collect(&rig.control).await.unwrap(),
        Collected {
            deleted: 1,
            kept: 1
        }
    );

    rig.control
        .names
        .delete_template(&PROJECT, "app:v1")
        .await
        .unwrap();
    assert_eq!(
        rig.control
            .names
            .delete_template(&PROJECT, "app")
            .await
            .unwrap_err()
            .kind,
        ErrorKind::NotFound
    );
}

#[tokio::test]
async fn a_snapshot_outlives_its_sandbox_its_template_and_collection() {
    let mut rig = Rig::new().await;
    let base = rig.template("py", Profile::default()).await;
    let step = rig.capture(Profile::default()).reference;
    let holder = Holder::Step {
        project: PROJECT.clone(),
        key: "1".into(),
    };
    rig.control
        .snapshots
        .hold(holder.clone(), step.clone())
        .await
        .unwrap();
    let sandbox = rig.create("py").await;
    let (entry, _) = rig
        .control
        .sandboxes
        .snapshot(&PROJECT, &sandbox.id, None, true)
        .await
        .unwrap();
    rig.control
        .sandboxes
        .kill(&PROJECT, &sandbox.id)
        .await
        .unwrap();
    rig.control
        .names
        .remove(&PROJECT, vec!["py".into()])
        .await
        .unwrap();

    rig.restart().await;
    assert_eq!(
        rig.control.snapshots.held_by(&holder).unwrap().id(),
        step.id()
    );
    assert_eq!(collect(&rig.control).await.unwrap().kept, 1);
    assert!(!rig.node.has_snapshot(&base) && !rig.node.has_snapshot(step.id()));
    rig.create(&format!("{}:default", entry.id)).await;
}
