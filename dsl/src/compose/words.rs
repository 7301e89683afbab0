//! A `command` or an `entrypoint` that is one string, split as Compose splits it. That is not quite as a shell does:
//! `#` begins no comment, `\n` is a line break, and the first operator ends the command.

pub(super) struct Words {
    pub words: Vec<String>,
    /// The operator from which the text was dropped.
    pub cut_at: Option<char>,
}

pub(super) fn split(text: &str) -> Result<Words, &'static str> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut cut_at = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None | Some('"'), '\\') => {
                let escaped = match characters.next().ok_or("it ends in a `\\`")? {
                    'n' => '\n',
                    't' => '\t',
                    other => other,
                };
                word.get_or_insert_default().push(escaped);
            }
            (Some(open), _) if open == character => quote = None,
            (None, '"' | '\'') => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (None, ' ' | '\t' | '\r' | '\n') => words.extend(word.take()),
            (None, '(' | ')' | '`') => return Err("it has a bracket or a backtick outside quotes"),
            (None, ';' | '&' | '|' | '<' | '>') => {
                // The `2` of `2>file` belongs to the operator.
                word.take_if(|word| {
                    character == '>' && word.starts_with(|c: char| c.is_ascii_digit())
                });
                cut_at = Some(character);
                break;
            }
            _ => word.get_or_insert_default().push(character),
        }
    }
    if quote.is_some() {
        return Err("a quote is never closed");
    }
    words.extend(word);
    Ok(Words { words, cut_at })
}
