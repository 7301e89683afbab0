use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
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

    /// For a port that a cluster's roles reach too. `for_role` gives the certificate for a name that they ask for, and
    /// other clients get what `for_clients` would give them.
    pub fn with_roles(
        for_clients: Option<&Self>,
        for_role: impl Fn(&str) -> Option<Arc<CertifiedKey>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let resolver = RolesFirst {
            for_role: Box::new(for_role),
            for_clients: for_clients.map(|tls| tls.config.cert_resolver.clone()),
        };
        let config = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(resolver));
        Ok(Self {
            config: Arc::new(config),
            is_optional: for_clients.is_none_or(|tls| tls.is_optional),
        })
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.config.clone().into()
    }
}

type CertificateByName = dyn Fn(&str) -> Option<Arc<CertifiedKey>> + Send + Sync;

struct RolesFirst {
    for_role: Box<CertificateByName>,
    for_clients: Option<Arc<dyn ResolvesServerCert>>,
}

impl ResolvesServerCert for RolesFirst {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let for_role = hello.server_name().and_then(&self.for_role);
        for_role.or_else(|| self.for_clients.as_ref()?.resolve(hello))
    }
}

impl std::fmt::Debug for RolesFirst {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RolesFirst").finish_non_exhaustive()
    }
}

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
