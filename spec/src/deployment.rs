//! Deployment files, with Azure's defaults filled in.

use std::str::FromStr;

use runyard_proto::{deployment::Kind, *};

use crate::{
    check, component, data,
    diagnostic::Result,
    environment,
    fields::Fields,
    grammar, inputs_outputs, job,
    reader::Reader,
    reference::{self, Reference},
    resources,
    yaml::Node,
};

/// The input as which a replica or a worker gets the model.
pub const MODEL: &str = "model";

/// For a file that the grammar has accepted.
pub(crate) fn read(reader: &mut Reader, root: &Node, type_name: &str) -> Result<Deployment> {
    // Azure has a batch deployment's settings at either level.
    let flat = root
        .get("settings")
        .filter(|_| type_name == "model")
        .map_or(root.clone(), |it| root.overlaid(it));
    let fields = Fields::checked(&flat, "a deployment");
    let code = |key| {
        flat.get("code_configuration")
            .and_then(|configuration| configuration.get(key))
    };
    let mut deployment = Deployment {
        name: fields.text("name")?.trim().into(),
        endpoint: fields.text("endpoint_name")?.trim().into(),
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        code: code("code")
            .map(|node| job::read_code(reader, node))
            .transpose()?
            .flatten(),
        scoring_script: code("scoring_script")
            .map_or(Ok(""), Node::text)?
            .trim()
            .replace('\\', "/"),
        environment: fields.read("environment", |node| {
            environment::read_for_job(reader, node)
        })?,
        environment_variables: inputs_outputs::read_variables(fields.get("environment_variables"))?,
        compute: fields
            .read("compute", |node| job::read_compute(reader, node))?
            .unwrap_or_default(),
        ..Deployment::default()
    };
    fields.read("model", |node| read_model(reader, node, &mut deployment))?;
    (deployment.kind, deployment.resources) = match type_name {
        "pipeline" => (Some(Kind::Pipeline(read_pipeline(reader, &flat)?)), None),
        "model" => {
            let of_worker = flat
                .get("resources")
                .map(|node| node.without(&["instance_count"]));
            let resources =
                of_worker.map(|node| resources::read(reader, &node, deployment.compute.is_empty()));
            (
                Some(Kind::Batch(read_batch(&flat)?)),
                resources.transpose()?,
            )
        }
        _ => (
            Some(Kind::Online(read_online(&flat, type_name)?)),
            Some(read_share(reader, &flat, type_name == "Managed")?),
        ),
    };
    check::deployment(&deployment)
        .map(|()| deployment)
        .map_err(|why| root.error(why))
}

fn read_model(reader: &mut Reader, node: &Node, deployment: &mut Deployment) -> Result<()> {
    let registered = |asset| {
        Some(DataInput {
            asset: Some(asset),
            ..DataInput::default()
        })
    };
    let written = match node.is_mapping() {
        true => node.clone(),
        false => match reference::read_data(reader, node)? {
            Reference::Asset(asset) => {
                deployment.model = registered(asset);
                return Ok(());
            }
            Reference::Local(path) if path.ends_with(".yml") || path.ends_with(".yaml") => {
                reader.referenced_file(node)?
            }
            _ => node.only(&[]).with("path", node.clone()),
        },
    };
    let fields = Fields::checked(&written, "a model");
    let name = AssetRef::new(fields.text("name")?.trim(), fields.text("version")?.trim());
    if fields.get("path").is_none() && !name.name.is_empty() {
        deployment.model = registered(name);
        return Ok(());
    }
    let data_type = data::read_type(&fields, &DataType::ALL[3..])?.unwrap_or(DataType::CustomModel);
    let spec = data::read_spec(reader, fields.require("path", "./model")?, data_type)?;
    (deployment.model_folder, deployment.model_name) = (data::folder_name(&spec), Some(name));
    deployment.model = Some(DataInput {
        r#type: spec.r#type,
        content: spec.content,
        ..DataInput::default()
    });
    Ok(())
}

fn number<T: FromStr>(node: Option<&Node>, key: &str, usual: T) -> Result<T> {
    node.and_then(|node| node.get(key))
        .map_or(Ok(usual), Node::whole_number)
}

