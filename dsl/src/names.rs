//! What a name may be, and which name a typo meant.

use crate::limits;

/// Templates that every server has.
pub const BUILT_IN_TEMPLATES: [&str; 2] = ["base", "code-interpreter-v1"];

/// Names appear in URLs, file names and shells, so they hold nothing that any of those would read as syntax.
pub fn check_name(name: &str) -> Result<(), String> {
    let problem = if name.is_empty() {
        "it is empty".to_owned()
    } else if let Some(odd) = name
        .chars()
        .find(|c| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '_' | '.'))
    {
        format!("it holds {odd:?}, and a name has only letters, digits, `-`, `_` and `.`")
    } else if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        "a name starts with a letter or a digit".to_owned()
    } else if name.len() > limits::NAME_LENGTH {
        format!(
            "it has {} characters, and the limit is {}",
            name.len(),
            limits::NAME_LENGTH
        )
    } else {
        return Ok(());
    };
    Err(format!("{} is not a valid name: {problem}", quote(name)))
}

/// The candidate that `word` is most likely a misspelling of.
pub fn suggest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let allowed = (word.len() / 3).clamp(1, 3);
    candidates
        .into_iter()
        .filter(|candidate| {
            candidate.len().abs_diff(word.len()) <= allowed && word.len() <= limits::NAME_LENGTH
        })
        .map(|candidate| {
            (
                strsim::osa_distance(&word, &candidate.to_lowercase()),
                candidate,
            )
        })
        .filter(|(distance, _)| *distance <= allowed && *distance < word.len())
        .min()
        .map(|(_, candidate)| candidate)
}

/// Users' text for a message: in quotes, on one line, without control characters, and short.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}", format!("{}…", &text[..end])),
        None => format!("{text:?}"),
    }
}

/// As [`quote`], for a word of the language.
pub(crate) fn code(text: &str) -> String {
    let shown: String = text
        .chars()
        .take(80)
        .map(|c| if c.is_control() { '�' } else { c })
        .collect();
    format!("`{shown}`")
}

/// "`a`, `b` and `c`", cut short if there are many.
pub(crate) fn list<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let mut words: Vec<String> = words.into_iter().take(31).map(code).collect();
    if words.len() > 30 {
        words[30] = "more".to_owned();
    }
    match words.split_last() {
        None => "none".to_owned(),
        Some((last, [])) => last.clone(),
        Some((last, rest)) => format!("{} and {last}", rest.join(", ")),
    }
}

/// "did you mean", or else the choices after `intro`.
pub(crate) fn suggest_or_list<'a>(
    word: &str,
    choices: impl IntoIterator<Item = &'a str> + Clone,
    intro: &str,
) -> String {
    match suggest(word, choices.clone()) {
        Some(meant) => format!("did you mean {}?", code(meant)),
        None => format!("{intro} {}", list(choices)),
    }
}
