//! Deleting from a bucket what no host [holds](super::holds) and no record needs.

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use super::holds::{self, NOTICE, Notice};
use super::s3::Listed;
use super::{Bucket, Origin, trace};

/// The folders of the indexes that hosts hold.
const HELD: [&str; 4] = ["layers", "parts", "cluster-parts", "agents"];
/// The indexes of a scheduler's files, which it deletes itself.
const FILES: &str = "files";
const BATCH: usize = 256;
const REQUESTS_AT_ONCE: usize = 16;
/// No deletion begins later than this after its notice.
const DELETING: Duration = Duration::from_secs(60);
/// The rest is for a deletion's retries, and for clocks that differ.
const NOTICE_LASTS: Duration = Duration::from_secs(600);
/// A blob is written before its index, but not this long before.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

impl Bucket {
    /// `recorded` adds what records need to the keys that are held. It is called after the holds are listed, since a host
    /// writes a record before it lets go.
    ///
    /// Hosts of aenv 0.1.0 hold nothing, so what they can read stays, unless it is among `private`.
    pub fn collect(
        &self,
        recorded: impl Fn(&mut HashSet<String>) -> io::Result<()>,
        private: &HashSet<String>,
    ) -> io::Result<()> {
        let needed = || {
            let holds = self.s3.list(holds::FOLDER)?;
            let keys = holds.iter().filter_map(|it| it.key.splitn(3, '/').nth(2));
            let mut keys = keys.map(str::to_owned).collect();
            recorded(&mut keys).map(|()| keys)
        };
        let mut unused = self.keys_under(&HELD)?;
        let first_needed = needed()?;
        unused.retain(|key| !first_needed.contains(key));
        let may_go = |key: &String| {
            let is_held_by_all = self.index(key)?.is_some_and(|it| it.has_holders);
            Ok((is_held_by_all || private.contains(key)).then(|| key.clone()))
        };
        let doomed = Vec::from_iter(each(&unused, may_go)?.into_iter().flatten());
        for batch in doomed.chunks(BATCH) {
            self.delete_under_notice(batch, needed)?;
        }
        self.delete_stray_traces(&first_needed)?;
        self.delete_abandoned_blobs()
    }

    /// Withdraws the holds of a host that is gone.
    pub fn withdraw_holds(&self, holder: &str) -> io::Result<()> {
        let holds = self.keys_under(&[&format!("{}/{holder}", holds::FOLDER)])?;
        each(&holds, |key| self.s3.delete(key)).map(drop)
    }

    pub fn holders(&self) -> io::Result<HashSet<String>> {
        let holds = self.keys_under(&[holds::FOLDER])?;
        let holders = holds.iter().filter_map(|key| key.split('/').nth(1));
        Ok(holders.map(str::to_owned).collect())
    }

    pub fn keys_under(&self, folders: &[&str]) -> io::Result<Vec<String>> {
        let objects = each(folders, |folder| self.s3.list(folder))?;
        Ok(objects.into_iter().flatten().map(|it| it.key).collect())
    }

    fn delete_under_notice(
        &self,
        keys: &[String],
        needed: impl Fn() -> io::Result<HashSet<String>>,
    ) -> io::Result<()> {
        let began = Instant::now();
        let notice = Notice {
            keys: keys.iter().cloned().collect(),
            expires: SystemTime::now() + NOTICE_LASTS,
        };
        if Notice::read(&self.s3)?.is_some_and(|other| other.has_expired()) {
            self.s3.delete(NOTICE)?;
        }
        self.s3.create(NOTICE, serde_json::to_vec(&notice)?)?;
        if Notice::read(&self.s3)? != Some(notice) {
            return Err(io::Error::other(
                "another host is collecting in the object store, or died at it in the last ten minutes",
            ));
        }
        let deleted = needed().and_then(|needed| {
            each(keys, |key| {
                match !needed.contains(key) && began.elapsed() < DELETING {
                    true => self.delete_stream(key),
                    false => Ok(()),
                }
            })
        });
        let withdrawn = self.s3.delete(NOTICE);
        deleted.and(withdrawn)
    }

    /// Those of registries' layers, and those that a sandbox's host wrote late.
    fn delete_stray_traces(&self, needed: &HashSet<String>) -> io::Result<()> {
        let mut layers = needed.clone();
        layers.extend(self.keys_under(&["layers"])?);
        let kept = layers.iter().filter_map(|key| Self::layer_at(key));
        let kept: HashSet<_> = kept.map(|layer| trace::key(&layer)).collect();
        let mut stray = self.keys_under(&["traces"])?;
        stray.retain(|key| !kept.contains(key));
        each(&stray, |key| self.s3.delete(key)).map(drop)
    }

    /// Those of hosts that died before they wrote the index.
    fn delete_abandoned_blobs(&self) -> io::Result<()> {
        let blobs = self.s3.list("blobs")?;
        let indexes = self.keys_under(&[&HELD[..], &[FILES]].concat())?;
        if blobs.len() <= indexes.len() {
            return Ok(());
        }
        let indexes = each(&indexes, |key| self.index(key))?;
        let named = indexes
            .into_iter()
            .flatten()
            .filter_map(|it| match it.stub.origin {
                Origin::Bucket { key, .. } => Some(key),
                Origin::Registry { .. } => None,
            });
        let abandoned = abandoned(blobs, &named.collect());
        each(&abandoned, |key| self.s3.delete(key)).map(drop)
    }
}

fn abandoned(blobs: Vec<Listed>, named: &HashSet<String>) -> Vec<String> {
    let is_old = |blob: &Listed| {
        blob.written
            .elapsed()
            .is_ok_and(|age| age > ABANDONED_AFTER)
    };
    let old = blobs.into_iter().filter(is_old).map(|blob| blob.key);
    old.filter(|key| !named.contains(key)).collect()
}

/// Makes a request for each item, several at once. All have ended when this returns.
fn each<I: Sync, T: Send>(
    items: &[I],
    request: impl Fn(&I) -> io::Result<T> + Sync,
) -> io::Result<Vec<T>> {
    let share = items.len().div_ceil(REQUESTS_AT_ONCE).max(1);
    thread::scope(|scope| {
        let work = |share: &[I]| share.iter().map(&request).collect::<io::Result<Vec<_>>>();
        let start = |share| thread::Builder::new().spawn_scoped(scope, move || work(share));
        let workers: Vec<_> = items.chunks(share).map(start).collect();
        let mut answers = Vec::new();
        for worker in workers {
            answers.extend(
                worker?
                    .join()
                    .map_err(|_| io::Error::other("a request panicked"))??,
            );
        }
        Ok(answers)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_old_blob_that_no_index_names_is_abandoned() {
        let blob = |key: &str, hours: u64| Listed {
            key: key.into(),
            written: SystemTime::now() - Duration::from_secs(hours * 3600),
        };
        let blobs = vec![blob("named", 900), blob("uploading", 23), blob("left", 25)];
        assert_eq!(abandoned(blobs, &["named".to_owned()].into()), ["left"]);
    }
}
