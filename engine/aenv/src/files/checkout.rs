//! Where Git has a file, so that the server knows it in any clone.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use aenv_graph::wire::Checkout;

/// Absent without Git, and for a file that it does not track.
pub fn of(file: &Path) -> Option<Checkout> {
    let git = |arguments: &[&str], name: Option<&OsStr>| {
        let mut command = Command::new("git");
        // These would point it at the repository of a hook that runs aenv.
        command
            .env_remove("GIT_DIR")
            .env_remove("GIT_WORK_TREE")
            .env_remove("GIT_INDEX_FILE");
        command.current_dir(file.parent()?).args([
            "--literal-pathspecs",
            "-c",
            "core.fsmonitor=false",
        ]);
        let output = command
            .args(arguments)
            .args(name)
            .stdin(Stdio::null())
            .output()
            .ok()?;
        let text = String::from_utf8(output.stdout).ok()?;
        Some(text.trim_end().to_owned()).filter(|text| output.status.success() && !text.is_empty())
    };
    let path = git(&["ls-files", "--full-name", "--"], file.file_name())?;
    // A repository without an origin is the origin of its own clones.
    let address = git(&["config", "--get", "remote.origin.url"], None).or_else(|| {
        git(
            &["rev-parse", "--path-format=absolute", "--git-common-dir"],
            None,
        )
    })?;
    Some(Checkout {
        repository: repository(&address),
        path,
    })
}

/// One spelling for every way to reach it, and never a password.
fn repository(address: &str) -> String {
    let (scheme, rest) = address.split_once("://").unwrap_or(("", address));
    let rest = rest
        .trim_end_matches('/')
        .trim_end_matches(".git")
        .trim_end_matches(['/', '.']);
    if rest.starts_with(['/', '.']) {
        return rest.to_owned();
    }
    let rest = rest
        .rsplit_once('@')
        .map_or(rest, |(_, after_login)| after_login);
    let (host, path) = rest
        .split_once(if scheme.is_empty() { ':' } else { '/' })
        .unwrap_or((rest, ""));
    let host = host.split(':').next().unwrap_or_default();
    format!("{}/{}", host.to_lowercase(), path.trim_start_matches('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_of_a_repository_gives_one_name_without_the_login() {
        for address in [
            "git@example.com:team/envs.git",
            "ssh://git@Example.com:2222/team/envs",
            "https://ci:to/ken@example.com/team/envs.git/",
        ] {
            assert_eq!(repository(address), "example.com/team/envs");
        }
        assert_eq!(
            ["/srv/envs/.git", "file:///srv/envs", "/srv/envs/."].map(repository),
            ["/srv/envs"; 3]
        );
    }
}
