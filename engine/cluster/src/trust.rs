//! TLS between roles, with no certificates to hand out.
//!
//! Whoever knows a secret derives one key from it, and so one certificate, which is the only one that they trust. A
//! server proves itself by that key. A client then proves itself by the secret, in a header.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use http::HeaderValue;
use rustls::client::Resumption;
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore};
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// How PKCS #8 begins an Ed25519 key, whose 32 bytes follow (RFC 8410).
const ED25519_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

pub struct Trust {
    pub secret: HeaderValue,
    /// What clients ask for. It tells a server which certificate to show.
    name: &'static str,
    certificate: Arc<CertifiedKey>,
    connector: TlsConnector,
}

impl Trust {
    /// From the secret in the database.
    pub fn of_cluster(secret: &str) -> Result<Arc<Self>> {
        Self::new("cluster.aenv.invalid", secret)
    }

    /// From the token with which nodes join by way of a gateway.
    pub fn of_joining(token: &str) -> Result<Arc<Self>> {
        Self::new("join.aenv.invalid", token)
    }

    fn new(name: &'static str, secret: &str) -> Result<Arc<Self>> {
        let seed = Sha256::new()
            .chain_update(name)
            .chain_update(secret)
            .finalize();
        let key = PrivatePkcs8KeyDer::from([&ED25519_PREFIX[..], &seed[..]].concat());
        // By default it is valid for millennia, so no host's clock matters.
        let certificate = rcgen::CertificateParams::new([name.to_owned()])?;
        let certificate = certificate.self_signed(&rcgen::KeyPair::try_from(&key)?)?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.der().clone())?;
        let provider = aenv_api::crypto_provider();
        let signer = provider.key_provider.load_private_key(key.into())?;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth();
        // All servers have the one name, and none knows another's sessions.
        client.resumption = Resumption::disabled();
        Ok(Arc::new(Self {
            secret: secret.try_into()?,
            name,
            certificate: Arc::new(CertifiedKey::new(vec![certificate.der().clone()], signer)),
            connector: Arc::new(client).into(),
        }))
    }

    pub fn certificate_for(&self, name: &str) -> Option<Arc<CertifiedKey>> {
        (name == self.name).then(|| self.certificate.clone())
    }

    pub async fn connect(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(self.name).map_err(io::Error::other)?;
        self.connector.connect(name, stream).await
    }

    pub fn is_secret(&self, shown: &HeaderValue) -> bool {
        let texts = shown.to_str().ok().zip(self.secret.to_str().ok());
        texts.is_some_and(|(shown, secret)| aenv_control::same_secret(shown, secret))
    }

    /// Names the cluster in a bucket, and gives nothing away.
    pub fn label(&self) -> String {
        let hash = Sha256::new()
            .chain_update("label")
            .chain_update(&self.secret)
            .finalize();
        hex::encode(&hash[..6])
    }
}
