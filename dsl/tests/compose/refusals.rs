use super::*;

#[test]
fn every_error_is_reported_in_one_pass_at_its_line() {
    let text = "\
services:
  a:
    image: app # naïve
    privileged: true
    enviroment: {A: b}
    mem_limit: lots
    depends_on: [c]
  b:
    image: app
    network_mode: service:a
networks:
  n: {external: true}
";
    let folder = compose(text);
    let diagnostics = folder.load(GROUP).diagnostics;
    let found = diagnostics.0.iter().map(|error| {
        assert_eq!(error.path().unwrap(), folder.path("compose.yaml"));
        assert!(!error.advice().is_empty(), "{}", error.message());
        (error.position().unwrap(), error.message())
    });
    let expected = [
        ((4, 5), "`privileged` is not supported"),
        ((5, 5), "a service has no key `enviroment`"),
        ((6, 16), "`mem_limit` cannot be \"lots\""),
        ((7, 18), "the group has no service \"c\""),
        ((10, 19), "`network_mode: service:a` is not supported"),
        ((12, 7), "`external` is not supported"),
    ];
    assert_eq!(Vec::from_iter(found), expected);
    assert_says(&diagnostics.to_string(), &["did you mean `environment`?"]);
}

#[test]
fn what_would_behave_differently_is_refused_by_name() {
    for (keys, error) in [
        ("cap_add: [SYS_PTRACE]", "`cap_add` is not supported"),
        ("read_only: true", "`read_only` is not supported"),
        ("extends: {service: b}", "`extends` is not supported"),
        ("network_mode: host", "`network_mode: host`"),
        ("runtime: nvidia", "`runtime: nvidia`"),
        ("platform: linux/s390x", "`platform: linux/s390x`"),
        ("deploy: {replicas: 2}", "`replicas: 2`"),
        (
            "deploy: {resources: {reservations: {devices: [{count: 1}]}}}",
            "`devices` is not supported",
        ),
        (
            "networks: {default: {ipv4_address: 10.0.0.2}}",
            "`ipv4_address` is not supported",
        ),
        ("networks: [absent]", "declares no network \"absent\""),
        (
            "build: {dockerfile_inline: FROM app}",
            "`dockerfile_inline` is not supported",
        ),
        ("build: https://example.com/app.git", "a remote `context`"),
        ("build: .", "Dockerfile: it does not exist"),
        ("shm_size: 1g\nmem_limit: 1g", "raise the limit to 2048m"),
        ("healthcheck: {test: [curl, localhost]}", "names no command"),
        ("command: echo 'a", "a quote is never closed"),
        ("user: --help", "`user` cannot be"),
        ("extra_hosts: [\"a\\nb:192.0.2.1\"]", "cannot give"),
        ("depends_on: [a]", "wait for each other"),
    ] {
        assert_says(&with_keys(keys).errors(GROUP), &[error]);
    }
}

#[test]
fn a_wait_that_could_never_end_is_refused() {
    for (condition, keys, error) in [
        (
            "service_healthy",
            "healthcheck: {disable: true}",
            "never healthy",
        ),
        (
            "service_completed_successfully",
            "restart: always",
            "never completes",
        ),
        (
            "service_started",
            "profiles: [off]",
            "in a profile that is off",
        ),
    ] {
        let text = format!(
            "services: {{a: {{image: app, depends_on: {{b: {{condition: {condition}}}}}}}, b: {{image: app, {keys}}}}}"
        );
        assert_says(&compose(text).errors(GROUP), &[error]);
    }
}

#[test]
fn what_changes_nothing_is_accepted() {
    let keys = "init: true\ntty: true\nports: ['80:80']\nlabels: [a]\nx-mine: 1\nrestart: 'no'\nprivileged: false\ncap_add: []\nruntime: runc";
    let folder = with_keys(keys);
    assert!(folder.load(GROUP).diagnostics.0.is_empty());
    assert_eq!(
        support::meaning(&folder.spec(GROUP)),
        support::meaning(&with_keys("").spec(GROUP))
    );
}
