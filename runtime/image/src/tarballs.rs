//! Images of tar archives, which are converted layer by layer. With a bucket, the first host converts a layer for all.

use std::io;

use aenv_model::Result;
use aenv_node_api::Progress;
use futures::{StreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use crate::converter::layer_id;
use crate::error::{Context, blocking, internal, invalid};
use crate::oci::{Blob, Digest};
use crate::remote::Bucket;
use crate::{Images, LayerId, LayerStore};

const PARALLEL_DOWNLOADS: usize = 3;

/// Bottom first, each with the digest of its uncompressed tar; and what their ids are chained on.
pub struct Tarballs(pub Vec<(Digest, Blob)>, pub Option<Digest>);

impl Tarballs {
    pub fn layers(&self) -> Vec<LayerId> {
        let mut chain_id = self.1.clone();
        self.0
            .iter()
            .map(|(diff_id, _)| layer_id(chain_id.insert(diff_id.chained_on(chain_id.as_ref()))))
            .collect()
    }

    /// `staging` is the store, as the one who asked writes to it.
    pub async fn fetch(
        self,
        images: &Images,
        staging: &LayerStore,
        progress: &Progress,
    ) -> Result<()> {
        let ids = self.layers();
        let subject = |height: usize| format!("layer {} of {}", height + 1, ids.len());
        let mut missing = Vec::new();
        let mut blobs = Vec::new();
        // Everybody locks from the bottom up, and an id belongs to one height, so nobody waits in a circle.
        for (height, (diff_id, blob)) in self.0.into_iter().enumerate() {
            let lock = images.locks.lock(&ids[height]).await;
            let store = images.store.clone();
            let bucket = images.bucket.clone();
            let id = ids[height].clone();
            let subject = subject(height);
            if !blocking(move || find_converted(&store, bucket.as_ref(), &id).context(subject))
                .await?
            {
                missing.push((height, diff_id, lock));
                blobs.push(blob);
            }
        }
        let _ = progress.send(format!(
            "{} of {} layers are converted already",
            ids.len() - missing.len(),
            ids.len()
        ));

        let downloads = staging.clone();
        let reporter = progress.clone();
        let fetch = move |blob: Blob| {
            AbortOnDropHandle::new(tokio::spawn(
                blob.fetch(downloads.clone(), reporter.clone()),
            ))
        };
        let mut tarballs = stream::iter(blobs)
            .map(fetch)
            .buffered(PARALLEL_DOWNLOADS)
            .boxed();
        for (height, diff_id, _lock) in missing {
            let subject = subject(height);
            let id = ids[height].clone();
            let fetched = tarballs
                .next()
                .await
                .expect("there is one for each missing layer");
            let tarball = fetched
                .map_err(|error| internal(error.to_string()))?
                .context(&subject)?;
            let _ = progress.send(format!("converting {subject}"));
            let store = images.store.clone();
            let below = ids[..height].to_vec();
            let lower =
                blocking(move || store.stack(&below).context("cannot read the layers below")).await;
            let output = staging.staging_file()?.into_temp_path();
            if images
                .converter
                .convert(tarball, lower.context(&subject)?, &output)
                .await
                .context(&subject)?
                != diff_id
            {
                return Err(invalid(format!(
                    "{subject} is damaged: it does not match its digest, {diff_id}"
                )));
            }
            let Some(bucket) = images.bucket.clone() else {
                images.store.adopt_as(&output, &id).context(&subject)?;
                continue;
            };
            let _ = progress.send(format!("uploading {subject}"));
            blocking(move || bucket.put_new_layer(&output, &id).context(subject)).await?;
        }
        Ok(())
    }
}

/// With a bucket, a layer that was converted before there was one moves into it.
fn find_converted(
    store: &LayerStore,
    bucket: Option<&Bucket>,
    layer: &LayerId,
) -> io::Result<bool> {
    match (bucket, store.contains(layer)) {
        (None, is_here) => Ok(is_here),
        (Some(bucket), true) => bucket.offload(layer).map(|()| true),
        (Some(bucket), false) => bucket.link_layer(layer),
    }
}
