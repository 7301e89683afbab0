//! Taking over the disks of a server that was killed.

use std::sync::Arc;
use std::{fs, io};

use aenv_overlaybd::Upper;

use super::{Device, Disks, Entry, backing_for, quota_of};
use crate::fuse::{DiskFiles, FuseMount};
use crate::loop_device::LoopDevice;
use crate::server::record::{Place, Record};
use crate::ublk;

impl Disks {
    pub(super) fn recover(&self) -> io::Result<()> {
        let records = Record::load_all(&self.records_dir)?.into_iter();
        let (devices, files): (Vec<_>, _) =
            records.partition(|record| matches!(record.place, Place::Device(_)));
        // First, since the last server may be waiting on one of them, with its ublk devices still open.
        self.recover_files(files)?;

        let mut unclaimed = self
            .ublk
            .as_ref()
            .map_or(Ok(Vec::new()), ublk::Devices::left_behind)?;
        for record in devices {
            let recovered = match (&self.ublk, &record.place) {
                (Ok(devices), &Place::Device(id)) if unclaimed.contains(&id) => {
                    self.reopen(&record).and_then(|entry| {
                        devices.recover(id, entry.backing.clone())?;
                        unclaimed.retain(|other| *other != id);
                        Ok(entry)
                    })
                }
                _ => Err(io::Error::other("its device is gone")),
            };
            self.publish_or_forget(&record, recovered)?;
        }
        self.ublk
            .iter()
            .for_each(|devices| unclaimed.iter().for_each(|&id| devices.delete(id)));
        Ok(())
    }

    fn recover_files(&self, records: Vec<Record>) -> io::Result<()> {
        let files = DiskFiles::default();
        let reopen = |record: &Record| {
            let entry = self.reopen(record)?;
            if let Device::File { inode, .. } = entry.device {
                files.add(
                    &entry.spec.name,
                    inode,
                    entry.spec.kind,
                    entry.backing.clone(),
                );
            }
            io::Result::Ok(entry)
        };
        let resumed = self
            .keeper
            .held()
            .ok_or_else(|| io::Error::other("its mount is gone"))
            .and_then(|device| {
                let entries: Vec<_> = records.iter().map(reopen).collect();
                Ok((
                    FuseMount::resume(self.mount_dir.clone(), device, files.clone())?,
                    entries,
                ))
            });
        let (mount, entries) = match resumed {
            Ok(resumed) => resumed,
            Err(error) => {
                self.keeper.release();
                FuseMount::clear(&self.mount_dir);
                let cause = || Err(io::Error::new(error.kind(), error.to_string()));
                return records
                    .iter()
                    .try_for_each(|record| self.publish_or_forget(record, cause()));
            }
        };
        *self.fuse.lock() = Some(Arc::new(mount));
        for (record, entry) in records.iter().zip(entries) {
            self.publish_or_forget(
                record,
                entry.and_then(|entry| self.with_loop_device(record, entry)),
            )?;
        }
        Ok(())
    }

    fn with_loop_device(&self, record: &Record, mut entry: Entry) -> io::Result<Entry> {
        if let (
            Place::File {
                loop_device: Some(device),
                ..
            },
            Device::File { path, over, .. },
        ) = (&record.place, &mut entry.device)
        {
            *over = Some(Arc::new(LoopDevice::still_over(path, device.clone())?));
            self.save(&entry, None)?;
        }
        Ok(entry)
    }

    fn publish_or_forget(&self, record: &Record, recovered: io::Result<Entry>) -> io::Result<()> {
        match recovered {
            Ok(entry) => drop(self.publish(entry)),
            Err(error) => {
                eprintln!("disk {} is lost: {error}", record.spec.name);
                fs::remove_file(Record::path(&self.records_dir, &record.spec.name))?;
            }
        }
        Ok(())
    }

    /// Finishes a seal that was under way, and opens the disk's bytes.
    fn reopen(
        &self,
        Record {
            spec,
            place,
            uppers,
            ..
        }: &Record,
    ) -> io::Result<Entry> {
        let mut spec = spec.clone();
        let mut in_use = None;
        for (position, id) in uppers.iter().enumerate() {
            match Upper::open(self.upper_path(id)) {
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound && position + 1 < uppers.len() =>
                {
                    spec.layers.push(id.clone());
                }
                opened => {
                    in_use = Some((id.clone(), opened?.with_quota(quota_of(&spec))));
                    break;
                }
            }
        }
        let (upper, opened) = in_use.unzip();
        self.move_sealed_to_store(&spec)?;
        let stack = self.stacks.lock().open(&self.store, &spec.layers)?;
        let backing = backing_for(&spec, &stack, opened);
        let device = match *place {
            Place::Device(id) => Device::Ublk(id),
            Place::File { inode, .. } => Device::File {
                inode,
                path: self.mount_dir.join(&spec.name),
                over: None,
            },
        };
        Ok(Entry {
            spec,
            upper,
            backing,
            device,
            _stack: stack,
        })
    }
}
