//! Environment files, and a job's `environment`.

use runyard_proto::{
    Asset, DockerBuild, EnvironmentSpec, InferenceConfig, JobEnvironment, Route, asset, blob,
};

use crate::{
    Paths, conda, curated, data,
    diagnostic::Result,
    fields::Fields,
    grammar::asset::AN_ENVIRONMENT,
    names,
    reader::Reader,
    reference::{self, Reference},
    yaml::Node,
};

pub(crate) fn read_asset(reader: &mut Reader, root: &Node) -> Result<Asset> {
    let fields = Fields::open(reader, root, &AN_ENVIRONMENT)?;
    let spec = read_spec(reader, root, &fields)?;
    data::asset_of(&fields, asset::Spec::Environment(spec))
}

pub(crate) fn read_for_job(reader: &mut Reader, node: &Node) -> Result<JobEnvironment> {
    if node.is_mapping() {
        return read_inline(reader, node);
    }
    if let Some(spec) = reader.registered.environment(node) {
        return Ok(JobEnvironment {
            spec: Some(spec),
            ..JobEnvironment::default()
        });
    }
    if let Some(environment) = curated::read(reader, node)? {
        return Ok(environment);
    }

    let hint = "write the environment out, with `image` or `conda_file`";
    match reference::read(reader, node, hint)? {
        Reference::Asset(asset) => Ok(JobEnvironment {
            asset: Some(asset),
            ..JobEnvironment::default()
        }),
        Reference::Remote | Reference::Uri(_) => Ok(JobEnvironment::default()),
        Reference::Local(text) => read_local(reader, node, text),
    }
}

/// `text` is `host`, or the path of an environment's file.
fn read_local(reader: &mut Reader, node: &Node, text: &str) -> Result<JobEnvironment> {
    if text.eq_ignore_ascii_case("host") {
        return Ok(JobEnvironment {
            host: true,
            ..JobEnvironment::default()
        });
    }
    let is_file = text.starts_with("file:") || text.ends_with(".yml") || text.ends_with(".yaml");
    if !is_file {
        let error = node.error(format!("`{text}` is not a reference to an environment"));
        return Err(error.with_hint(format!(
            "write `azureml:{text}` for a registered one, or `image: {text}` on the next line for an image"
        )));
    }

    let file = reader.referenced_file(node)?;
    if file.get("dependencies").is_some() {
        let hint = format!(
            "write `environment: {{conda_file: {}}}`",
            text.trim_start_matches("file:")
        );
        return Err(node
            .error("this names a conda file, and not an environment's")
            .with_hint(hint));
    }
    read_inline(reader, &file)
}

fn read_inline(reader: &mut Reader, node: &Node) -> Result<JobEnvironment> {
    let fields = Fields::open(reader, node, &AN_ENVIRONMENT)?;
    Ok(JobEnvironment {
        spec: Some(read_spec(reader, node, &fields)?),
        ..JobEnvironment::default()
    })
}

fn read_spec(reader: &mut Reader, node: &Node, fields: &Fields) -> Result<EnvironmentSpec> {
    if let Some(system) = fields.get("os_type")
        && system.choice(&["linux", "windows"])? == "windows"
    {
        reader.unsupported(&system.span, "`os_type: windows`", "nodes run Linux");
    }
    let image_or_conda = fields.get("image").or(fields.get("conda_file"));
    match (fields.get("build"), image_or_conda) {
        (None, None) => {
            let error = node.error("an environment needs `image`, `conda_file` or `build`");
            Err(error.with_hint("add a line such as `conda_file: conda.yml`"))
        }
        (Some(_), Some(other)) => {
            let error = other.error("`build` cannot be combined with `image` or `conda_file`");
            Err(error.with_hint("name the image and install the packages in the Dockerfile"))
        }
        _ => Ok(EnvironmentSpec {
            image: fields
                .read("image", |node| {
                    Ok(reader.name_for_submit(node, node.text()?.trim(), names::image))
                })?
                .unwrap_or_default(),
            conda: fields.read("conda_file", |node| conda::read(reader, node))?,
            build: fields.read("build", |node| read_build(reader, node))?,
            secrets: fields.list("secrets", |node| reference::name(node, names::secret))?,
            inference_config: fields.read("inference_config", read_routes)?,
            ..EnvironmentSpec::default()
        }),
    }
}

fn read_routes(node: &Node) -> Result<InferenceConfig> {
    let route = |route: &Node| {
        let fields = Fields::checked(route, "a route");
        let path = format!("/{}", fields.text("path")?.trim().trim_start_matches('/'));
        Ok(Route {
            port: fields.require("port", "8080")?.whole_number()?,
            path,
        })
    };
    let fields = Fields::checked(node, "`inference_config`");
    Ok(InferenceConfig {
        liveness: fields.read("liveness_route", route)?,
        readiness: fields.read("readiness_route", route)?,
        scoring: fields.read("scoring_route", route)?,
    })
}

fn read_build(reader: &mut Reader, node: &Node) -> Result<DockerBuild> {
    let fields = Fields::checked(node, "`build`");
    let path = fields.require("path", "./docker")?;
    let dockerfile_path = fields
        .text("dockerfile_path")?
        .replace('\\', "/")
        .trim_start_matches("./")
        .into();
    let mut build = DockerBuild {
        context: None,
        dockerfile_path,
    };
    let blamed = fields.get("dockerfile_path").unwrap_or(path);
    let misplaced = |message| {
        blamed
            .error(message)
            .with_hint("`dockerfile_path` is a path inside the folder `path`")
    };
    if !blob::is_contained_path(build.dockerfile()) {
        return Err(misplaced(format!(
            "{} is outside the build context",
            build.dockerfile()
        )));
    }
    match reference::read(reader, path, "use a local folder")? {
        Reference::Local(written) => {
            let (content, folder) = reader.local_content(&path.span, written)?;
            if reader.paths == Paths::MustExist && !folder.join(build.dockerfile()).is_file() {
                return Err(misplaced(format!(
                    "{} has no {}",
                    folder.display(),
                    build.dockerfile()
                )));
            }
            build.context = Some(content);
        }
        Reference::Asset(_) => {
            return Err(path
                .error("a build context cannot be an asset")
                .with_hint("use a local folder"));
        }
        Reference::Remote | Reference::Uri(_) => {}
    }
    Ok(build)
}
