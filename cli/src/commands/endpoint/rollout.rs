//! Putting deployments in place, and waiting for them.

use std::time::Duration;

use runyard_proto::{Deployment, Endpoint, ProvisioningState, PutDeploymentRequest, text};

use crate::{
    commands::{endpoint, endpoint::deployment},
    connect::{Context, server_url},
    error::refused,
    load,
    terminal::{self, StatusLine},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Looks until `waiting_for` has nothing to say, and shows what it says meanwhile.
pub async fn wait<T>(
    context: &Context,
    mut latest: T,
    look: impl AsyncFn() -> anyhow::Result<T>,
    waiting_for: impl Fn(&T) -> Option<String>,
) -> anyhow::Result<T> {
    let (line, mut last) = (StatusLine::new(), String::new());
    context.is_committed.set(true);
    while let Some(reason) = waiting_for(&latest).filter(|_| context.waits) {
        let reason = text::printable(reason.lines().next().unwrap_or_default());
        line.show(&reason, 0, 0);
        // A log needs only the news, and counts and times change all along.
        let gist: String = reason.chars().filter(|c| !c.is_ascii_digit()).collect();
        if std::mem::replace(&mut last, gist) != last
            && !reason.is_empty()
            && !console::user_attended_stderr()
        {
            terminal::step("Waiting", &reason);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        latest = context.retry(|| 0, async |_| look().await).await?;
    }
    Ok(latest)
}

pub async fn deploy(
    context: &Context,
    mut new: Deployment,
    takes_over: bool,
) -> anyhow::Result<Deployment> {
    let (connection, of, name) = (
        context.connect().await?,
        new.endpoint.clone(),
        new.name.clone(),
    );
    endpoint::get(context, &of, new.online().is_none()).await?;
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
    let waiting_for = |it: &Deployment| {
        matches!(
            it.state(),
            ProvisioningState::Creating | ProvisioningState::Updating
        )
        .then(|| it.reason.clone())
    };
    let done = wait(
        context,
        put,
        async || deployment::get(context, &of, &name, false).await,
        waiting_for,
    )
    .await?;
    if done.state() == ProvisioningState::Failed {
        let kept = if done.replicas.iter().any(|it| it.is_outdated) {
            "what ran before goes on; "
        } else {
            ""
        };
        let hint = format!(
            "{kept}see the whole log with `runyard online-deployment get-logs -e {of} -n {name}`"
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
        let of = endpoint::get(context, &new.endpoint, new.online().is_none()).await?;
        let is_unused =
            of.default_deployment.is_empty() && of.traffic.values().all(|share| *share == 0);
        let name = deploy(context, new, is_unused).await?.name;
        let place = if of.is_batch {
            of.name
        } else {
            server_url(context).await? + &of.scoring_path
        };
        terminal::step("Deployed", format!("{name} to {place}"));
    }
    for new in endpoints
        .into_iter()
        .filter(|new| *new != endpoint::without_deployments(new.clone()))
    {
        endpoint::put(context, new).await?;
    }
    Ok(())
}
