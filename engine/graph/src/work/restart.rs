//! Compose's `restart`, as a loop in the guest, which is captured and forked with the program.

use aenv_dsl::Restart;
use aenv_wire::init::Defaults;

/// Its arguments are the exit status that ends it, the most restarts, and the program. The first two may be `none`.
const LOOP: &str = r#"last=$1 most=$2 restarts=0; shift 2
command -v "$1" >/dev/null || exec "$@"
while :; do
    (exec "$@"); status=$?
    if [ "$status" = "$last" ] || [ "$restarts" = "$most" ]; then exit "$status"; fi
    restarts=$((restarts + 1))
    echo "exited with $status, restarting" >&2
    sleep 1 || exit "$status"
done"#;

pub(super) fn wrap(argv: Vec<String>, restart: Restart, defaults: &Defaults) -> Vec<String> {
    let (last, most) = match restart {
        Restart::Never => return argv,
        Restart::Always => ("none", None),
        Restart::OnFailure { most } => ("0", most),
    };
    let most = most.map_or_else(|| "none".to_owned(), |most| most.to_string());
    let mut wrapped = Vec::from(["/bin/sh", "-c", LOOP, "restart", last, &most].map(str::to_owned));
    // A shell may drop a variable such as `discovery.type`, and would change one that has the name of its own.
    let is_at_risk = |name: &str| {
        ["last", "most", "restarts", "status"].contains(&name)
            || name.starts_with(|c: char| c.is_ascii_digit())
            || name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_')
    };
    let at_risk = defaults.env.iter().filter(|(name, _)| is_at_risk(name));
    let assignments: Vec<_> = at_risk
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    if !assignments.is_empty() {
        wrapped.extend(["env", "--"].map(str::to_owned));
        wrapped.extend(assignments);
    }
    wrapped.extend(argv);
    wrapped
}
