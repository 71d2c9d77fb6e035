//! Putting deployments in place, and waiting for them.

use std::time::Duration;

use runyard_proto::{Deployment, Endpoint, ProvisioningState, PutDeploymentRequest};
use runyard_text as text;

use crate::{
    commands::endpoint::{self, deployment},
    connect::{Context, server_url},
    error::refused,
    load,
    terminal::{self, StatusLine},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Polls until `waiting_for` gives no reason to wait, and shows the reason meanwhile.
pub async fn wait<T>(
    context: &Context,
    mut latest: T,
    poll: impl AsyncFn() -> anyhow::Result<T>,
    waiting_for: impl Fn(&T) -> Option<String>,
) -> anyhow::Result<T> {
    let line = StatusLine::new();
    let mut last_wording = String::new();
    context.is_committed.set(true);
    while let Some(reason) = waiting_for(&latest) {
        if !context.waits {
            break;
        }
        let reason = text::printable(reason.lines().next().unwrap_or_default());
        line.show(&reason, 0, 0);
        // A log gets a line only when the words change: counts and times change all along.
        let wording: String = reason.chars().filter(|c| !c.is_ascii_digit()).collect();
        if wording != last_wording && !reason.is_empty() && !console::user_attended_stderr() {
            terminal::step("Waiting", &reason);
        }
        last_wording = wording;
        tokio::time::sleep(POLL_INTERVAL).await;
        latest = context.retry(|| 0, async |_| poll().await).await?;
    }
    Ok(latest)
}

pub async fn deploy(
    context: &Context,
    mut new: Deployment,
    takes_over: bool,
) -> anyhow::Result<Deployment> {
    let connection = context.connect().await?;
    let endpoint_name = new.endpoint.clone();
    let name = new.name.clone();
    endpoint::get(context, &endpoint_name, new.online().is_none()).await?;
    load::upload(&connection, new.contents_mut()).await?;
    let request = PutDeploymentRequest {
        workspace: context.workspace.clone(),
        deployment: Some(new),
        takes_over,
    };
    let put = connection
        .endpoints()
        .put_deployment(request)
        .await?
        .into_inner();

    let waiting_for = |deployment: &Deployment| {
        matches!(
            deployment.state(),
            ProvisioningState::Creating | ProvisioningState::Updating
        )
        .then(|| deployment.reason.clone())
    };
    let poll = async || deployment::get(context, &endpoint_name, &name, false).await;
    let done = wait(context, put, poll, waiting_for).await?;
    if done.state() == ProvisioningState::Failed {
        let kept = if done.replicas.iter().any(|replica| replica.is_outdated) {
            "what ran before goes on; "
        } else {
            ""
        };
        let hint = format!(
            "{kept}see the whole log with `runyard online-deployment get-logs -e {endpoint_name} -n {name}`"
        );
        return Err(refused(
            format!("the deployment {name} has failed. {}", done.reason),
            hint,
        ));
    }
    Ok(done)
}

/// For `runyard run`. An endpoint that sends its requests nowhere sends them to its first deployment.
pub async fn set_up(
    context: &Context,
    endpoints: Vec<Endpoint>,
    deployments: Vec<Deployment>,
) -> anyhow::Result<()> {
    for new in &endpoints {
        endpoint::put(context, endpoint::without_deployments(new.clone())).await?;
    }
    for new in deployments {
        let target = endpoint::get(context, &new.endpoint, new.online().is_none()).await?;
        let is_unused = target.default_deployment.is_empty()
            && target.traffic.values().all(|share| *share == 0);
        let name = deploy(context, new, is_unused).await?.name;
        let place = if target.is_batch {
            target.name
        } else {
            server_url(context).await? + &target.scoring_path
        };
        terminal::step("Deployed", format!("{name} to {place}"));
    }
    for new in endpoints {
        if new != endpoint::without_deployments(new.clone()) {
            endpoint::put(context, new).await?;
        }
    }
    Ok(())
}
