use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::authority::Authority;

/// A certificate chain and its key.
#[derive(Clone)]
pub struct Tls {
    config: Arc<rustls::ServerConfig>,
    /// The port takes plain HTTP as well.
    pub(crate) is_optional: bool,
}

impl Tls {
    /// Both are PEM files.
    pub fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
        let chain = chain.with_context(|| {
            format!(
                "cannot read PEM certificates from {}",
                certificate.display()
            )
        })?;
        let secret = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read a PEM key from {}", key.display()))?;
        let config = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, secret)
            .with_context(|| {
                format!(
                    "{} and {} are not a certificate and its key",
                    certificate.display(),
                    key.display()
                )
            })?;
        Ok(Self {
            config: Arc::new(config),
            is_optional: false,
        })
    }

    /// For clients that insist on TLS, with certificates from the home's own authority.
    pub fn local(home: &Path, domain: Option<&str>) -> Result<Self> {
        let authority = Authority::open(home, domain, &provider())?;
        let config = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(authority));
        Ok(Self {
            config: Arc::new(config),
            is_optional: true,
        })
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.config.clone().into()
    }
}

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
