//! The verbs of `runyard compute` for instances.

use clap::Args;
use runyard_proto::{
    GetComputeRequest, Instance, InstanceName, InstanceState, PutInstanceRequest,
    SwitchInstanceRequest,
};
use tonic::Code;

use crate::{
    commands::{DONE, Exit, endpoint::rollout},
    connect::Context,
    error::refused,
    load,
    output::{instance, json, table},
    terminal,
};

#[derive(Args)]
pub struct Stopping {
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
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|it: &tonic::Status| it.code() == Code::NotFound) =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// To the instances among these computes that the user may see. Returns whether there are any.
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

/// Waits until it has started or stopped.
async fn settle(context: &Context, instance: Instance) -> anyhow::Result<Instance> {
    let name = name_of(&instance);
    let waiting_for = |it: &Instance| match it.state() {
        InstanceState::Starting => Some(it.reason.clone()),
        InstanceState::Stopping => Some("It is stopping.".into()),
        _ => None,
    };
    let is_under_way = waiting_for(&instance).is_some();
    let settled = rollout::wait(
        context,
        instance,
        async || get(context, &name).await,
        waiting_for,
    )
    .await?;
    if is_under_way && settled.state() == InstanceState::Failed {
        let hint = format!(
            "see `runyard job logs -n {}`, and then use `runyard compute start -n {name}`",
            settled.run
        );
        return Err(refused(
            format!("{name} has failed. {}", settled.reason),
            hint,
        ));
    }
    Ok(settled)
}

pub async fn put(context: &Context, mut new: Instance) -> anyhow::Result<Instance> {
    let connection = context.connect().await?;
    load::upload(&connection, new.contents_mut()).await?;
    let request = PutInstanceRequest {
        workspace: context.workspace.clone(),
        instance: Some(new),
    };
    settle(
        context,
        connection
            .instances()
            .put_instance(request)
            .await?
            .into_inner(),
    )
    .await
}

/// For `runyard run`, which leaves one that exists as it is.
pub async fn get_or_create(context: &Context, new: Instance) -> anyhow::Result<()> {
    let (name, word) = match find(context, &name_of(&new)).await? {
        Some(found) => (name_of(&found), "Found"),
        None => (name_of(&put(context, new).await?), "Created"),
    };
    terminal::step(
        word,
        format!("instance {name}; `runyard compute open -n {name}` opens it"),
    );
    Ok(())
}

pub async fn start(context: &Context, name: String) -> Exit {
    switch(
        context,
        SwitchInstanceRequest {
            name,
            start: true,
            ..<_>::default()
        },
    )
    .await
}

pub async fn stop(context: &Context, Stopping { name, force }: Stopping, start: bool) -> Exit {
    switch(
        context,
        SwitchInstanceRequest {
            name,
            stop: true,
            start,
            force,
        },
    )
    .await
}

async fn switch(context: &Context, request: SwitchInstanceRequest) -> Exit {
    let switched = context
        .connect()
        .await?
        .instances()
        .switch_instance(request)
        .await?
        .into_inner();
    print(context, settle(context, switched).await?).await
}

pub async fn delete(context: &Context, name: &str, is_sure: bool) -> anyhow::Result<()> {
    if !is_sure {
        let hint = format!("add `--yes`, or keep the folder with `runyard compute stop -n {name}`");
        return Err(refused(
            format!("deleting {name} also deletes its home folder"),
            hint,
        ));
    }
    Ok(context
        .connect()
        .await?
        .instances()
        .delete_instance(InstanceName { name: name.into() })
        .await
        .map(drop)?)
}

/// With the fields that every compute has.
pub async fn print(context: &Context, shown: Instance) -> Exit {
    let compute = context
        .connect()
        .await?
        .computes()
        .get_compute(GetComputeRequest {
            name: name_of(&shown),
        })
        .await?;
    let own = instance::json(&shown);
    context
        .output
        .print(
            json::merged(json::compute(compute.get_ref()), own.clone()),
            |_| table::fields(&own),
        )
        .and(DONE)
}
