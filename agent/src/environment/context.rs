//! Building a user's Dockerfile from its uploaded context.

use std::{fs, io, path::Path, sync::Arc};

use futures::future::OptionFuture;
use runyard_proto::{DockerBuild, blob};

use super::{dockerfile::Dockerfile, mirrors, secrets::Counter, step};
use crate::{
    attempt::Attempt,
    docker::{BuildContext, Builder, Engine},
    failure::Failure,
    mask::Mask,
};

const SITE_MOUNT: &str = "/run/runyard";
const MAX_DOCKERFILE_BYTES: u64 = 1 << 20;

/// With the site's mirrors in its `FROM` lines.
pub(super) async fn read_dockerfile(attempt: &Attempt, build: &DockerBuild) -> Result<Dockerfile, Failure> {
    let node = &attempt.node;
    let manifest = node.cache.manifest(&node.connection, build.context.clone().unwrap_or_default().manifest()).await?;
    let file =
        manifest.files.into_iter().find(|file| file.path == build.dockerfile() && file.size <= MAX_DOCKERFILE_BYTES);
    let file =
        file.ok_or_else(|| Failure::User(format!("The build context has no {} of up to 1 MiB.", build.dockerfile())))?;
    node.cache.fetch(&node.connection, std::slice::from_ref(&file), Arc::new(|_, _| ())).await?;
    Ok(Dockerfile::new(&fs::read(node.cache.blob(&file))?).with_images(|name| mirrors::image(name, &attempt.work)))
}

pub(super) async fn build(attempt: &Attempt, engine: &Engine, build: &DockerBuild, key: &str) -> Result<(), Failure> {
    let node = &attempt.node;
    let mut dockerfile = read_dockerfile(attempt, build).await?;
    let mut additions = Vec::new();
    let counter =
        if attempt.work.secrets.is_empty() { None } else { Some(Counter::open(&attempt.work.secrets).await?) };
    if let Some(image) = site_image(attempt, engine, counter.as_ref().map(Counter::ticket).transpose()?).await? {
        additions =
            vec![format!("--mount=type=bind,from={image},target={SITE_MOUNT} "), format!(". {SITE_MOUNT}/settings; ")];
        dockerfile = dockerfile.with_before_each_command(&additions.concat());
    }
    let as_written = |text: &str| additions.iter().fold(text.to_owned(), |text, addition| text.replace(addition, ""));

    let activity = attempt.reporter.activity("downloading the build context");
    let manifest = node.cache.manifest(&node.connection, build.context.clone().unwrap_or_default().manifest()).await?;
    node.cache.fetch(&node.connection, &manifest.files, activity.on_progress()).await?;
    drop(activity);
    let (cache, path) = (node.cache.clone(), build.dockerfile().to_owned());
    let fill = move |context: &mut BuildContext| {
        append_text(context, &path, dockerfile.text().as_bytes())?;
        for folder in &manifest.empty_folders {
            context.append_data(&mut header(tar::EntryType::Directory, 0o755, 0), folder, io::empty())?;
        }
        for file in manifest.files.iter().filter(|file| file.path != path) {
            let mut header = header(tar::EntryType::Regular, if file.executable { 0o755 } else { 0o644 }, file.size);
            context.append_data(&mut header, &file.path, fs::File::open(cache.blob(file))?)?;
        }
        Ok(())
    };
    let mut mask = Mask::new(attempt.work.secrets.values());
    let log = |bytes: &[u8]| {
        let shown = str::from_utf8(bytes).map_or(bytes.into(), |text| as_written(text).into_bytes());
        attempt.write_to_journal(&mask.pass(&shown, false));
    };
    let (name, activity) =
        (engine.own_image("environment", key), attempt.reporter.activity("sending the build context to Docker"));
    let builder =
        Builder::BuildKit { ignores_cache: attempt.work.environment.as_ref().is_some_and(|spec| spec.generation > 0) };
    let built = tokio::select! {
        built = engine.build_image(&name, builder, build.dockerfile(), fill, activity.on_progress(), log) => built,
        Some(never) = OptionFuture::from(counter.as_ref().map(Counter::serve)) => match never {},
    };
    attempt.write_to_journal(&mask.pass(&[], true));
    match built {
        Err(Failure::User(answer)) => {
            let answer = as_written(&answer);
            let failure = step::failure(
                attempt,
                &format!("The Dockerfile failed ({})", runyard_proto::text::shorten(&answer, 600)),
            );
            attempt.say(format!("error: {answer}"));
            Err(failure)
        }
        built => built,
    }
}

/// An image of the node's CA bundle, proxy and index settings, and of the ticket for secrets. `RUN` steps mount it, which leaves
/// nothing of it in what they build, where build arguments would stay in the image's history.
async fn site_image(attempt: &Attempt, engine: &Engine, ticket: Option<String>) -> Result<Option<String>, Failure> {
    let site = &attempt.node.site;
    let bundle = site.ca_bundle.as_ref().map(fs::read).transpose()?;
    let mounted_bundle = Path::new(SITE_MOUNT).join("ca-bundle.crt");
    // What the Dockerfile itself sets comes first.
    let export = |(name, value): (String, String)| {
        format!("[ -n \"${{{name}:-}}\" ] || export {name}='{}'\n", value.replace('\'', r"'\''"))
    };
    let mut settings: String =
        site.variables(bundle.as_ref().map(|_| mounted_bundle.as_path())).into_iter().map(export).collect();
    let shim = ticket.as_ref().map(|_| fs::read(attempt.node.cache.shim()?)).transpose()?;
    if ticket.is_some() {
        settings += &format!(
            "runyard_secrets=$({SITE_MOUNT}/shim redeem {SITE_MOUNT}/ticket) || exit\neval \"$runyard_secrets\"\n"
        );
    }
    if settings.is_empty() {
        return Ok(None);
    }
    let bundle = bundle.unwrap_or_default();
    let key = blob::hash(&[settings.as_bytes(), &bundle, ticket.as_deref().unwrap_or_default().as_bytes()].concat());
    let name = engine.own_image("site", &key);
    let _lock = attempt.node.cache.lock(&key[..16]).await?;
    if attempt.node.cache.use_image(engine, &name).await?.is_none() {
        let dockerfile = engine.own_dockerfile("scratch", "", "/");
        let fill = move |context: &mut BuildContext| {
            append_text(context, "Dockerfile", dockerfile.as_bytes())?;
            append_text(context, "content/settings", settings.as_bytes())?;
            if let (Some(ticket), Some(shim)) = (ticket, shim) {
                append_text(context, "content/ticket", ticket.as_bytes())?;
                context.append_data(
                    &mut header(tar::EntryType::Regular, 0o755, shim.len() as u64),
                    "content/shim",
                    &shim[..],
                )?;
            }
            append_text(context, "content/ca-bundle.crt", &bundle)
        };
        engine.build_image(&name, Builder::Classic, "Dockerfile", fill, Arc::new(|_, _| ()), |_| ()).await?;
        attempt.node.cache.own_image(engine, &name).await?;
    }
    Ok(Some(name))
}

pub(super) fn append_text(context: &mut BuildContext, path: &str, content: &[u8]) -> io::Result<()> {
    context.append_data(&mut header(tar::EntryType::Regular, 0o644, content.len() as u64), path, content)
}

fn header(kind: tar::EntryType, mode: u32, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(runyard_proto::unix_millis() as u64 / 1000);
    header
}
