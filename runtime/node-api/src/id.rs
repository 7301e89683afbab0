//! Ids become file names and host labels, so only `[a-z0-9]{1,64}` can be constructed.

use aenv_model::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";

/// Defines a validated id type.
macro_rules! id {
    ($name:ident, $noun:literal) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(String);

        impl $name {
            pub fn random() -> Self {
                Self(
                    (0..20)
                        .map(|_| char::from(ALPHABET[rand::random_range(..ALPHABET.len())]))
                        .collect(),
                )
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                if (1..=64).contains(&text.len())
                    && text.bytes().all(|byte| ALPHABET.contains(&byte))
                {
                    return Ok(Self(text));
                }
                let message = format!(
                    "{text:?} is not a {} id: ids are 1 to 64 lowercase letters and digits",
                    $noun
                );
                Err(Error::new(ErrorKind::Invalid, message))
            }
        }

        impl std::str::FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                text.to_owned().try_into()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> String {
                id.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

id!(SandboxId, "sandbox");
id!(SnapshotId, "snapshot");
id!(VolumeId, "volume");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_safe_text_becomes_an_id() {
        assert!(SandboxId::random().as_str().parse::<SandboxId>().is_ok());
        for text in ["", "../x", "A", "a-b", &"a".repeat(65)] {
            assert_eq!(
                text.parse::<SandboxId>().unwrap_err().kind,
                ErrorKind::Invalid,
                "{text:?}"
            );
        }
    }
}