fn read_online(root: &Node, type_name: &str) -> Result<OnlineSettings> {
    let (scaling, requests) = (root.get("scale_settings"), root.get("request_settings"));
    let count = number(Some(root), "instance_count", 1)?;
    let min_instances = number(scaling, "min_instances", count)?;
    let probe = |key| {
        let probe = root.get(key);
        Ok(Some(Probe {
            initial_delay_seconds: number(probe, "initial_delay", 10)?,
            period_seconds: number(probe, "period", 10)?,
            timeout_seconds: number(probe, "timeout", 2)?,
            success_threshold: number(probe, "success_threshold", 1)?,
            failure_threshold: number(probe, "failure_threshold", 30)?,
        }))
    };
    Ok(OnlineSettings {
        is_written_for_kubernetes: type_name == "Kubernetes",
        min_instances,
        max_instances: number(scaling, "max_instances", count.max(min_instances))?,
        target_utilization_percent: number(scaling, "target_utilization_percentage", 70)?,
        polling_seconds: number(scaling, "polling_interval", 1)?,
        scale_down_seconds: number(scaling, "scale_down_delay", 300)?,
        request_timeout_milliseconds: number(requests, "request_timeout_ms", 5000)?,
        max_concurrent_requests: number(requests, "max_concurrent_requests_per_instance", 1)?,
        max_queue_wait_milliseconds: number(requests, "max_queue_wait_ms", 500)?,
        liveness_probe: probe("liveness_probe")?,
        readiness_probe: probe("readiness_probe")?,
        model_mount_path: Fields::checked(root, "")
            .text("model_mount_path")?
            .trim()
            .trim_end_matches('/')
            .into(),
    })
}

/// A share is also a limit here, so `limits` comes before `requests`.
fn read_share(reader: &mut Reader, root: &Node, is_managed: bool) -> Result<JobResources> {
    let sides = ["requests", "limits"]
        .into_iter()
        .filter_map(|side| root.get("resources")?.get(side));
    let share = resources::read(
        reader,
        &sides.fold(root.only(&[]), |share, side| share.overlaid(side)),
        false,
    )?;
    let is_serverless = is_managed && root.get("compute").is_none();
    let size = root
        .get("instance_type")
        .map(|node| resources::read_type(reader, node, is_serverless))
        .transpose()?;
    Ok(JobResources {
        instance_type: size.unwrap_or_default(),
        ..share
    })
}

fn read_batch(flat: &Node) -> Result<BatchSettings> {
    let (fields, retries, own) = (
        Fields::checked(flat, ""),
        flat.get("retry_settings"),
        Some(flat),
    );
    let action = fields.read("output_action", |node| {
        grammar::choose(node, ["append_row", "summary_only"].into_iter())
    });
    let file_name = fields
        .read("output_file_name", Node::text)?
        .unwrap_or("predictions.csv")
        .trim();
    Ok(BatchSettings {
        instance_count: number(
            flat.get("resources"),
            "instance_count",
            number(own, "instance_count", 1)?,
        )?,
        processes: number(own, "max_concurrency_per_instance", 1)?,
        mini_batch_size: number(own, "mini_batch_size", 10)?,
        max_retries: number(retries, "max_retries", 3)?,
        timeout_seconds: number(retries, "timeout", 30)?,
        error_threshold: Some(crate::composite::threshold(number(
            own,
            "error_threshold",
            0,
        )?)),
        logging_level: fields.text("logging_level")?.trim().to_lowercase(),
        output_file_name: if action? == Some("summary_only") {
            ""
        } else {
            file_name
        }
        .into(),
    })
}

fn read_pipeline(reader: &mut Reader, root: &Node) -> Result<PipelineSettings> {
    let settings = root.get("settings").map_or("{}".into(), |settings| {
        component::json(settings).to_string()
    });
    let mut pipeline = PipelineSettings {
        settings,
        ..PipelineSettings::default()
    };
    let Some(node) = root.get("component") else {
        return Ok(pipeline);
    };
    let written = match node.is_mapping() {
        true => node.clone(),
        false => match reference::read(reader, node, "name a file that holds it")? {
            Reference::Asset(asset) => {
                return Ok(PipelineSettings {
                    asset: Some(asset),
                    ..pipeline
                });
            }
            _ => reader.referenced_file(node)?,
        },
    };
    let type_name = if written.get("jobs").is_some() {
        "pipeline"
    } else {
        "command"
    };
    pipeline.component = Some(component::read_spec(reader, &written, type_name)?);
    Ok(pipeline)
}
