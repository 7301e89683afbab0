//! The images that a Dockerfile takes from registries, by `FROM` and `from=`. BuildKit reads all the rest.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::path::Path;

use aenv_dsl::Phrase;

use crate::{Error, Result};

const LONGEST: u64 = 4 << 20;

type Arguments = BTreeMap<String, String>;

pub(crate) async fn read(file: &Path) -> Result<String> {
    if tokio::fs::metadata(file).await?.len() > LONGEST {
        return Err(Error::invalid(
            "the Dockerfile is over 4 MiB: is it the right file?",
        ));
    }
    String::from_utf8(tokio::fs::read(file).await?)
        .map_err(|_| Error::invalid("the Dockerfile is not UTF-8 text: save it as that"))
}

/// The references that name no digest.
pub(crate) fn bases(text: &str, args: &Arguments) -> BTreeSet<String> {
    let mut references = images(text, args);
    references.retain(|reference| !reference.contains('@'));
    references
}

pub(crate) fn images(text: &str, args: &Arguments) -> BTreeSet<String> {
    mentions(text, args)
        .into_iter()
        .map(|(_, reference)| reference)
        .collect()
}

/// `exact` has `reference@digest` for each base, with spaces between. Every line keeps its number.
pub(crate) fn with_bases(text: &str, args: &Arguments, exact: &str) -> String {
    replace_images(text, args, |reference| {
        let is_it = |exact: &&str| exact.split('@').next() == Some(reference);
        exact.split(' ').find(is_it)
    })
}

pub(crate) fn replace_images<'a>(
    text: &str,
    args: &Arguments,
    replacement: impl Fn(&str) -> Option<&'a str>,
) -> String {
    let mut replaced = text.to_owned();
    for (range, reference) in mentions(text, args).into_iter().rev() {
        if let Some(replacement) = replacement(&reference) {
            replaced.replace_range(range, replacement);
        }
    }
    replaced
}

/// What BuildKit defines before the first line.
fn platform_arguments() -> Arguments {
    let architecture = match std::env::consts::ARCH {
        "aarch64" => "arm64",
        _ => "amd64",
    };
    let values = [
        ("PLATFORM", format!("linux/{architecture}")),
        ("OS", "linux".to_owned()),
        ("ARCH", architecture.to_owned()),
    ];
    let of_side = |side| {
        values
            .clone()
            .map(|(name, it)| (format!("{side}{name}"), it))
    };
    ["TARGET", "BUILD"].into_iter().flat_map(of_side).collect()
}

/// Each base, with where it is written.
fn mentions(text: &str, args: &Arguments) -> Vec<(Range<usize>, String)> {
    let unquoted = |word: &str| word.replace(['"', '\''], "");
    let mut variables = platform_arguments();
    let mut stages = BTreeSet::from(["scratch".to_owned()]);
    let mut found: Vec<(Range<usize>, String)> = Vec::new();
    let mut in_stage = false;
    for words in instructions(text) {
        let expand = |word: &str, known: &Arguments| {
            Phrase::parse(&unquoted(word)).expand(&|name| known.get(name).cloned())
        };
        let [(_, keyword), rest @ ..] = &words[..] else {
            continue;
        };
        let (flags, rest) = rest.split_at(
            rest.iter()
                .take_while(|(_, word)| word.starts_with("--"))
                .count(),
        );
        let mut mention = |start: usize, word: &str| {
            let reference = expand(word, &variables);
            let is_stage =
                stages.contains(&reference.to_lowercase()) || reference.parse::<u32>().is_ok();
            if !is_stage && !reference.is_empty() && !reference.contains('$') {
                found.push((start..start + word.len(), reference));
            }
        };
        match (keyword.to_ascii_uppercase().as_str(), rest) {
            ("FROM", [(start, image), alias @ ..]) => {
                mention(*start, image);
                stages.extend(alias.get(1).map(|(_, name)| name.to_lowercase()));
                in_stage = true;
            }
            ("COPY", _) => {
                for (start, flag) in flags {
                    if let Some(image) = flag.strip_prefix("--from=") {
                        mention(start + "--from=".len(), image);
                    }
                }
            }
            ("RUN", _) => {
                for (start, flag) in flags {
                    let options = flag.strip_prefix("--mount=").unwrap_or_default();
                    for image in options.split(',').filter_map(|it| it.strip_prefix("from=")) {
                        mention(start + image.as_ptr().addr() - flag.as_ptr().addr(), image);
                    }
                }
            }
            ("ARG", _) if !in_stage => {
                for (_, word) in rest {
                    let (name, default) = word
                        .split_once('=')
                        .map_or((*word, None), |(name, it)| (name, Some(it)));
                    let value = args
                        .get(name)
                        .cloned()
                        .or_else(|| default.map(|word| expand(word, &variables)));
                    variables.extend(value.map(|value| (name.to_owned(), value)));
                }
            }
            _ => {}
        }
    }
    // `--from=` may name a stage that comes later.
    found.retain(|(range, reference)| {
        !(text[..range.start].ends_with('=') && stages.contains(&reference.to_lowercase()))
    });
    found
}

