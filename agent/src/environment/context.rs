//! Building a user's Dockerfile from its uploaded context.

use std::{collections::HashMap, fs, io, sync::Arc};

use futures::future::OptionFuture;
use runyard_proto::{DockerBuild, EnvironmentSpec, Manifest};

use super::{
    dockerfile::Dockerfile,
    images, mirrors,
    secrets::SecretServer,
    site_image::{additions, site_image},
    step::Diagnosis,
};
use crate::{
    attempt::Attempt,
    cache::Cache,
    docker::{BuildContext, Builder, Docker},
    failure::{Failure, says_disk_is_full},
    mask::Mask,
};

const MAX_DOCKERFILE_BYTES: u64 = 1 << 20;

/// Reads the Dockerfile, and puts the site's mirrors in its `FROM` lines.
pub(super) async fn read_dockerfile(
    attempt: &Attempt,
    docker: &Docker,
    build: &DockerBuild,
) -> Result<Dockerfile, Failure> {
    let node = &attempt.node;
    let manifest = context_manifest(attempt, build).await?;
    let file = manifest
        .files
        .into_iter()
        .find(|file| file.path == build.dockerfile() && file.size <= MAX_DOCKERFILE_BYTES);
    let file = file.ok_or_else(|| {
        Failure::User(format!(
            "The build context has no {} of up to 1 MiB.",
            build.dockerfile()
        ))
    })?;
    node.cache
        .fetch(
            &node.connection,
            std::slice::from_ref(&file),
            Arc::new(|_, _| ()),
        )
        .await?;

    let dockerfile = Dockerfile::new(&fs::read(node.cache.blob(&file))?);
    let dockerfile = dockerfile.with_images(|name| mirrors::image(name, &attempt.work));
    let spec = attempt.work.environment.clone().unwrap_or_default();
    let mut refreshed = HashMap::new();
    for name in dockerfile.base_images() {
        refreshed.insert(
            name.clone(),
            images::refreshed(attempt, docker, &spec, name).await?,
        );
    }
    Ok(dockerfile.with_images(|name| refreshed.get(name).map_or(name, String::as_str).into()))
}

pub(super) async fn build(
    attempt: &Attempt,
    docker: &Docker,
    build: &DockerBuild,
    key: &str,
) -> Result<(), Failure> {
    let node = &attempt.node;
    let dockerfile = read_dockerfile(attempt, docker, build).await?;
    require_usable_sources(attempt, docker, &dockerfile).await?;

    let secret_server = if attempt.work.secrets.is_empty() {
        None
    } else {
        Some(SecretServer::open(&attempt.work.secrets).await?)
    };
    let firewall = attempt.firewall().await?;
    let ticket = secret_server
        .as_ref()
        .map(SecretServer::ticket)
        .transpose()?;
    let site_image = site_image(attempt, docker, ticket, firewall.as_ref()).await?;
    let additions = additions(&site_image, firewall.is_some());
    let dockerfile = dockerfile.with_additions(&additions);

    // What the user reads should show the Dockerfile without Runyard's additions.
    let as_written = |text: &str| {
        text.replace(&additions.flags, "")
            .replace(&additions.script, "")
            .replace(&additions.wrapper, "")
    };

    let activity = attempt.reporter.activity("downloading the build context");
    let manifest = context_manifest(attempt, build).await?;
    node.cache
        .fetch(&node.connection, &manifest.files, activity.on_progress())
        .await?;
    drop(activity);
    let cache = node.cache.clone();
    let path = build.dockerfile().to_owned();
    let fill = move |context: &mut BuildContext| {
        write_context(context, &cache, &manifest, &path, &dockerfile)
    };

    let mut mask = Mask::new(&attempt.hidden());
    let log = |bytes: &[u8]| {
        let shown = match str::from_utf8(bytes) {
            Ok(text) => as_written(text).into_bytes(),
            Err(_) => bytes.into(),
        };
        attempt.write_to_log(&mask.pass(&shown, false));
    };
    let name = docker.own_image("environment", key);
    let activity = attempt
        .reporter
        .activity("sending the build context to Docker");
    let builder = Builder::BuildKit {
        ignores_cache: attempt
            .work
            .environment
            .as_ref()
            .is_some_and(|spec| spec.generation > 0),
        workspace: &attempt.work.workspace,
        owner: &attempt.work.owner,
    };
    let built = tokio::select! {
        built = docker.build_image(&name, builder, build.dockerfile(), fill, activity.on_progress(), log) => built,
        Some(never) = OptionFuture::from(secret_server.as_ref().map(SecretServer::serve)) => match never {},
    };
    attempt.write_to_log(&mask.pass(&[], true));

    match built {
        Err(Failure::User(answer) | Failure::DiskFull(answer)) => {
            let answer = as_written(&answer);
            let quoted = runyard_proto::text::shorten(&answer, 600);
            let mut diagnosis = Diagnosis::of_build(&attempt.folder);
            diagnosis.is_disk_full |= says_disk_is_full(&quoted);
            attempt.log_system(format!("error: {answer}"));
            Err(diagnosis.into_failure(&format!("The Dockerfile failed ({quoted})")))
        }
        built => built,
    }
}

async fn context_manifest(attempt: &Attempt, build: &DockerBuild) -> anyhow::Result<Manifest> {
    let context = build.context.clone().unwrap_or_default();
    attempt
        .node
        .cache
        .manifest(&attempt.node.connection, context.manifest())
        .await
}

/// The manifest's files must be in the cache. `dockerfile` replaces the file at `dockerfile_path`.
fn write_context(
    context: &mut BuildContext,
    cache: &Cache,
    manifest: &Manifest,
    dockerfile_path: &str,
    dockerfile: &Dockerfile,
) -> io::Result<()> {
    append_text(context, dockerfile_path, dockerfile.text().as_bytes())?;
    for folder in &manifest.empty_folders {
        let mut header = header(tar::EntryType::Directory, 0o755, 0);
        context.append_data(&mut header, folder, io::empty())?;
    }
    for file in manifest
        .files
        .iter()
        .filter(|file| file.path != dockerfile_path)
    {
        let mode = if file.executable { 0o755 } else { 0o644 };
        let mut header = header(tar::EntryType::Regular, mode, file.size);
        context.append_data(&mut header, &file.path, fs::File::open(cache.blob(file))?)?;
    }
    Ok(())
}

/// Docker reads a Dockerfile's images and downloads itself, with the node's rights.
async fn require_usable_sources(
    attempt: &Attempt,
    docker: &Docker,
    dockerfile: &Dockerfile,
) -> Result<(), Failure> {
    let is_name = |name: &String| {
        !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c))
    };
    // A short word is a stage's name or number, although the engine would take it for the start of an id.
    for name in dockerfile
        .possible_images()
        .into_iter()
        .filter(|name| is_name(name) && name.len() > 3)
    {
        images::require_usable(attempt, docker, &EnvironmentSpec::default(), &name).await?;
    }
    for url in dockerfile
        .downloads()
        .iter()
        .filter_map(|url| url.parse().ok())
    {
        attempt
            .require_open_address(url, "the Dockerfile's ADD")
            .await?;
    }
    Ok(())
}

pub(super) fn append_text(
    context: &mut BuildContext,
    path: &str,
    content: &[u8],
) -> io::Result<()> {
    context.append_data(
        &mut header(tar::EntryType::Regular, 0o644, content.len() as u64),
        path,
        content,
    )
}

pub(super) fn header(kind: tar::EntryType, mode: u32, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(runyard_proto::unix_millis() as u64 / 1000);
    header
}
