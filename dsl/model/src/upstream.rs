//! A server that a sandbox calls through its host, which adds the secrets.

use serde::{Deserialize, Serialize};

/// It holds the names of secrets, and never their values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upstream {
    pub name: String,
    pub url: String,
    /// A variable that gives its address in the sandbox, beside the usual one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<Header>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub name: String,
    /// The value, or what comes before the secret and a space.
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

impl Upstream {
    /// On a sandbox's gateway.
    pub const PORT: u16 = 984;
    pub const MOST_HEADERS: usize = 32;
    const LONGEST_TEXT: usize = 2048;

    /// The variables that give its address in a sandbox.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let usual = self.name.to_ascii_uppercase().replace('-', "_");
        let address = format!("http://192.0.0.1:{}/{}", Self::PORT, self.name);
        let names = [format!("AENV_UPSTREAM_{usual}")].into_iter();
        names
            .chain(self.env.clone())
            .map(move |name| (name, address.clone()))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        self.headers.iter().filter_map(|it| it.secret.as_ref())
    }

    /// The error says how to write it instead.
    pub fn check(&self) -> Result<(), String> {
        let is_word = |text: &str, others: &[u8]| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || others.contains(&byte);
            (1..=128).contains(&text.len()) && text.bytes().all(is_allowed)
        };
        if !is_word(&self.name, b"-") || self.name.bytes().any(|it| it.is_ascii_uppercase()) {
            return Err("an upstream's name has lower-case letters, digits and `-`".into());
        }
        if self.env.as_ref().is_some_and(|name| !is_word(name, b"_")) {
            return Err("`env=` is the name of a variable, such as \"OPENAI_BASE_URL\"".into());
        }
        if self.headers.len() > Self::MOST_HEADERS {
            return Err(format!(
                "an upstream has at most {} headers",
                Self::MOST_HEADERS
            ));
        }
        for Header { name, text, .. } in &self.headers {
            let is_plain = text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
            if !is_word(name, b"-_") || !is_plain || text.len() > Self::LONGEST_TEXT {
                return Err(format!(
                    "{name:.100?} is not a header's name with a short line of ASCII"
                ));
            }
        }
        self.check_url()
    }

    fn check_url(&self) -> Result<(), String> {
        let rest = ["https://", "http://"]
            .iter()
            .find_map(|it| self.url.strip_prefix(it));
        let authority = rest
            .and_then(|rest| rest.split('/').next())
            .unwrap_or_default();
        let is_plain = self
            .url
            .bytes()
            .all(|it| it.is_ascii_graphic() && !b"?#\\".contains(&it));
        if authority.contains('@') {
            Err(
                "a URL with a password would be stored as it is: use `header` with `secret=`"
                    .into(),
            )
        } else if authority.is_empty() || !is_plain || self.url.len() > Self::LONGEST_TEXT {
            Err("`url=` is like \"https://llm.example.com/v1\", with no query".into())
        } else {
            Ok(())
        }
    }
}
