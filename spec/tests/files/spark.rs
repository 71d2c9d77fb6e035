use runyard_proto::{CondaSpec, EnvironmentSpec, JobEnvironment, RunType, piece::Piece};
use runyard_spec::{check, command::render, spark::add_runtime};

use super::{job, load, load_with};

const JOB: &str = "type: spark\ncode: src\nentry: {file: a.py}\n";

#[test]
fn a_spark_job_has_spark_download_what_azure_would_have_it_read_directly() {
    let yaml = format!(
        "{JOB}args: --in ${{{{inputs.d}}}}\ninputs: {{d: {{path: 's3://b/k', mode: direct}}}}\n\
         conf: {{spark.executor.instances: 3, spark.hadoop.key: '${{{{secrets.KEY}}}}'}}\n\
         resources: {{instance_type: standard_e4s_v3, runtime_version: 3.4.0}}"
    );
    let job = job(load_with(
        &[("job.yml", yaml.as_bytes()), ("src/a.py", b"")],
        &[],
    ));
    assert_eq!(job.listed_type(), RunType::Spark);
    assert_eq!(check::job(&job), Ok(()));
    let command = render(job.command().unwrap()).unwrap();
    assert!(command.layout().is_spark() && !command.inputs[0].direct);
    let mut pieces = command.variables.values().flat_map(|value| &value.pieces);
    assert!(pieces.any(|piece| piece.piece == Some(Piece::Secret("KEY".into()))));
    assert_eq!(
        runyard_spec::command::secrets_of(job.command().unwrap()),
        ["KEY"]
    );
}

#[test]
fn what_spark_would_refuse_minutes_later_is_refused_at_its_line() {
    for (rest, line, message) in [
        (
            "conf:\n  spark.executor.cores: 1\n  spark.executor.memory: 1.5g",
            6,
            "as in `512m` or `2g`",
        ),
        ("conf:\n  spark.driver.memory: 100m", 5, "at least 450m"),
        ("conf:\n  spark.executor.instances: 0", 5, "from 1 to"),
        (
            "conf:\n  spark.dynamicAllocation.enabled: True",
            5,
            "needs spark.dynamicAllocation.maxExecutors",
        ),
        ("conf:\n  spark.authenticate: false", 5, "is set by Runyard"),
        ("conf:\n  executor.cores: 2", 5, "is not a Spark property"),
        (
            "conf:\n  spark.executor.cores: 2\n  cores: 2",
            6,
            "is not a Spark property",
        ),
        (
            "resources: {runtime_version: 2.4}",
            4,
            "one of 3.4, 3.5, 4.0",
        ),
        ("files: [a.py, a.py]", 4, "has a.py twice"),
        ("jars: ['a.jar,b.jar']", 4, "is not one path"),
        ("archives: ['b.zip#b']", 4, "has no b.zip#b"),
        ("args: ${{inputs.nothing}}", 4, "names no input"),
        (
            "entry: {class_name: Main}",
            3,
            "list the jar that holds Main",
        ),
    ] {
        let start = if rest.starts_with("entry") {
            "type: spark\ncode: src\n"
        } else {
            JOB
        };
        let document = load_with(
            &[
                ("job.yml", format!("{start}{rest}").as_bytes()),
                ("src/a.py", b""),
            ],
            &[],
        )
        .unwrap();
        let refusal = document
            .unsupported
            .first()
            .unwrap_or_else(|| panic!("{rest} was accepted"));
        assert!(
            refusal.line() == line && refusal.message.contains(message),
            "{}",
            refusal.summary()
        );
    }
}

#[test]
fn a_step_adds_to_its_components_conf_and_a_size_takes_it_off_the_default_compute() {
    let step = |resources| {
        format!(
            "{{type: spark, conf: {{spark.executor.instances: 4}}, resources: {resources}, component: {{type: spark, \
             entry: {{file: a.py}}, conf: {{spark.executor.instances: 1, spark.executor.cores: 2}}}}}}"
        )
    };
    let pipeline = job(load(&format!(
        "type: pipeline\nsettings: {{default_compute: cpu}}\njobs:\n  a: {}\n  b: {}",
        step("{instance_type: standard_e4s_v3}"),
        step("{runtime_version: '3.5'}")
    )));
    let steps: Vec<_> = pipeline.steps().iter().flat_map(|step| &step.job).collect();
    assert_eq!([&steps[0].compute, &steps[1].compute], ["", "cpu"]);
    let conf = &steps[0].command().unwrap().spark.as_ref().unwrap().conf;
    assert_eq!(
        [
            &conf["spark.executor.instances"],
            &conf["spark.executor.cores"]
        ],
        ["4", "2"]
    );
}

#[test]
fn a_conda_file_gets_only_what_it_lacks_of_spark_and_an_image_gets_nothing() {
    let with_runtime = |spec: Option<EnvironmentSpec>| {
        let mut environment = JobEnvironment {
            spec,
            ..JobEnvironment::default()
        };
        add_runtime(&mut environment, "").unwrap();
        environment.spec.unwrap()
    };
    let own = CondaSpec {
        dependencies: vec!["python=3.10".into(), "conda-forge::pandas".into()],
        pip: vec!["PySpark[sql]==3.5.1".into(), "mlflow".into()],
        ..CondaSpec::default()
    };
    let merged = with_runtime(Some(EnvironmentSpec {
        conda: Some(own),
        ..EnvironmentSpec::default()
    }));
    let conda = merged.conda.clone().unwrap();
    assert_eq!(
        conda.dependencies,
        [
            "python=3.10",
            "conda-forge::pandas",
            "openjdk=17",
            "procps-ng"
        ]
    );
    assert_eq!(
        conda.pip,
        [
            "PySpark[sql]==3.5.1",
            "mlflow",
            "numpy<2",
            "pyarrow<21",
            "setuptools<81"
        ]
    );
    assert_eq!(with_runtime(Some(merged.clone())), merged);
    assert_eq!(with_runtime(None).conda.unwrap().pip[0], "pyspark==3.5.*");
    let image = EnvironmentSpec {
        image: "own/spark".into(),
        ..EnvironmentSpec::default()
    };
    assert_eq!(with_runtime(Some(image.clone())), image);
}
