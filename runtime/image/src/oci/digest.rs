use aenv_model::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::error::invalid;

/// `sha256:` and 64 hex digits, and so safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

const PREFIX: &str = "sha256:";

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    pub fn hex(&self) -> &str {
        &self.0[PREFIX.len()..]
    }

    pub fn short(&self) -> &str {
        &self.hex()[..12]
    }

    /// The OCI chain id of a layer with this diff id, above the chain `below`.
    pub fn chained_on(&self, below: Option<&Self>) -> Self {
        below.map_or_else(|| self.clone(), |below| Self::of(format!("{below} {self}")))
    }
}

impl From<Sha256> for Digest {
    fn from(hash: Sha256) -> Self {
        Self(format!("{PREFIX}{}", hex::encode(hash.finalize())))
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex = |digits: &str| {
            digits
                .bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        match text.strip_prefix(PREFIX) {
            Some(digits) if digits.len() == 64 && is_hex(digits) => Ok(Self(text)),
            _ => Err(invalid(format!(
                "{text:?} is not a digest: expected {PREFIX} and 64 lowercase hex digits"
            ))),
        }
    }
}

impl std::str::FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
