//! Blocking calls on the objects under one prefix of an S3 bucket.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use futures::TryStreamExt;
use object_store::aws::AmazonS3;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use percent_encoding::percent_decode_str;

use super::s3_client::{Client, is_for_another_region};
use super::{Pending, spawn};
use crate::{ObjectStoreConfig, RegistryConfig};

/// An object that is known to be there, and so shows whether a key may read.
const PROBE: &str = "readable";

pub struct Listed {
    pub key: String,
    pub written: SystemTime,
}

#[derive(Clone)]
pub struct S3 {
    client: Arc<Client>,
    url: String,
    prefix: Path,
}

impl S3 {
    pub fn new(config: &ObjectStoreConfig, network: &RegistryConfig) -> io::Result<Self> {
        let url = config.url.trim_end_matches('/');
        let unusable =
            |why: String| io::Error::other(format!("cannot use the object store {url}: {why}"));
        let place = url
            .strip_prefix("s3://")
            .ok_or_else(|| unusable("expected s3://BUCKET/PREFIX".into()))?;
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let client = Client::new(bucket, config.endpoint.as_deref(), network).map_err(unusable)?;
        Ok(Self {
            client: Arc::new(client),
            url: url.into(),
            prefix: prefix.into(),
        })
    }

    pub fn check(&self) -> io::Result<()> {
        self.get(PROBE).map(drop)
    }

    /// Absent if there is no such object.
    pub fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let probe = self.path(PROBE);
        let get = async move |client: Arc<AmazonS3>, path| match client.get(&path).await {
            Err(error @ Error::NotFound { .. }) if !error.to_string().contains("NoSuchBucket") => {
                Ok(None)
            }
            // To a key that may not list the bucket, Amazon does not admit that an object is missing.
            Err(error) if is_denied_by_policy(&error) && may_read(&client, &probe).await => {
                Ok(None)
            }
            found => Ok(Some(found?.bytes().await?.into())),
        };
        self.start(key, get).wait()?
    }

    pub fn range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.start(key, async move |client, path| {
            Ok(client.get_range(&path, range).await?.into())
        })
        .wait()?
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        let bytes = PutPayload::from(bytes);
        self.start(key, async move |client, path| {
            client.put(&path, bytes).await.map(drop)
        })
        .wait()?
    }

    /// Leaves an object that is already there as it is.
    pub fn create(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        let bytes = PutPayload::from(bytes);
        let create = async move |client: Arc<AmazonS3>, path| match client
            .put_opts(&path, bytes, PutMode::Create.into())
            .await
        {
            Err(Error::AlreadyExists { .. }) => Ok(()),
            created => created.map(drop),
        };
        self.start(key, create).wait()?
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        self.start(key, async |client, path| client.delete(&path).await)
            .wait()?
    }

    /// Every object under a folder, at any depth.
    pub fn list(&self, folder: &str) -> io::Result<Vec<Listed>> {
        let list = async |client: Arc<AmazonS3>, path| {
            client.list(Some(&path)).try_collect::<Vec<_>>().await
        };
        let depth = self.prefix.parts().count();
        let listed = |object: ObjectMeta| {
            let names = object.location.parts().skip(depth);
            let names = names.map(|name| {
                percent_decode_str(name.as_ref())
                    .decode_utf8_lossy()
                    .into_owned()
            });
            Listed {
                key: names.collect::<Vec<_>>().join("/"),
                written: object.last_modified.into(),
            }
        };
        Ok(self
            .start(folder, list)
            .wait()??
            .into_iter()
            .map(listed)
            .collect())
    }

    /// Gives the id of an upload in parts.
    pub fn begin(&self, key: &str) -> io::Result<String> {
        self.start(key, async |client, path| {
            client.create_multipart(&path).await
        })
        .wait()?
    }

    pub fn put_part(
        &self,
        key: &str,
        id: String,
        number: usize,
        bytes: Vec<u8>,
    ) -> Pending<io::Result<PartId>> {
        let bytes = PutPayload::from(bytes);
        self.start(key, async move |client, path| {
            client.put_part(&path, &id, number, bytes).await
        })
    }

    pub fn complete(&self, key: &str, id: String, parts: Vec<PartId>) -> io::Result<()> {
        self.start(key, async move |client, path| {
            client.complete_multipart(&path, &id, parts).await.map(drop)
        })
        .wait()?
    }

    pub fn abort(&self, key: &str, id: String) -> io::Result<()> {
        self.start(key, async move |client, path| {
            client.abort_multipart(&path, &id).await
        })
        .wait()?
    }

    fn path(&self, key: &str) -> Path {
        self.prefix
            .parts()
            .chain(key.split('/').map(Into::into))
            .collect()
    }

    fn start<T, F>(
        &self,
        key: &str,
        call: impl FnOnce(Arc<AmazonS3>, Path) -> F + Clone + Send + 'static,
    ) -> Pending<io::Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let client = self.client.clone();
        let path = self.path(key);
        let url = self.url.clone();
        spawn(async move {
            let first = call.clone();
            let outcome = match first(client.current(), path.clone()).await {
                Err(error) if is_for_another_region(&error) && client.find_region(&error).await => {
                    call(client.current(), path).await
                }
                outcome => outcome,
            };
            outcome.map_err(|error| io::Error::new(kind_of(&error), explain(&url, &error)))
        })
    }
}

fn kind_of(error: &Error) -> io::ErrorKind {
    match error {
        Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
            io::ErrorKind::PermissionDenied
        }
        _ => io::ErrorKind::Other,
    }
}

fn is_denied_by_policy(error: &Error) -> bool {
    matches!(error, Error::PermissionDenied { .. })
        && error.to_string().contains("<Code>AccessDenied</Code>")
}

/// It is asked each time, so that a permission which has been taken away never passes for an empty bucket.
async fn may_read(client: &AmazonS3, probe: &Path) -> bool {
    client.get(probe).await.is_ok()
        || client
            .put(probe, PutPayload::from_static(b"aenv\n"))
            .await
            .is_ok()
            && client.get(probe).await.is_ok()
}

fn explain(url: &str, error: &Error) -> String {
    let text = error.to_string();
    let advice = match error {
        _ if is_for_another_region(error) => "; set AWS_REGION to the bucket's region",
        _ if is_denied_by_policy(error) => {
            "; allow the key s3:GetObject, s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload under that \
             prefix, and s3:ListBucket on the bucket"
        }
        Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
            "; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the key in s3-endpoint"
        }
        _ if text.contains("NoSuchBucket") => {
            "; make the bucket, or correct the setting object-store"
        }
        _ => "",
    };
    // S3 answers with a page of XML, of which one element is for people.
    let text = match text.split_once("<?xml").zip(text.split_once("<Message>")) {
        Some(((before, _), (_, message))) => {
            format!("{before}{}", message.split('<').next().unwrap_or_default())
        }
        None => text,
    };
    format!(
        "the object store {url} failed: {}{advice}",
        text.trim_end_matches('.')
    )
}
