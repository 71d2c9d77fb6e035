//! The images that jobs name and that builds start from.

use std::fs;

use runyard_proto::{EnvironmentSpec, blob};

use super::mirrors;
use crate::{attempt::Attempt, docker::Engine, failure::Failure};

/// Returns its id. An image that the engine has is used with no call to a registry.
pub(super) async fn ensure(attempt: &Attempt, engine: &Engine, name: &str) -> Result<String, Failure> {
    match attempt.node.cache.use_image(engine, name).await? {
        Some(id) => Ok(id),
        None => pull(attempt, engine, name, true).await,
    }
}

async fn pull(attempt: &Attempt, engine: &Engine, name: &str, is_new: bool) -> Result<String, Failure> {
    let activity = attempt.reporter.activity(format!("pulling {name}")).shown();
    let id = engine.pull(name, activity.on_progress()).await?;
    // An image that someone else put here stays theirs, and is never evicted.
    if is_new {
        attempt.node.cache.own_image(engine, name).await?;
        attempt.say(format!("Pulled {name} ({id:.19})."));
    }
    Ok(id)
}

/// After `--rebuild`, each machine asks the registry once whether the tag has moved.
pub(super) async fn refresh(
    attempt: &Attempt,
    engine: &Engine,
    spec: &EnvironmentSpec,
    name: &str,
) -> Result<(), Failure> {
    if spec.generation == 0 || engine.is_own_image(name) || spec.pinned_image.is_some() {
        return Ok(());
    }
    let folder = attempt.node.cache.path("refreshed");
    let mark = folder.join(blob::hash(format!("{} {name}", spec.recipe_key()).as_bytes()));
    if let Some(old) = engine.image_id(name).await?.filter(|_| !mark.exists()) {
        let was_own = attempt.node.cache.owns_image(name);
        match pull(attempt, engine, name, was_own).await {
            Ok(new) if new == old => attempt.say(format!("The newest {name} is the one that was here.")),
            Ok(new) => attempt.say(format!("The newest {name} is another, {new:.19}.")),
            // It may never have come from a registry.
            Err(failure) => attempt
                .say(format!("The {name} that was here is used, since no newer one could be asked for. {failure}")),
        }
    }
    Ok(fs::create_dir_all(folder).and(fs::write(mark, ""))?)
}

/// What `spec.image` stands for on this node. For a rerun, that is the first run's image wherever it can still be had.
pub(super) async fn choose(attempt: &Attempt, engine: &Engine, spec: &EnvironmentSpec) -> Result<String, Failure> {
    let name = mirrors::image(&spec.image, &attempt.work);
    let Some(pinned) = &spec.pinned_image else { return Ok(name) };
    if engine.image_id(&name).await?.as_ref() == Some(&pinned.id) {
        return Ok(name);
    }
    if engine.image_id(&pinned.id).await?.is_some() {
        return Ok(pinned.id.clone());
    }
    if pinned.digest.is_empty() {
        let message = format!(
            "The first run's image ({name}, {:.19}) is not on this node, and came from no registry. Use `runyard job rerun --rebuild` to take {name} as it is now.",
            pinned.id
        );
        return Err(Failure::User(message));
    }
    Ok(pinned.digest.clone())
}
