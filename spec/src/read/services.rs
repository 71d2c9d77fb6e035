//! A job's `services`.

use std::collections::BTreeMap;

use runyard_proto::{Service, ServiceType};

use super::fields::Fields;
use crate::{
    diagnostic::Result,
    grammar::{self, Context},
    yaml::Node,
};

const TYPES: [ServiceType; 5] = [
    ServiceType::JupyterLab,
    ServiceType::TensorBoard,
    ServiceType::Ssh,
    ServiceType::VsCode,
    ServiceType::Unspecified,
];
/// Azure adds these to every job, and they come back in what `az ml job show` prints.
const ADDED_BY_AZURE: [&str; 2] = ["studio", "tracking"];

pub(crate) fn read(context: &mut Context, node: &Node) -> Result<BTreeMap<String, Service>> {
    let mut services = BTreeMap::new();
    for entry in node.entries()?.iter().filter(|entry| !entry.node.is_null()) {
        let fields = Fields::checked(&entry.node, "a service");
        let written = fields.get("type");
        if written.is_some_and(|node| node.choice(&ADDED_BY_AZURE).is_ok()) {
            continue;
        }
        let service_type = written.map(|node| read_type(context, node));
        let service = Service {
            r#type: service_type.unwrap_or_default().into(),
            port: fields.read("port", Node::whole_number)?.unwrap_or(0),
            log_dir: fields.text("log_dir")?,
            on_all_nodes: fields.text("nodes")?.trim().eq_ignore_ascii_case("all"),
        };
        services.insert(entry.key.clone(), service);
    }
    Ok(services)
}

fn read_type(context: &mut Context, node: &Node) -> ServiceType {
    match grammar::choose(node, TYPES.into_iter().map(ServiceType::name)) {
        Ok(name) => TYPES
            .into_iter()
            .find(|known| known.name() == name)
            .unwrap_or_default(),
        Err(error) => {
            context.refuse_at_submit(error);
            ServiceType::Unspecified
        }
    }
}
