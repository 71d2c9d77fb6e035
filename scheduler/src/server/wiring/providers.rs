//! The providers, each under its name.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::Core;
use crate::{
    config::providers::{KUBERNETES, LOCAL, ProviderSettings},
    controllers::{nodes, pods::PodController},
    providers::{Provider, Providers, command::CommandProvider, local::LocalProvider},
};

const EXITS_CAPACITY: usize = 64;

pub(super) fn providers(core: &Core, pods: Arc<PodController>) -> anyhow::Result<Providers> {
    let Core {
        host,
        installation,
        config,
        ..
    } = core;
    let mut providers = Providers::default();
    providers.insert(LOCAL, Arc::new(local_provider(core)?));
    providers.insert(KUBERNETES, pods);
    for (name, settings) in &config.providers {
        let provider: Arc<dyn Provider> = match settings {
            ProviderSettings::Pool { .. } => continue,
            ProviderSettings::Command(settings) => Arc::new(CommandProvider::new(
                host,
                installation,
                config,
                settings.clone(),
            )),
        };
        providers.insert(name, provider);
    }
    Ok(providers)
}

fn local_provider(core: &Core) -> anyhow::Result<LocalProvider> {
    let (exit_sender, exits) = mpsc::channel(EXITS_CAPACITY);
    let provider = LocalProvider::new(
        &core.host,
        &core.installation,
        &core.config,
        exit_sender,
        core.term.shutdown.clone(),
    )?;
    core.term
        .spawn(nodes::report_exits(exits, core.planner.clone()));
    Ok(provider)
}
