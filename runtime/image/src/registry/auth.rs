//! Who we are to a registry: its challenge, and the credentials that answer it.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;
use std::time::Duration;

use aenv_model::Result;
use docker_credential::{CredentialRetrievalError, DockerCredential};

use crate::error::{blocking, invalid};

/// Docker Hub's key in credential files and helpers.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer {
        realm: String,
        service: Option<String>,
        scope: Option<String>,
    },
}

impl Challenge {
    /// Reads a `WWW-Authenticate` header, such as `Bearer realm="https://auth",service="registry"`.
    pub fn parse(header: &str) -> Option<Self> {
        let (scheme, mut rest) = header.split_once(' ').unwrap_or((header, ""));
        let mut parameters = HashMap::new();
        while let Some((key, after)) = rest.split_once('=') {
            let (value, after) = match after.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"')?,
                None => after.split_once(',').unwrap_or((after, "")),
            };
            parameters.insert(
                key.trim_matches([' ', ',']).to_lowercase(),
                value.to_owned(),
            );
            rest = after;
        }
        match &*scheme.to_lowercase() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer {
                realm: parameters.remove("realm")?,
                service: parameters.remove("service"),
                scope: parameters
                    .remove("scope")
                    .filter(|scope| !scope.trim().is_empty()),
            }),
            _ => None,
        }
    }
}

/// What Docker's configuration, or a credential helper that it names, holds for a registry.
pub async fn stored_credential(
    config: PathBuf,
    registry: &str,
    deadline: Duration,
) -> Result<Option<DockerCredential>> {
    let key = if registry == "docker.io" {
        DOCKER_HUB_KEY
    } else {
        registry
    }
    .to_owned();
    let lookup = blocking(move || {
        use CredentialRetrievalError::*;
        let Ok(file) = File::open(&config) else {
            return Ok(None);
        };
        let failed = |why: String| {
            Err(invalid(format!(
                "cannot get credentials from {}: {why}",
                config.display()
            )))
        };
        match docker_credential::get_credential_from_reader(BufReader::new(file), &key) {
            Ok(DockerCredential::UsernamePassword(user, _)) if user.is_empty() => Ok(None),
            Ok(credential) => Ok(Some(credential)),
            Err(NoCredentialConfigured) => Ok(None),
            Err(HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
                Ok(None)
            }
            Err(HelperFailure { helper, stderr, .. }) => {
                failed(format!("{helper} failed: {}", stderr.trim()))
            }
            Err(HelperCommunicationError) => {
                failed("the credential helper that it names is not on PATH".into())
            }
            Err(other) => failed(other.to_string().to_lowercase()),
        }
    });
    tokio::time::timeout(deadline, lookup)
        .await
        .map_err(|_| invalid("Docker's credential helper did not answer"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_are_read_with_or_without_quotes() {
        let bearer = Some(Challenge::Bearer {
            realm: "https://a/t?x=1".into(),
            service: Some("r".into()),
            scope: Some("repository:a:pull,push".into()),
        });
        assert_eq!(
            Challenge::parse(
                r#"Bearer scope="repository:a:pull,push", realm="https://a/t?x=1",service=r"#
            ),
            bearer
        );
        assert_eq!(Challenge::parse("BASIC"), Some(Challenge::Basic));
        for header in ["", "Negotiate x", "Bearer service=r", "Bearer realm=\"open"] {
            assert_eq!(Challenge::parse(header), None, "{header}");
        }
    }
}
