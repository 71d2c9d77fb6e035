//! An output on its way to a bucket.

use std::{collections::HashSet, fs, io};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectStore, ObjectStoreExt, buffered::BufWriter, path::Path as Key};
use prost::Message;
use runyard_proto::{
    File, Manifest, Port, blob,
    tree::{self, Links},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    Refused,
    bucket::{Bucket, TREE_FILE},
    explain, url_of,
};
use crate::{attempt::Reporter, failure::Failure};

const FILES_AT_ONCE: usize = 4;
/// S3 allows 10,000.
const MAX_PARTS: u64 = 9000;
const MIN_PART_BYTES: u64 = 8 << 20;

pub(crate) struct Upload<'a> {
    port: &'a Port,
    bucket: Bucket,
}

/// The objects that an output becomes.
pub(crate) struct Plan {
    /// With links followed, so that any program can read them.
    objects: Vec<(Key, File)>,
    /// For the next job, if the tree has more than a bucket can hold.
    tree: Option<(Key, Manifest)>,
}

impl<'a> Upload<'a> {
    pub fn new(port: &'a Port) -> Result<Self, Failure> {
        let bucket = Bucket::at(&url_of(port)?, port)?;
        Ok(Self { port, bucket: bucket.ok_or_else(|| Failure::User("An output cannot go to a web address.".into()))? })
    }

    /// Whether there are files that the output would replace.
    pub async fn is_occupied(&self) -> Result<bool, Failure> {
        let Bucket { store, key, .. } = &self.bucket;
        let found = if self.port.merges {
            Ok(false)
        } else if self.port.is_file {
            store.head(key).await.map(|_| true)
        } else {
            // An empty object only marks a folder.
            let files = store.list(Some(key)).try_filter(|object| std::future::ready(object.size > 0));
            std::pin::pin!(files).try_next().await.map(|first| first.is_some())
        };
        match found {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => found.map_err(|error| explain(error.into(), "list", self.port)),
        }
    }

    pub fn plan(&self, entries: Vec<File>) -> Result<Plan, Failure> {
        let Port { name, is_file, merges, .. } = self.port;
        let refuse = |why: String| explain(Refused(why).into(), "write", self.port);
        let key =
            |path: &str| Key::parse(blob::join(self.bucket.key.as_ref(), path)).map_err(|it| refuse(it.to_string()));
        let mut files = tree::select(&entries, "", Links::Follow).map_err(refuse)?;
        files.retain(File::is_regular);
        if *is_file {
            return match &files[..] {
                [file] if file.path == *name => Ok(Plan { objects: vec![(key("")?, file.clone())], tree: None }),
                _ => Err(Failure::User(format!(
                    "The output {name} is a uri_file, so the command must write one file at its path"
                ))),
            };
        }
        let objects = files.into_iter().map(|file| Ok((key(&file.path)?, file))).collect::<Result<_, Failure>>()?;
        let is_plain = entries.iter().all(|entry| entry.is_regular() && !entry.executable);
        if is_plain || *merges {
            return Ok(Plan { objects, tree: None });
        }
        let without_content = entries.into_iter().map(|entry| File { hash: String::new(), ..entry });
        Ok(Plan { objects, tree: Some((key(TREE_FILE)?, Manifest::from_entries(without_content.collect()))) })
    }

    pub async fn send(
        &self,
        plan: &Plan,
        open: &(impl Fn(&File) -> io::Result<fs::File> + Sync),
        reporter: &Reporter,
    ) -> Result<(), Failure> {
        let _activity = reporter.activity(format!("uploading the output {}", self.port.name)).shown();
        let send_all = async {
            let sends = (0..plan.objects.len()).map(|index| async move {
                let (key, file) = &plan.objects[index];
                self.send_file(key.clone(), open(file)?, reporter).await
            });
            stream::iter(sends).buffer_unordered(FILES_AT_ONCE).try_collect::<()>().await?;
            if let Some((key, manifest)) = &plan.tree {
                self.bucket.store.put(key, manifest.encode_to_vec().into()).await?;
            }
            Ok(())
        };
        send_all.await.map_err(|error| explain(error, "write", self.port))
    }

    async fn send_file(&self, key: Key, file: fs::File, reporter: &Reporter) -> anyhow::Result<()> {
        let mut file = tokio::fs::File::from_std(file);
        let part = MIN_PART_BYTES.max(file.metadata().await?.len() / MAX_PARTS);
        let mut writer =
            BufWriter::with_capacity(self.bucket.store.clone(), key, part as usize).with_max_concurrency(2);
        let mut buffer = vec![0; 1 << 20];
        let write_parts = async {
            while let length @ 1.. = file.read(&mut buffer).await? {
                writer.write_all(&buffer[..length]).await?;
                reporter.note_headway();
            }
            io::Result::Ok(())
        };
        if let Err(error) = write_parts.await {
            // Parts of an upload that is never ended are paid for.
            let _ = writer.abort().await;
            return Err(error.into());
        }
        Ok(writer.shutdown().await?)
    }

    /// Comes after [`Self::send`], so that the place is never without a result.
    pub async fn remove_all_but(&self, plan: &Plan) -> Result<(), Failure> {
        if self.port.is_file {
            return Ok(());
        }
        let Bucket { store, key, .. } = &self.bucket;
        let own: HashSet<_> = plan.objects.iter().map(|(key, _)| key).chain(plan.tree.iter().map(|it| &it.0)).collect();
        let remove = async {
            let mut stale: Vec<_> = store.list(Some(key)).map_ok(|object| object.location).try_collect().await?;
            stale.retain(|key| !own.contains(key));
            let mut removals = store.delete_stream(stream::iter(stale).map(Ok).boxed());
            while let Some(removal) = removals.next().await {
                match removal {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(())
        };
        remove.await.map_err(|error| explain(error, "remove an earlier run's files from", self.port))
    }
}
