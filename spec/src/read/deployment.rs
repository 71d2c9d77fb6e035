//! Deployment files, with Azure's defaults filled in.

use std::str::FromStr;

use runyard_proto::{deployment::Kind, *};

use super::{
    component, composite, data, environment, fields::Fields, inputs_outputs, job, resources,
};
use crate::{
    check,
    diagnostic::Result,
    grammar::{
        self, Context,
        reference::{self, Reference},
    },
    yaml::Node,
};

/// For a file that the grammar has accepted.
pub(crate) fn read(context: &mut Context, root: &Node, type_name: &str) -> Result<Deployment> {
    // Azure has a batch deployment's settings at either level.
    let flat = match root.get("settings") {
        Some(settings) if type_name == "model" => root.overlaid(settings),
        _ => root.clone(),
    };
    let fields = Fields::checked(&flat, "a deployment");
    let code = |key| flat.get_nested("code_configuration", key);
    let mut deployment = Deployment {
        name: fields.text("name")?.trim().into(),
        endpoint: fields.text("endpoint_name")?.trim().into(),
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        code: code("code")
            .map(|node| job::read_code(context, node))
            .transpose()?
            .flatten(),
        scoring_script: code("scoring_script")
            .map_or(Ok(""), Node::text)?
            .trim()
            .replace('\\', "/"),
        environment: fields.read("environment", |node| {
            environment::read_for_job(context, node)
        })?,
        environment_variables: inputs_outputs::read_variables(fields.get("environment_variables"))?,
        compute: fields
            .read("compute", |node| job::read_compute(context, node))?
            .unwrap_or_default(),
        ..Deployment::default()
    };
    if let Some(model) = fields.get("model") {
        read_model(context, model, &mut deployment)?;
    }

    match type_name {
        "pipeline" => deployment.kind = Some(Kind::Pipeline(read_pipeline(context, &flat)?)),
        "model" => {
            deployment.kind = Some(Kind::Batch(read_batch(&flat)?));
            if let Some(node) = flat.get("resources") {
                let of_worker = node.without(&["instance_count"]);
                let is_serverless = deployment.compute.is_empty();
                deployment.resources = Some(resources::read(context, &of_worker, is_serverless)?);
            }
        }
        _ => {
            deployment.kind = Some(Kind::Online(read_online(&flat, type_name)?));
            deployment.resources = Some(read_share(context, &flat, type_name == "Managed")?);
        }
    }
    check::deployment(&deployment).map_err(|why| root.error(why))?;
    Ok(deployment)
}

fn read_model(context: &mut Context, node: &Node, deployment: &mut Deployment) -> Result<()> {
    let registered = |asset| {
        Some(DataInput {
            asset: Some(asset),
            ..DataInput::default()
        })
    };
    let written = if node.is_mapping() {
        node.clone()
    } else {
        match reference::read_data(context, node)? {
            Reference::Asset(asset) => {
                deployment.model = registered(asset);
                return Ok(());
            }
            Reference::Local(path) if path.ends_with(".yml") || path.ends_with(".yaml") => {
                context.referenced_file(node)?
            }
            _ => node.only(&[]).with("path", node.clone()),
        }
    };
    let fields = Fields::checked(&written, "a model");
    let name = AssetRef::new(fields.text("name")?.trim(), fields.text("version")?.trim());
    if fields.get("path").is_none() && !name.name.is_empty() {
        deployment.model = registered(name);
        return Ok(());
    }
    let data_type = data::read_type(&fields, &DataType::ALL[3..])?.unwrap_or(DataType::CustomModel);
    let spec = data::read_spec(context, fields.require("path", "./model")?, data_type)?;
    deployment.model_folder = data::folder_name(&spec);
    deployment.model_name = Some(name);
    deployment.model = Some(DataInput {
        r#type: spec.r#type,
        content: spec.content,
        ..DataInput::default()
    });
    Ok(())
}

fn number<T: FromStr>(node: Option<&Node>, key: &str, default: T) -> Result<T> {
    node.and_then(|node| node.get(key))
        .map_or(Ok(default), Node::whole_number)
}

fn read_online(root: &Node, type_name: &str) -> Result<OnlineSettings> {
    let scaling = root.get("scale_settings");
    let requests = root.get("request_settings");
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
fn read_share(context: &mut Context, root: &Node, is_managed: bool) -> Result<JobResources> {
    let mut merged = root.only(&[]);
    for side in ["requests", "limits"] {
        if let Some(amounts) = root.get_nested("resources", side) {
            merged = merged.overlaid(amounts);
        }
    }
    let share = resources::read(context, &merged, false)?;
    let is_serverless = is_managed && root.get("compute").is_none();
    let size = root
        .get("instance_type")
        .map(|node| resources::read_type(context, node, is_serverless))
        .transpose()?;
    Ok(JobResources {
        instance_type: size.unwrap_or_default(),
        ..share
    })
}

fn read_batch(flat: &Node) -> Result<BatchSettings> {
    let fields = Fields::checked(flat, "");
    let top = Some(flat);
    let retries = flat.get("retry_settings");
    let file_name = fields
        .read("output_file_name", Node::text)?
        .unwrap_or("predictions.csv")
        .trim();
    let instance_count = number(top, "instance_count", 1)?;
    let mut settings = BatchSettings {
        instance_count: number(flat.get("resources"), "instance_count", instance_count)?,
        processes: number(top, "max_concurrency_per_instance", 1)?,
        mini_batch_size: number(top, "mini_batch_size", 10)?,
        max_retries: number(retries, "max_retries", 3)?,
        timeout_seconds: number(retries, "timeout", 30)?,
        error_threshold: Some(composite::threshold(number(top, "error_threshold", 0)?)),
        logging_level: fields.text("logging_level")?.trim().to_lowercase(),
        output_file_name: file_name.into(),
    };
    let action = fields.read("output_action", |node| {
        grammar::choose(node, ["append_row", "summary_only"].into_iter())
    })?;
    if action == Some("summary_only") {
        settings.output_file_name.clear();
    }
    Ok(settings)
}

fn read_pipeline(context: &mut Context, root: &Node) -> Result<PipelineSettings> {
    let settings = root
        .get("settings")
        .map_or("{}".into(), |settings| settings.to_json().to_string());
    let mut pipeline = PipelineSettings {
        settings,
        ..PipelineSettings::default()
    };
    let Some(node) = root.get("component") else {
        return Ok(pipeline);
    };
    let written = if node.is_mapping() {
        node.clone()
    } else {
        match reference::read(context, node, "name a file that holds it")? {
            Reference::Asset(asset) => {
                return Ok(PipelineSettings {
                    asset: Some(asset),
                    ..pipeline
                });
            }
            _ => context.referenced_file(node)?,
        }
    };
    let type_name = if written.get("jobs").is_some() {
        "pipeline"
    } else {
        "command"
    };
    pipeline.component = Some(component::read_spec(context, &written, type_name)?);
    Ok(pipeline)
}
