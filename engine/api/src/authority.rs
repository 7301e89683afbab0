//! A home's own certificate authority, so that `https://<port>-<id>.<domain>` works on a port that also speaks HTTP.
//!
//! Its certificate limits it to names under `localhost` and the server's domain, so trusting it trusts nothing else.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use chrono::{Datelike, Utc};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints, date_time_ymd,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SigningKey};
use sha2::{Digest, Sha256};

/// In the home, for clients to trust.
pub const AUTHORITY_FILE: &str = "authority.pem";
const KEY_FILE: &str = "authority.key";
const DAY: chrono::TimeDelta = chrono::TimeDelta::days(1);

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    domains: Vec<String>,
    /// For every host's certificate.
    host_key: KeyPair,
    signer: Arc<dyn SigningKey>,
}

impl Authority {
    /// The key is made once, so clients go on trusting the home. The certificate follows the domain.
    pub fn open(
        home: &Path,
        domain: Option<&str>,
        provider: &rustls::crypto::CryptoProvider,
    ) -> Result<Self> {
        let key_path = home.join(KEY_FILE);
        let key = load_or_make_key(&key_path).with_context(|| {
            format!("cannot use {}: delete it for a new one", key_path.display())
        })?;
        let hosts = domain.and_then(|domain| domain.split(':').next());
        let hosts = hosts.filter(|host| host.is_ascii());
        let domains = hosts.into_iter().chain(["localhost"]);
        let domains: Vec<_> = domains.map(str::to_ascii_lowercase).collect();

        let mut params = CertificateParams::default();
        // Several homes' authorities may be in one list.
        let mark = hex::encode(&Sha256::digest(key.public_key_raw())[..6]);
        let name = format!("aenv {mark}");
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.name_constraints = Some(NameConstraints {
            permitted_subtrees: domains
                .iter()
                .cloned()
                .map(GeneralSubtree::DnsName)
                .collect(),
            excluded_subtrees: vec![
                GeneralSubtree::IpAddress(CidrSubnet::V4([0; 4], [0; 4])),
                GeneralSubtree::IpAddress(CidrSubnet::V6([0; 16], [0; 16])),
            ],
        });
        let path = home.join(AUTHORITY_FILE);
        fs::write(&path, params.self_signed(&key)?.pem())
            .with_context(|| format!("cannot write {}", path.display()))?;

        let host_key = KeyPair::generate()?;
        let secret = PrivatePkcs8KeyDer::from(host_key.serialize_der());
        Ok(Self {
            issuer: Issuer::new(params, key),
            domains,
            host_key,
            signer: provider.key_provider.load_private_key(secret.into())?,
        })
    }

    /// Each host gets its own, since clients refuse a wildcard directly under `localhost`.
    fn certify(&self, host: &str) -> Result<CertifiedKey> {
        let day = |time: chrono::DateTime<Utc>| {
            date_time_ymd(time.year(), time.month() as u8, time.day() as u8)
        };
        let mut params = CertificateParams::new([host.to_owned()])?;
        params
            .distinguished_name
            .push(DnType::CommonName, "sandbox");
        params.serial_number = Some((rand::random::<u64>() >> 1).into());
        params.not_before = day(Utc::now() - DAY);
        params.not_after = day(Utc::now() + DAY * 7);
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&self.host_key, &self.issuer)?;
        let chain = vec![certificate.der().clone()];
        Ok(CertifiedKey::new(chain, self.signer.clone()))
    }
}

fn load_or_make_key(path: &Path) -> Result<KeyPair> {
    match fs::read_to_string(path) {
        Ok(text) => return Ok(KeyPair::from_pem(&text)?),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error.into()),
    }
    let key = KeyPair::generate()?;
    let partial = path.with_extension("partial");
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600);
    let mut file = options.open(&partial)?;
    file.write_all(key.serialize_pem().as_bytes())?;
    file.sync_all()?;
    fs::rename(partial, path)?;
    Ok(key)
}

impl ResolvesServerCert for Authority {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let host = hello.server_name()?.to_ascii_lowercase();
        let parent = host.split_once('.').map(|(_, parent)| parent);
        let is_ours = |domain: &String| *domain == host || Some(domain.as_str()) == parent;
        self.domains.iter().find(|domain| is_ours(domain))?;
        self.certify(&host).ok().map(Arc::new)
    }
}

/// Leaves out the keys.
impl std::fmt::Debug for Authority {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Authority").field(&self.domains).finish()
    }
}