/// The words of each instruction, with their offsets. Comments and the bodies of here-documents are left out.
fn instructions(text: &str) -> Vec<Vec<(usize, &str)>> {
    let mut directives = text
        .lines()
        .take_while(|line| line.trim_start_matches('\u{feff}').starts_with('#'));
    let has_backticks =
        directives.any(|line| line.to_lowercase().replace(' ', "").ends_with("#escape=`"));
    let escape = if has_backticks { '`' } else { '\\' };
    let mut instructions = Vec::new();
    let mut words: Vec<(usize, &str)> = Vec::new();
    let mut terminators: VecDeque<&str> = VecDeque::new();
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some(terminator) = terminators.front() {
            if *terminator == line {
                terminators.pop_front();
            }
            continue;
        }
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let continued = line.strip_suffix(escape);
        let offset = |word: &str| word.as_ptr().addr() - text.as_ptr().addr();
        words.extend(
            continued
                .unwrap_or(line)
                .split_whitespace()
                .map(|word| (offset(word), word)),
        );
        if continued.is_none() {
            terminators.extend(words.iter().filter_map(|&(_, word)| terminator(word)));
            instructions.push(std::mem::take(&mut words));
        }
    }
    instructions
}

/// Of the here-document that a word such as `<<-"EOF"` begins.
fn terminator(word: &str) -> Option<&str> {
    let name = word
        .trim_start_matches(|c: char| c.is_ascii_digit())
        .strip_prefix("<<")?;
    Some(name.trim_start_matches('-').trim_matches(['"', '\'']))
        .filter(|name| !name.is_empty() && !name.contains('<'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_images_of_registries_are_pinned() {
        let text = "ARG V=1 UNSET\nARG BASE=\"py:$V\"\n# FROM comment\nfrom --platform=linux/amd64 \\\n  ${BASE} as One\n\
                    RUN psql <<'SQL'\nFROM users\nSQL\nRUN echo \\\n FROM nowhere\nFROM one\nFROM scratch\n\
                    COPY --from=0 a b\nCOPY --chown=1 --from=uv:2 a b\nCOPY --from=later a b\nFROM a@sha256:00 AS later\n\
                    FROM tools:$TARGETOS\nRUN --mount=type=bind,from=kit,target=/k --mount=from=one,dst=/o true\n";
        let args = Arguments::from([("V".into(), "3".into())]);
        assert_eq!(
            Vec::from_iter(bases(text, &args)),
            ["kit", "py:3", "tools:linux", "uv:2"]
        );
        assert!(images(text, &args).contains("a@sha256:00"));
        let expected = text
            .replace("${BASE}", "py:3@one")
            .replace("uv:2", "uv:2@two");
        assert_eq!(with_bases(text, &args, "py:3@one uv:2@two"), expected);
    }
}
