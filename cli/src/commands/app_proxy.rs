//! Links to what runs serve: an instance's JupyterLab, and a job's `services`.

use std::io::Write;

use clap::Args;
use runyard_proto::{GetRunRequest, OpenPageRequest, Place};
use serde_json::{Map, json};

use super::{DONE, Exit, ui};
use crate::{
    connect::{Context, server_url},
    output::table,
};

#[derive(Args)]
pub struct NamedNode {
    /// The run's name
    #[arg(short, long)]
    name: String,
    /// Which of a distributed job's nodes
    #[arg(short = 'i', long, default_value_t = 0)]
    node_index: u32,
}

impl NamedNode {
    pub fn place(&self, context: &Context) -> Place {
        Place {
            workspace: context.workspace.clone(),
            run: self.name.clone(),
            node: self.node_index,
            ..Place::default()
        }
    }
}

async fn link(context: &Context, place: Place, service: String) -> anyhow::Result<String> {
    let request = OpenPageRequest {
        place: Some(place),
        service,
    };
    let mut tunnels = context.connect().await?.tunnels();
    let page = tunnels.open_page(request).await?.into_inner();
    let server = server_url(context).await?;
    let host = server
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(&*server, |(host, _)| host);
    Ok(format!("{host}:{}{}", page.port, page.path))
}

pub async fn open_instance(context: &Context, instance: String, print_only: bool) -> Exit {
    let place = Place {
        instance,
        ..Place::default()
    };
    let link = link(context, place, String::new()).await?;
    if print_only || !ui::open(&link) {
        writeln!(std::io::stdout(), "{link}")?;
    }
    DONE
}

pub async fn show_services(context: &Context, node: NamedNode) -> anyhow::Result<()> {
    let request = GetRunRequest {
        workspace: context.workspace.clone(),
        name: node.name.clone(),
    };
    let job = context
        .connect()
        .await?
        .runs()
        .get_run(request)
        .await?
        .into_inner()
        .job
        .unwrap_or_default();
    let services = job
        .command()
        .into_iter()
        .flat_map(|command| &command.services);
    let mut shown = Map::new();
    for (name, service) in services {
        if node.node_index != 0 && !service.on_all_nodes {
            continue;
        }
        let endpoint = if service.r#type().is_page() {
            link(context, node.place(context), name.clone()).await
        } else {
            Ok(format!(
                "runyard job connect-ssh -n {} -i {}",
                node.name, node.node_index
            ))
        };
        // A viewer may open some services, and not others.
        let error = endpoint.as_ref().err().map(crate::error::message);
        shown.insert(
            name.clone(),
            json!({
                "type": service.r#type().name(),
                "endpoint": endpoint.ok(),
                "error_message": error,
            }),
        );
    }
    context.output.print(shown.into(), table::fields)
}
