//! The grammar of a registry reference: `[host[:port]/]path[:tag][@digest]`.
//!
//! The server parses references with `oci-spec`, whose regular expression is too slow for every row of a large dataset.
//! A test holds the two to the same answers.

const LONGEST_PATH: usize = 255;
const LONGEST_TAG: usize = 128;

/// Says what is wrong, if anything.
pub(crate) fn check(reference: &str) -> Result<(), &'static str> {
    let (named, digest) = split(reference, reference.find('@'));
    let (name, tag) = split(
        named,
        named
            .rfind(':')
            .filter(|colon| !named[*colon..].contains('/')),
    );
    let path = name
        .split_once('/')
        .filter(|(first, _)| is_host(first))
        .map_or(name, |(_, path)| path);
    if path.contains(|c: char| c.is_ascii_uppercase()) {
        Err("a repository's name is in lower case")
    } else if !path.split('/').all(is_component) {
        Err("a repository's name has letters and digits, with `/`, `.`, `_` or `-` between them")
    } else if path.len() > LONGEST_PATH {
        Err("a repository's name has at most 255 characters")
    } else if !tag.is_none_or(is_tag) {
        Err(
            "a tag has at most 128 letters, digits, `_`, `.` and `-`, and starts with neither of the last two",
        )
    } else if !digest.is_none_or(is_digest) {
        Err("a digest is `sha256:` and 64 hex digits in lower case")
    } else {
        Ok(())
    }
}

fn split(text: &str, separator: Option<usize>) -> (&str, Option<&str>) {
    separator.map_or((text, None), |at| (&text[..at], Some(&text[at + 1..])))
}

/// Without a dot or a port, the first part is a user of Docker Hub.
pub(crate) fn is_host(text: &str) -> bool {
    let (host, port) = split(text, text.find(':'));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let is_port =
        |port: &str| port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse::<u16>().is_ok();
    text.contains(['.', ':']) && host.split('.').all(is_label) && port.is_none_or(is_port)
}

fn is_component(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator =
        |text: &str| matches!(text, "." | "_" | "__") || text.chars().all(|c| c == '-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_separator)
}

fn is_tag(tag: &str) -> bool {
    (1..=LONGEST_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_digest(digest: &str) -> bool {
    let is_hex = |digits: &str| {
        digits.len() == 64 && digits.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'))
    };
    digest.strip_prefix("sha256:").is_some_and(is_hex)
}

#[cfg(test)]
mod tests {
    use oci_spec::distribution::Reference;

    use super::*;

    #[test]
    fn it_agrees_with_the_servers_parser_on_every_short_reference() {
        let pieces = ["a", "B", "7", ".", "_", "-", "/", ":"];
        let mut references = vec![String::new()];
        let mut accepted = 0;
        for _ in 0..5 {
            references = references
                .iter()
                .flat_map(|start| pieces.map(|piece| format!("{start}{piece}")))
                .collect();
            for reference in &references {
                // No registry has a repository in upper case, though the parser lets one by.
                let theirs = reference
                    .parse::<Reference>()
                    .is_ok_and(|parsed| !parsed.repository().contains('B'));
                assert_eq!(check(reference).is_ok(), theirs, "{reference}");
                accepted += usize::from(theirs);
            }
        }
        assert!(accepted > 100);
        assert_eq!(
            check(&format!(
                "Host.example:5000/a/b:V1@sha256:{}",
                "0".repeat(64)
            )),
            Ok(())
        );
        assert!(check("a@sha256:00").is_err());
    }
}
