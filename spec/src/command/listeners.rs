//! The listeners that an agent starts for a job's `services`.

use runyard_proto::{CommandJob, Listener, Service, ServiceType};
use runyard_text::shell_word;

pub(super) fn listeners(job: &CommandJob) -> Vec<Listener> {
    job.services
        .iter()
        .filter(|(_, service)| service.r#type().is_page())
        .map(|(name, service)| Listener {
            name: name.clone(),
            port: service.port,
            script: start_script(service),
            on_all_nodes: service.on_all_nodes,
        })
        .collect()
}

/// Empty for a custom service, which the job starts itself.
fn start_script(service: &Service) -> String {
    if service.r#type() == ServiceType::Unspecified {
        return String::new();
    }
    let log_dir = if service.log_dir.is_empty() {
        "."
    } else {
        &service.log_dir
    };
    format!(
        r#"exec "$(command -v python || echo python3)" "$RUNYARD_PROGRAMS/service.py" {} {}"#,
        service.r#type().name(),
        shell_word(log_dir)
    )
}
