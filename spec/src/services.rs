//! A job's `services`.

use std::collections::BTreeMap;

use runyard_proto::{CommandJob, Listener, Service, ServiceType, text::shell_word};

use crate::{diagnostic::Result, fields::Fields, grammar, reader::Reader, yaml::Node};

const TYPES: [ServiceType; 5] = [
    ServiceType::JupyterLab,
    ServiceType::TensorBoard,
    ServiceType::Ssh,
    ServiceType::VsCode,
    ServiceType::Unspecified,
];
/// Azure adds these to every job, and they come back in what `az ml job show` prints.
const AZURES_OWN: [&str; 2] = ["studio", "tracking"];

pub(crate) fn read(reader: &mut Reader, node: &Node) -> Result<BTreeMap<String, Service>> {
    let mut services = BTreeMap::new();
    for entry in node.entries()?.iter().filter(|entry| !entry.node.is_null()) {
        let fields = Fields::checked(&entry.node, "a service");
        let written = fields.get("type");
        if written.is_some_and(|node| node.choice(&AZURES_OWN).is_ok()) {
            continue;
        }
        let name = written
            .map(|node| grammar::choose(node, TYPES.into_iter().map(ServiceType::name)))
            .transpose();
        let name = name
            .map_err(|error| reader.refuse_at_submit(error))
            .unwrap_or_default();
        let service = Service {
            r#type: TYPES
                .into_iter()
                .find(|it| Some(it.name()) == name)
                .unwrap_or_default()
                .into(),
            port: fields.read("port", Node::whole_number)?.unwrap_or(0),
            log_dir: fields.text("log_dir")?,
            on_all_nodes: fields.text("nodes")?.trim().eq_ignore_ascii_case("all"),
        };
        services.insert(entry.key.clone(), service);
    }
    Ok(services)
}

pub(crate) fn listeners(job: &CommandJob) -> Vec<Listener> {
    let listener = |(name, service): (&String, &Service)| Listener {
        name: name.clone(),
        port: service.port,
        script: match service.r#type() {
            ServiceType::Unspecified => String::new(),
            other => format!(
                r#"exec "$(command -v python || echo python3)" "$RUNYARD_PROGRAMS/service.py" {} {}"#,
                other.name(),
                shell_word(if service.log_dir.is_empty() {
                    "."
                } else {
                    &service.log_dir
                })
            ),
        },
        on_all_nodes: service.on_all_nodes,
    };
    job.services
        .iter()
        .filter(|(_, service)| service.r#type().is_page())
        .map(listener)
        .collect()
}
