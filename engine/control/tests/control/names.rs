use std::sync::atomic::{AtomicUsize, Ordering};

use aenv_model::{Machine};
use async_trait::async_trait;
use futures::future::join_all;

use super::*;

struct CountingBuilder {
    control: Control,
    node: Arc<FakeNode>,
    builds: AtomicUsize,
}

impl CountingBuilder {
    fn install(rig: &Rig) -> Arc<Self> {
        let builder = Arc::new(Self { control: rig.control.clone(), node: rig.node.clone(), builds: 0.into() });
        rig.control.install_builder(builder.clone());
        builder
    }

    fn builds(&self) -> usize {
        self.builds.load(Ordering::SeqCst)
    }
}

#[async_trait]
impl Builder for CountingBuilder {
    fn is_builtin(&self, name: &str) -> bool {
        name == "base"
    }

    async fn build(&self, _: &str, _: &str, _: Option<Arc<Entry>>) -> Result<Held> {
        self.builds.fetch_add(1, Ordering::SeqCst);
        drop(self.node.gate.read().await);
        Ok(capture(&self.control, &self.node, Profile::default()))
    }

    async fn collect(&self) -> Result<()> {
        self.control.release(self.control.holders("step/")).await
    }
}

#[tokio::test]
async fn callers_share_one_lazy_build_which_outlives_them() {
    let rig = Rig::new().await;
    let builder = CountingBuilder::install(&rig);
    rig.control.define(PROJECT, vec![template("lazy", None)], false).await.unwrap();
    assert_eq!(builder.builds(), 0);
    let gate = rig.node.gate.write().await;
    tokio::select! {
        _ = join_all((0..8).map(|_| rig.control.resolve(PROJECT, "lazy"))) => unreachable!("the gate is shut"),
        () = eventually("a build", || builder.builds() > 0) => drop(gate),
    }
    eventually("its result", || rig.control.entry(PROJECT, "lazy").unwrap().definition.target.is_some()).await;
    rig.create("lazy").await;
    assert_eq!(builder.builds(), 1);

    for project in ["a", "b"] {
        rig.control.resolve(project, "base").await.unwrap();
    }
    assert_eq!(builder.builds(), 2);
    assert!(rig.control.resolve("a", "lazy").await.unwrap_err().message.contains("does not exist"));
}

#[tokio::test]
async fn a_pool_of_a_lazy_template_builds_it() {
    let rig = Rig::new().await;
    let builder = CountingBuilder::install(&rig);
    let spec = Some(PoolSpec { from: "lazy".into(), warm: 2, max: None });
    let pool = Definition { kind: Kind::Pool, pool: spec, ..template("pool", None) };
    rig.control.define(PROJECT, vec![template("lazy", None), pool], false).await.unwrap();
    rig.control.pool_filled(PROJECT, "pool").await.unwrap();
    assert_eq!((rig.status().ready, builder.builds()), (2, 1));
}

#[tokio::test]
async fn a_name_belongs_to_its_file() {
    let rig = Rig::new().await;
    rig.template("py", Profile::default()).await;
    let id = rig.control.entry(PROJECT, "py").unwrap().id.clone();
    let other = || vec![template("new", None), Definition { file: Some("other.kdl".into()), ..template("py", None) }];
    assert!(rig.control.define(PROJECT, other(), false).await.unwrap_err().message.contains("--adopt"));
    assert!(rig.control.entry(PROJECT, "new").is_none());
    assert_eq!(rig.control.delete_template(PROJECT, "py").await.unwrap_err().kind, ErrorKind::Conflict);
    rig.control.define("elsewhere", other(), false).await.unwrap();
    rig.control.define(PROJECT, other(), true).await.unwrap();
    assert_eq!(rig.control.entry(PROJECT, &id).unwrap().definition.file.as_deref(), Some("other.kdl"));
}

#[tokio::test]
async fn fifty_thousand_names_go_in_and_out_in_one_call() {
    let mut rig = Rig::new().await;
    let names: Vec<_> = (0..50_000).map(|row| format!("task-{row}")).collect();
    rig.control.define(PROJECT, names.iter().map(|name| template(name, None)).collect(), false).await.unwrap();
    assert_eq!(rig.control.remove(PROJECT, names[10..].to_vec()).await.unwrap(), 49_990);
    rig.restart().await;
    assert_eq!(rig.control.entries(PROJECT).iter().map(|entry| entry.name()).collect::<Vec<_>>(), names[..10]);
}

#[tokio::test]
async fn a_tag_serves_the_last_good_build() {
    let mut rig = Rig::new().await;
    let begin = async |control: &Control| {
        control.create_build(PROJECT, "app:v1", Vec::new(), Machine::default()).await.map(|(_, build)| build.id)
    };
    let serves = async |control: &Control, reference: &str| {
        control.resolve(PROJECT, reference).await.map(|held| held.target.snapshot)
    };
    let first = begin(&rig.control).await.unwrap();
    assert!(rig.control.entry(PROJECT, "app").unwrap().tags().contains_key("v1"));
    assert!(serves(&rig.control, &format!("app:{first}")).await.unwrap_err().message.contains("does not exist"));
    assert_eq!(begin(&rig.control).await.unwrap_err().kind, ErrorKind::Conflict);
    let good = rig.capture(Profile::default());
    rig.control.finish_build(PROJECT, "app", &first, Ok(good.target.clone())).await.unwrap();

    let cut_short = begin(&rig.control).await.unwrap();
    rig.control.start_build(PROJECT, "app", &cut_short).await.unwrap();
    rig.restart().await;
    assert_eq!(rig.control.entry(PROJECT, "app").unwrap().build(&cut_short).unwrap().status, BuildStatus::Error);
    assert_eq!(serves(&rig.control, "team/app:v1").await.unwrap(), good.target.snapshot);

    let (third, better) = (begin(&rig.control).await.unwrap(), rig.capture(Profile::default()));
    rig.control.finish_build(PROJECT, "app", &third, Ok(better.target.clone())).await.unwrap();
    assert_eq!(serves(&rig.control, "app:v1").await.unwrap(), better.target.snapshot);
    assert_eq!(serves(&rig.control, &format!("app:{first}")).await.unwrap(), good.target.snapshot);
    assert_eq!(rig.control.gc().await.unwrap(), Collected { deleted: 1, kept: 1 });

    rig.control.delete_template(PROJECT, "app:v1").await.unwrap();
    assert_eq!(rig.control.delete_template(PROJECT, "app").await.unwrap_err().kind, ErrorKind::NotFound);
}

#[tokio::test]
async fn a_snapshot_outlives_its_sandbox_its_template_and_collection() {
    let mut rig = Rig::new().await;
    let base = rig.template("py", Profile::default()).await;
    let step = rig.capture(Profile::default()).lease;
    rig.control.hold("step/1", &step).await.unwrap();
    let sandbox = rig.create("py").await;
    let (entry, _) = rig.control.snapshot(PROJECT, &sandbox.id, None, true).await.unwrap();
    rig.control.kill(PROJECT, &sandbox.id).await.unwrap();
    rig.control.remove(PROJECT, vec!["py".into()]).await.unwrap();

    rig.restart().await;
    assert_eq!(rig.control.held("step/1").unwrap().id(), step.id());
    CountingBuilder::install(&rig);
    assert_eq!(rig.control.gc().await.unwrap().kept, 1);
    assert!(!rig.node.has_snapshot(&base) && !rig.node.has_snapshot(step.id()));
    rig.create(&format!("{}:default", entry.id)).await;
}
