//! The verbs of `runyard compute` for instances.

use clap::Args;
use runyard_proto::{
    Instance, InstanceName, InstanceState, PutInstanceRequest, SwitchInstanceRequest,
};

use crate::{
    commands::{DONE, Exit, endpoint::rollout},
    connect::Context,
    error::{is_not_found, refused},
    load,
    output::{instance, json, table},
    terminal,
};

#[derive(Args)]
pub struct StopArguments {
    /// The instance's name
    #[arg(short, long)]
    name: String,
    /// Also if it has jobs, which are canceled
    #[arg(long)]
    force: bool,
}

async fn get(context: &Context, name: &str) -> anyhow::Result<Instance> {
    Ok(context
        .connect()
        .await?
        .instances()
        .get_instance(InstanceName { name: name.into() })
        .await?
        .into_inner())
}

/// `None` if no instance has the name.
pub async fn find(context: &Context, name: &str) -> anyhow::Result<Option<Instance>> {
    match get(context, name).await {
        Err(error) if is_not_found(&error) => Ok(None),
        found => found.map(Some),
    }
}

/// Adds `state` to the instances among these computes that the user may see. Returns whether there are any.
pub async fn add_states(context: &Context, computes: &mut [serde_json::Value]) -> bool {
    for compute in computes
        .iter_mut()
        .filter(|compute| compute["type"] == "computeinstance")
    {
        if let Ok(found) = get(context, compute["name"].as_str().unwrap_or_default()).await {
            compute["state"] = instance::json(&found)["state"].take();
        }
    }
    computes.iter().any(|compute| !compute["state"].is_null())
}

fn name_of(instance: &Instance) -> String {
    instance
        .compute
        .as_ref()
        .map(|compute| compute.name.clone())
        .unwrap_or_default()
}

/// Waits until the instance has started or stopped.
async fn wait_for_transition(context: &Context, instance: Instance) -> anyhow::Result<Instance> {
    let name = name_of(&instance);
    let waiting_for = |instance: &Instance| match instance.state() {
        InstanceState::Starting => Some(instance.reason.clone()),
        InstanceState::Stopping => Some("It is stopping.".into()),
        _ => None,
    };
    let is_under_way = waiting_for(&instance).is_some();
    let latest = rollout::wait(
        context,
        instance,
        async || get(context, &name).await,
        waiting_for,
    )
    .await?;
    if is_under_way && latest.state() == InstanceState::Failed {
        let hint = format!(
            "see `runyard job logs -n {}`, and then use `runyard compute start -n {name}`",
            latest.run
        );
        return Err(refused(
            format!("{name} has failed. {}", latest.reason),
            hint,
        ));
    }
    Ok(latest)
}

pub async fn put(context: &Context, mut new: Instance) -> anyhow::Result<Instance> {
    let connection = context.connect().await?;
    load::upload(&connection, new.contents_mut()).await?;
    let request = PutInstanceRequest {
        workspace: context.workspace.clone(),
        instance: Some(new),
    };
    let stored = connection.instances().put_instance(request).await?;
    wait_for_transition(context, stored.into_inner()).await
}

/// For `runyard run`, which leaves an existing instance as it is.
pub async fn get_or_create(context: &Context, new: Instance) -> anyhow::Result<()> {
    let (name, verb) = match find(context, &name_of(&new)).await? {
        Some(found) => (name_of(&found), "Found"),
        None => (name_of(&put(context, new).await?), "Created"),
    };
    terminal::step(
        verb,
        format!("instance {name}; `runyard compute open -n {name}` opens it"),
    );
    Ok(())
}

pub async fn start(context: &Context, name: String) -> Exit {
    let request = SwitchInstanceRequest {
        name,
        start: true,
        ..Default::default()
    };
    switch(context, request).await
}

pub async fn stop(
    context: &Context,
    StopArguments { name, force }: StopArguments,
    start: bool,
) -> Exit {
    let request = SwitchInstanceRequest {
        name,
        stop: true,
        start,
        force,
    };
    switch(context, request).await
}

async fn switch(context: &Context, request: SwitchInstanceRequest) -> Exit {
    let switched = context
        .connect()
        .await?
        .instances()
        .switch_instance(request)
        .await?
        .into_inner();
    print(context, wait_for_transition(context, switched).await?).await
}

pub async fn delete(context: &Context, name: &str, is_confirmed: bool) -> anyhow::Result<()> {
    if !is_confirmed {
        let hint = format!("add `--yes`, or keep the folder with `runyard compute stop -n {name}`");
        return Err(refused(
            format!("deleting {name} also deletes its home folder"),
            hint,
        ));
    }
    let request = InstanceName { name: name.into() };
    let mut instances = context.connect().await?.instances();
    instances.delete_instance(request).await?;
    Ok(())
}

/// The JSON also has the fields that every compute has.
pub async fn print(context: &Context, shown: Instance) -> Exit {
    let compute = super::get_compute(&context.connect().await?, &name_of(&shown)).await?;
    let own = instance::json(&shown);
    let merged = json::merged(json::compute(&compute), own.clone());
    context.output.print(merged, |_| table::fields(&own))?;
    DONE
}
