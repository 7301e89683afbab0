use aenv_dsl::{Condition, Health, Probe, Restart, Source};

use super::*;

#[test]
fn a_command_is_split_as_compose_splits_it() {
    for (written, words) in [
        (
            r#"sh -c "a; b" 'x\y' "" a\ b a#b"#,
            &["sh", "-c", "a; b", r"x\y", "", "a b", "a#b"][..],
        ),
        (
            r#"echo "a\b\"" a\nb $$HOME"#,
            &["echo", "ab\"", "a\nb", "$HOME"],
        ),
        (
            r#"[echo, "a b", 7, "$$(x)"]"#,
            &["echo", "a b", "7", "$(x)"],
        ),
        (r#""""#, &[]),
    ] {
        let read = services(&with_keys(&format!("command: {written}")));
        assert_eq!(command(&read[0]).cmd.as_ref().unwrap(), words);
        assert_eq!(command(&read[0]).entrypoint, None);
    }
    let loaded = with_keys("entrypoint: serve 2> log").load(GROUP);
    assert_says(
        &loaded.diagnostics.to_string(),
        &["warning", "ends before its `>`"],
    );
    let spec = loaded.spec.unwrap();
    assert_eq!(
        command(&spec.nodes[0].services()[0])
            .entrypoint
            .as_ref()
            .unwrap(),
        &["serve"]
    );
}

#[test]
fn services_wait_for_each_other() {
    let read = services(&compose(
        "
services:
  web:
    image: app
    restart: on-failure:3
    links: [cache:redis]
    depends_on:
      db: {condition: service_healthy}
      queue: {condition: service_healthy}
      seed: {condition: service_completed_successfully}
      debug: {condition: service_started, required: false}
  db:
    image: app
    restart: unless-stopped
    healthcheck: {test: pg_isready, interval: 1m30s, timeout: 500ms, retries: 4, start_period: 1.5s}
  queue: {image: app}
  seed: {image: app, healthcheck: {test: [CMD, never]}}
  cache: {image: app, healthcheck: {test: [NONE]}}
  debug: {image: app, profiles: [tools], privileged: true}
",
    ));
    assert_eq!(names(&read), ["web", "db", "queue", "seed", "cache"]);
    let after: Vec<_> = read[0]
        .after
        .iter()
        .map(|after| (after.service.as_str(), after.condition))
        .collect();
    let expected = [
        ("db", Condition::Ready),
        ("queue", Condition::Ready),
        ("seed", Condition::Completed),
        ("cache", Condition::Started),
    ];
    assert_eq!(after, expected);
    let health = Health {
        test: Some(["/bin/sh", "-c", "pg_isready"].map(String::from).into()),
        interval_ms: Some(90_000),
        timeout_ms: Some(500),
        retries: Some(4),
        start_period_ms: Some(1500),
    };
    let probes: Vec<_> = read
        .iter()
        .map(|service| service.build.ready.first().map(|ready| ready.probe.clone()))
        .collect();
    let of_image = Probe::Health(Health::default());
    assert_eq!(
        probes,
        [
            None,
            Some(Probe::Health(health)),
            Some(of_image),
            None,
            None
        ]
    );
    let restarts: Vec<_> = read[..3]
        .iter()
        .map(|service| service.build.starts[0].restart)
        .collect();
    assert_eq!(
        restarts,
        [
            Restart::OnFailure { most: Some(3) },
            Restart::Always,
            Restart::Never
        ]
    );
    assert_eq!(Vec::from_iter(&read[4].member.aliases), ["redis"]);
}

#[test]
fn profiles_and_x_default_choose_the_services_and_the_first() {
    let folder = compose(
        "services: {a: {image: app}, b: {image: app, profiles: [x]}, c: {image: app, x-default: true}}",
    );
    assert_eq!(names(&services(&folder)), ["c", "a"]);
    let spec = folder.spec(format!(r#"{GROUP} {{ arg COMPOSE_PROFILES="y,x"; }}"#));
    assert_eq!(names(spec.nodes[0].services()), ["c", "a", "b"]);
}

#[test]
fn networks_say_who_reaches_whom_and_who_gets_out() {
    let read = services(&compose(
        "
services:
  plain: {image: app, hostname: localhost, container_name: Box}
  both: {image: app, networks: [default, back]}
  inner: {image: app, hostname: inner, networks: {back: {aliases: [db.internal]}}}
  alone: {image: app, network_mode: none}
  bridged: {image: app, network_mode: bridge}
networks:
  back: {internal: true, driver: bridge}
",
    ));
    let members: Vec<_> = read.iter().map(|service| &service.member).collect();
    let reached = |from: usize| {
        Vec::from_iter((0..5).filter(|to| *to != from && members[from].reaches(members[*to])))
    };
    assert_eq!(
        [0, 1, 2, 3, 4].map(reached),
        [vec![1], vec![0, 2], vec![1], vec![], vec![]]
    );
    assert_eq!(
        Vec::from_iter(members.iter().map(|member| member.is_internal)),
        [false, false, true, true, false]
    );
    assert_eq!(
        Vec::from_iter(members.iter().flat_map(|member| &member.aliases)),
        ["box", "db.internal"]
    );
}

#[test]
fn a_user_a_folder_and_hosts_are_steps() {
    let read = services(&with_keys(
        "user: 1000:1000\nworking_dir: /$$x\nextra_hosts: ['a.test:192.0.2.7', 'b=[::1]', 'c:host-gateway']",
    ));
    let actions: Vec<_> = read[0]
        .build
        .steps
        .iter()
        .map(|step| &step.action)
        .collect();
    let [
        Action::User(user),
        Action::Workdir(Phrase::Plain(folder)),
        Action::Write { path, text },
    ] = actions[..]
    else {
        panic!("{actions:?}");
    };
    assert_eq!(
        (user.as_str(), folder.as_str(), path),
        ("1000:1000", "/$x", &"/etc/hosts".into())
    );
    assert_says(
        text,
        &[
            "127.0.0.1\tlocalhost\n",
            "192.0.2.7\ta.test\n::1\tb\n192.0.0.1\tc\n",
        ],
    );
}

#[test]
fn limits_are_the_machine() {
    for (keys, cpus, memory_mib) in [
        ("init: true", None, 2048),
        ("cpus: 0.5\nmem_limit: 0.5gb", Some(1), 512),
        ("cpus: 0\nmem_limit: 134217728", None, 128),
        (
            "deploy: {resources: {limits: {cpus: '2.5', memory: 3G}}}",
            Some(3),
            3072,
        ),
        ("shm_size: 4g", None, 8192),
        ("shm_size: 1gb\nmem_limit: 2g", None, 2048),
        ("mem_reservation: 3g", None, 3072),
    ] {
        let machine = services(&with_keys(keys))[0].machine;
        assert_eq!(
            (machine.cpus, machine.memory_mib),
            (cpus, Some(memory_mib)),
            "{keys}"
        );
    }
}

#[test]
fn an_image_that_a_service_builds_is_not_pulled() {
    let text = "
services:
  a: {image: ours, build: {context: app, dockerfile: docker/File, target: last, args: [V=1]}}
  b: {image: 'ours:latest'}
";
    let folder = compose(text).with("app/docker/File", "");
    let built = Source::Dockerfile {
        secrets: Vec::new(),
        dockerfile: folder.path("app/docker/File"),
        context: folder.path("app"),
        args: [("V".into(), "1".into())].into(),
        target: Some("last".into()),
    };
    assert_eq!(
        Vec::from_iter(services(&folder).into_iter().map(|service| service.source)),
        [built.clone(), built]
    );
}

#[test]
fn an_image_may_be_a_template_of_the_file() {
    let folder = compose(
        "services: {a: {image: py}, b: {image: py, command: serve}, c: {image: 'py:latest'}}",
    );
    let file = format!("{GROUP}\ntemplate \"py\" {{ from debian=\"bookworm\"; }}");
    let spec = folder.spec(&file);
    let read = spec.nodes[0].services().iter().map(|service| {
        let template = service
            .source
            .template()
            .map(|template| template.name.as_str());
        (
            template,
            service.build.starts.len(),
            service.machine.memory_mib,
        )
    });
    assert_eq!(
        Vec::from_iter(read),
        [
            (Some("py"), 0, None),
            (Some("py"), 1, None),
            (None, 1, Some(2048))
        ]
    );
    folder.write(
        "compose.yaml",
        "services: {a: {image: py, restart: always}}",
    );
    assert_says(
        &folder.errors(&file),
        &["`restart` is not supported for what a template starts"],
    );
}
