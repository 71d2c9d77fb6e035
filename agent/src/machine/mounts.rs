//! Whether the node has the folders that datastores name.

use std::{collections::BTreeMap, convert::Infallible, fs, path::Path, time::Duration};

use tokio::sync::watch;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Mounts {
    pub wanted: watch::Sender<Vec<String>>,
    pub found: watch::Sender<BTreeMap<String, bool>>,
}

impl Mounts {
    pub async fn keep_checking(&self) -> Infallible {
        let mut wanted = self.wanted.subscribe();
        let mut stuck = BTreeMap::<String, tokio::task::JoinHandle<bool>>::new();
        loop {
            let folders = wanted.borrow_and_update().clone();
            let mut found = BTreeMap::new();
            // A check of a dead NFS server never returns, so no second check is started.
            stuck.retain(|_, check| !check.is_finished());
            for folder in folders {
                let mut is_there = false;
                if !stuck.contains_key(&folder) {
                    let path = folder.clone();
                    let mut check = tokio::task::spawn_blocking(move || is_mounted(path.as_ref()));
                    match tokio::time::timeout(MAX_POLL_INTERVAL, &mut check).await {
                        Ok(answer) => is_there = answer.unwrap_or(false),
                        Err(_) => {
                            stuck.insert(folder.clone(), check);
                        }
                    }
                }
                found.insert(folder, is_there);
            }
            self.found
                .send_if_modified(|current| std::mem::replace(current, found.clone()) != found);
            let _ = tokio::time::timeout(POLL_INTERVAL, wanted.changed()).await;
        }
    }
}

fn is_mounted(folder: &Path) -> bool {
    let table = |path| fs::read_to_string(path).unwrap_or_default();
    folder.is_dir() && !awaits_mount(folder, &table("/etc/fstab"), &table("/proc/self/mounts"))
}

/// A mount point is there even when nothing is mounted on it, and what a job wrote there would fill the node's disk.
fn awaits_mount(folder: &Path, planned: &str, mounted: &str) -> bool {
    let points = |table: &str| -> Vec<String> {
        let lines = table
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'));
        lines
            .filter_map(|line| {
                Some(
                    line.split_whitespace()
                        .nth(1)?
                        .trim_end_matches('/')
                        .replace("\\040", " "),
                )
            })
            .collect()
    };
    let mounted = points(mounted);
    points(planned).iter().any(|point| {
        point.starts_with('/') && folder.starts_with(point) && !mounted.contains(point)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_point_with_nothing_on_it_does_not_count() {
        let planned =
            "# nas:/x /old nfs\n/dev/a / ext4\nnas:/x /mnt/my\\040data/ nfs\n/dev/b none swap";
        let awaits = |folder: &str, mounted| super::awaits_mount(folder.as_ref(), planned, mounted);
        assert!(awaits("/mnt/my data/images", "/dev/a / ext4"));
        assert!(!awaits(
            "/mnt/my data/images",
            "nas:/x /mnt/my\\040data nfs"
        ));
        assert!(!awaits("/old", "") && !awaits("/mnt/my data2", ""));
    }
}
