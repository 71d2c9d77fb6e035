//! Disk space held back beside a SQLite store, so that runs can be cancelled and deleted when the
//! disk is full.

use std::{
    fs,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, statvfs};

const MAX_RESERVE_BYTES: u64 = 32 << 20;
const MAX_MARGIN: u64 = 256 << 20;
/// An agent's write of up to this much may use half of the reserve, so that runs can end.
const SMALL_WRITE_BYTES: usize = 64 << 10;

/// Nothing has failed yet: a write is refused so that the disk does not fill.
#[derive(Debug, thiserror::Error)]
#[error("the disk is nearly full")]
pub struct NoRoom;

pub struct DiskReserve {
    home: PathBuf,
    size: u64,
    is_held: Mutex<bool>,
}

/// `u64::MAX` if the file system does not say.
fn free_bytes(folder: &Path) -> u64 {
    statvfs(folder).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// A large write must leave some room, so that one job's files and logs cannot stop everyone else's
/// work.
pub fn has_room_to_spare(folder: &Path, bytes: u64) -> bool {
    let Ok(disk) = statvfs(folder) else {
        return true;
    };
    let margin = if bytes > SMALL_WRITE_BYTES as u64 {
        MAX_MARGIN.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 8)
    } else {
        0
    };
    disk.f_bavail.saturating_mul(disk.f_frsize) >= bytes.saturating_add(margin)
}

impl DiskReserve {
    pub fn new(home: &Path, is_needed: bool) -> Self {
        let disk = statvfs(home).map_or(0, |disk| disk.f_blocks.saturating_mul(disk.f_frsize));
        let size = if is_needed {
            MAX_RESERVE_BYTES.min(disk / 8)
        } else {
            0
        };
        let reserve = Self {
            home: home.into(),
            size,
            is_held: Mutex::new(home.join("reserve").exists()),
        };
        reserve.tend();
        reserve
    }

    /// Gives the space up if the disk is full, and takes it back once there is room. Returns
    /// whether there is.
    pub fn tend(&self) -> bool {
        if self.size == 0 {
            return true;
        }
        let mut is_held = self.is_held.lock();
        let path = self.home.join("reserve");
        let free = free_bytes(&self.home);
        if *is_held && free < self.size / 4 {
            tracing::error!(
                home = %self.home.display(),
                "the disk is full, so new runs and results must wait"
            );
            let _ = fs::remove_file(path);
            *is_held = false;
        } else if !*is_held && free >= self.size * 2 {
            // A file system that cannot set space aside goes without.
            if let Ok(file) = fs::File::create(path) {
                let _ = fallocate(file, FallocateFlags::empty(), 0, self.size);
            }
            *is_held = true;
        }
        *is_held
    }

    /// For new work.
    pub fn require_room(&self) -> Result<(), NoRoom> {
        if self.tend() { Ok(()) } else { Err(NoRoom) }
    }

    /// For the results of work that is under way.
    pub fn require_room_for(&self, bytes: usize) -> Result<(), NoRoom> {
        if self.size > 0
            && bytes > SMALL_WRITE_BYTES
            && !has_room_to_spare(&self.home, bytes as u64)
        {
            return Err(NoRoom);
        }
        let has_room = self.tend();
        if has_room || (bytes <= SMALL_WRITE_BYTES && free_bytes(&self.home) > self.size / 2) {
            Ok(())
        } else {
            Err(NoRoom)
        }
    }
}
