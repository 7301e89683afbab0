//! How much room the home's filesystem has.

use aenv_node_api::{DiskSpace, DiskUse, MeasureDisk};
use anyhow::Result;
use tokio::task::spawn_blocking;

use crate::{Shared, holdings};

const LARGEST_DEFAULT_RESERVE: u64 = 10 << 30;
/// Running sandboxes would crawl with no cache at all.
const CACHE_FLOOR: u64 = 8 << 20;

impl Shared {
    pub(crate) fn shortfall(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.guests.host.home)?;
        let reserve = self
            .min_free_bytes
            .unwrap_or(LARGEST_DEFAULT_RESERVE.min(disk.f_blocks * disk.f_frsize / 20));
        Ok(reserve.saturating_sub(disk.f_bavail * disk.f_frsize))
    }

    /// What sandboxes have written counts as taken, though it may still be only in the page cache.
    pub(crate) async fn disk_space(&self) -> Result<DiskSpace> {
        let guests = self.guests.clone();
        let unwritten = spawn_blocking(move || holdings::unwritten_bytes(&guests)).await?;
        let mut space = self.guests.admission.disk_space()?;
        space.free = space.free.saturating_sub(unwritten);
        Ok(space)
    }

    pub(crate) async fn measure_disk(&self, request: MeasureDisk) -> Result<Vec<DiskUse>> {
        let space = self.disk_space().await?;
        if !space.has_at_most_one_part_free(request.free_parts) {
            return Ok(Vec::new());
        }
        let guests = self.guests.clone();
        let by_owner = spawn_blocking(move || holdings::measure(&guests, request)).await?;
        Ok(vec![DiskUse { space, by_owner }])
    }

    pub(crate) async fn make_room(&self) -> Result<()> {
        let store = self.guests.host.store.clone();
        let lacking = self.shortfall()?;
        if lacking > 0 {
            spawn_blocking(move || store.shrink_cache(lacking, CACHE_FLOOR)).await??;
        }
        Ok(())
    }
}
