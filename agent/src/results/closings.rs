//! When each of a command's files was closed or renamed into place.
//!
//! The kernel closes the files of a process that is killed, so afterwards a torn file looks like any other. Only the time
//! of its closing tells it from a whole one.

use std::{
    collections::HashMap,
    convert::Infallible,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use parking_lot::Mutex;
use walkdir::WalkDir;

const READ_INTERVAL: Duration = Duration::from_millis(50);
/// Longer than a command takes to end after one of its processes has died.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);

/// Nothing is known of the time before [`Closings::start`], nor on a machine without inotify.
#[derive(Default)]
pub(crate) struct Closings(Mutex<Option<Watch>>);

struct Watch {
    inotify: Inotify,
    folders: HashMap<WatchDescriptor, PathBuf>,
    last: HashMap<PathBuf, Event>,
}

#[derive(Clone, Copy)]
struct Event {
    is_rename: bool,
    at: SystemTime,
}

/// What is known of a file's last moments.
pub(super) enum Closing {
    /// The file, or a folder that holds it, got its name after the file was closed.
    Renamed,
    At(SystemTime),
    Unknown,
}

impl Closings {
    pub(super) fn start(&self, folders: impl IntoIterator<Item = PathBuf>) {
        let Ok(inotify) = Inotify::init() else { return };
        let mut watch = Watch {
            inotify,
            folders: HashMap::new(),
            last: HashMap::new(),
        };
        for folder in folders {
            watch.add(&folder);
        }
        *self.0.lock() = Some(watch);
    }

    pub(super) async fn keep_reading(&self) -> Infallible {
        loop {
            self.catch_up();
            tokio::time::sleep(READ_INTERVAL).await;
        }
    }

    pub(super) fn catch_up(&self) {
        if let Some(watch) = &mut *self.0.lock() {
            watch.read();
        }
    }

    pub(super) fn of(&self, file: &Path) -> Closing {
        let watch = self.0.lock();
        match file
            .ancestors()
            .find_map(|path| watch.as_ref()?.last.get(path))
        {
            Some(Event {
                is_rename: true, ..
            }) => Closing::Renamed,
            Some(Event { at, .. }) => Closing::At(*at),
            None => Closing::Unknown,
        }
    }
}

impl Watch {
    fn add(&mut self, top: &Path) {
        let mask =
            WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO | WatchMask::CREATE | WatchMask::ONLYDIR;
        for folder in WalkDir::new(top)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir())
        {
            if let Ok(descriptor) = self.inotify.watches().add(folder.path(), mask) {
                self.folders.insert(descriptor, folder.into_path());
            }
        }
    }

    fn read(&mut self) {
        let mut buffer = [0; 16 << 10];
        let mut has_events = false;
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            has_events = true;
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.last.clear();
                }
                let (Some(folder), Some(name)) = (self.folders.get(&event.wd), event.name) else {
                    continue;
                };
                let path = folder.join(name);
                let is_rename = event.mask.contains(EventMask::MOVED_TO);
                if event.mask.contains(EventMask::ISDIR) {
                    self.add(&path);
                    if is_rename {
                        self.last.retain(|known, _| !known.starts_with(&path));
                    }
                }
                if is_rename || event.mask.contains(EventMask::CLOSE_WRITE) {
                    self.last.insert(
                        path,
                        Event {
                            is_rename,
                            at: SystemTime::now(),
                        },
                    );
                }
            }
        }
        if has_events {
            let oldest = SystemTime::now() - REMEMBERED_FOR;
            self.last.retain(|_, event| event.at > oldest);
        }
    }
}
