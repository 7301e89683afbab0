//! Parsers for the values of flags.

/// `KEY=VALUE`
pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("expected KEY=VALUE".to_owned()),
    }
}

pub fn name(text: &str) -> Result<String, String> {
    aenv_dsl::check_name(text).map(|()| text.to_owned())
}

pub fn sandbox_id(text: &str) -> Result<String, String> {
    text.parse::<aenv_node_api::SandboxId>()
        .map(String::from)
        .map_err(|error| error.message)
}
