//! Telling an image from a name, where either may be given.

use aenv_model::Project;

use crate::image_reference::{check, is_host};
use crate::names::quote;

const DOCKER_HUB: &str = "docker.io";
const LOCAL_SCHEMES: [&str; 3] = ["oci", "oci-archive", "docker-archive"];

/// The image that `text` stands for, spelled in full, unless it is a name. `is_name` says which names exist.
pub fn image_instead_of_name(
    text: &str,
    project: &Project,
    is_name: impl Fn(&str) -> bool,
) -> Result<Option<String>, String> {
    if text.starts_with("docker://") || text.contains('@') {
        return full_image_reference(text).map(Some);
    }
    let (first, rest) = text.split_once('/').unwrap_or(("", text));
    let has_registry = first == "localhost" || is_host(first);
    let (name, tag) = rest.split_once(':').unzip();
    let has_shape_of_name = !first.contains(':') && !rest.contains('/');
    let is_ours = match first {
        "" => name.is_some_and(is_name),
        _ => Project::stored(first).owner() == project.owner(),
    };
    if has_shape_of_name && (is_ours || tag.is_some_and(is_only_for_names)) {
        return Ok(None);
    }
    let is_image = has_registry || is_local(text) || (tag.is_some() && check(text).is_ok());
    is_image.then(|| full_image_reference(text)).transpose()
}

/// The one spelling of a reference: `host/path:tag`, or `host/path@digest`.
pub fn full_image_reference(text: &str) -> Result<String, String> {
    if is_local(text) {
        return Err(format!(
            "{} is an image on disk, which the server does not read: make a template of it with `aenv pull`",
            quote(text)
        ));
    }
    let reference = text.strip_prefix("docker://").unwrap_or(text);
    check(reference).map_err(|why| format!("{} is not an image reference: {why}", quote(text)))?;
    let (host, rest) = reference
        .split_once('/')
        .filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost")
        .unwrap_or((DOCKER_HUB, reference));
    let host = host.to_ascii_lowercase();
    let host = match host.as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        other => other,
    };
    let path = rest.split([':', '@']).next().unwrap_or(rest);
    let library = if host == DOCKER_HUB && !path.contains('/') {
        "library/"
    } else {
        ""
    };
    // Beside a digest, a tag means nothing.
    let version = match rest.find('@').or(rest.find(':')) {
        Some(start) => &rest[start..],
        None => ":latest",
    };
    Ok(format!("{host}/{library}{path}{version}"))
}

fn is_local(text: &str) -> bool {
    text.split_once(':')
        .is_some_and(|(scheme, _)| LOCAL_SCHEMES.contains(&scheme))
}

/// The default tag or a build's id. The id of a snapshot has one, and must not go to a registry once that is deleted.
fn is_only_for_names(tag: &str) -> bool {
    let is_hex = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_uuid = tag.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && tag.split('-').all(is_hex);
    tag == "default" || is_uuid
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(text: &str) -> Result<Option<String>, String> {
        image_instead_of_name(text, &Project::stored("team"), |name| name == "py")
    }

    #[test]
    fn what_may_be_a_name_is_never_an_image() {
        for text in [
            "",
            "pyy",
            "py:3",
            "team/gone:v1",
            "team.dev/gone",
            "other/name",
            "other/name:default",
            "other.dev/name:default",
            "gone:default",
            "gone:0a1b2c3d-0000-4000-8000-00000000abcd",
            "Gone:v1",
            "../x",
            "a:b:c",
        ] {
            assert_eq!(image(text), Ok(None), "{text}");
        }
    }

    #[test]
    fn an_image_has_one_spelling() {
        let digest = format!("sha256:{}", "0".repeat(64));
        for (text, full) in [
            ("python:3", "docker.io/library/python:3"),
            ("library/python:3", "docker.io/library/python:3"),
            ("index.docker.io/py:3", "docker.io/library/py:3"),
            ("docker://py", "docker.io/library/py:latest"),
            ("org/task:1", "docker.io/org/task:1"),
            ("GHCR.io/org/task", "ghcr.io/org/task:latest"),
            ("localhost/task", "localhost/task:latest"),
            ("host:5000/task:default", "host:5000/task:default"),
            (
                &format!("host:5000/task:1@{digest}"),
                &format!("host:5000/task@{digest}"),
            ),
        ] {
            assert_eq!(image(text), Ok(Some(full.to_owned())), "{text}");
            assert_eq!(image(full), Ok(Some(full.to_owned())), "{full}");
        }
    }

    #[test]
    fn a_path_or_a_malformed_reference_is_refused() {
        for (text, complaint) in [
            ("oci:layout", "aenv pull"),
            ("oci-archive:/srv/image.tar", "aenv pull"),
            ("ghcr.io/Org/task:1", "lower case"),
            ("py@sha256:00", "64 hex digits"),
        ] {
            assert!(image(text).unwrap_err().contains(complaint), "{text}");
        }
    }
}
