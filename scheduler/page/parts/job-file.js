// A run's job in the words of a job file: as it ran, with its versions pinned and its components written out.

import { reference, word } from "../core/format.js";
import { mapValues, sparse } from "../core/yaml.js";

export const dataType = (constant) => word(constant).replace("unspecified", "uri_folder");

/** What was uploaded has no path any more. */
export function place({ manifest, uri, external } = {}) {
  return manifest
    ? `uploaded ${manifest.slice(0, 12)}`
    : uri || (external && (external.url || `${external.folder}/${external.path}`));
}

export function environmentFile({ image, conda, build }) {
  const dependencies = conda && [...conda.dependencies, ...(conda.pip.length ? [{ pip: conda.pip }] : [])];
  return sparse({
    image,
    conda_file: conda && sparse({ channels: conda.channels, dependencies, variables: conda.variables }),
    build: build && sparse({ path: place(build.context), dockerfile_path: build.dockerfile_path }),
  });
}

function input({ literal, data }) {
  if (!data) return literal;
  if (data.binding)
    return `\${{parent.${data.binding.step ? `jobs.${data.binding.step}.outputs` : "inputs"}.${data.binding.port}}}`;
  const path = data.asset ? `azureml:${reference(data.asset)}` : data.source || place(data.content);
  return sparse({ type: dataType(data.type), path, mode: data.direct && "direct" });
}

function output({ type, path, asset, pipeline_output, if_exists, is_mounted }) {
  if (pipeline_output) return `\${{parent.outputs.${pipeline_output}}}`;
  return sparse({
    type: dataType(type),
    path,
    mode: is_mounted && "rw_mount",
    if_exists: if_exists && word(if_exists).replace("unspecified", ""),
    name: asset?.name,
    version: asset?.version,
  });
}

const ports = ({ inputs, outputs }) => ({ inputs: mapValues(inputs, input), outputs: mapValues(outputs, output) });

function program({
  command,
  code,
  environment: { host, asset, curated, spec } = {},
  environment_variables,
  resources,
  distribution,
}) {
  const { framework, ...counts } = distribution ?? {};
  return {
    command,
    code: place(code),
    environment: host ? "host" : asset ? `azureml:${reference(asset)}` : curated || (spec && environmentFile(spec)),
    environment_variables,
    distribution: framework && sparse({ type: word(framework, 1), ...counts }),
    resources:
      resources &&
      sparse({
        instance_count: resources.instance_count,
        instance_type: resources.instance_type,
        cpu: resources.cpus,
        memory: resources.memory,
        gpu: resources.gpu_thousandths / 1000 || resources.gpus,
        gpu_model: resources.gpu_model,
        gpu_memory: resources.gpu_memory,
        shm_size: resources.shm_size,
      }),
  };
}

function scheduling({ queue_settings: queue, retries, resume }) {
  const priority = queue && word(queue.priority, 1).replace("unspecified", "");
  return { queue_settings: queue && sparse({ priority, job_tier: queue.spot && "spot" }), retries, resume };
}

function distribution({ choice, randint_upper, uniform, normal, log, q }) {
  if (choice)
    return {
      type: "choice",
      values: choice.values.map(({ text, fields }) =>
        Object.keys(fields).length ? mapValues(fields, distribution) : text,
      ),
    };
  if (!uniform && !normal) return { type: "randint", upper: randint_upper };
  const type = `${q ? "q" : ""}${log ? "log" : ""}${uniform ? "uniform" : "normal"}`;
  return { type, ...(uniform ? { min_value: uniform.min, max_value: uniform.max } : normal), ...sparse({ q }) };
}

function termination({ median, slack_factor, slack_amount, truncation_percentage, ...schedule }) {
  const type = median ? "median_stopping" : truncation_percentage ? "truncation_selection" : "bandit";
  return sparse({ type, slack_factor, slack_amount, truncation_percentage, ...schedule });
}

/** The protocol's "any number" is the largest that it has. */
const threshold = (most) => (Number(most) > Number.MAX_SAFE_INTEGER ? -1 : most);

const TYPES = {
  command: (job) => ({
    ...program(job),
    ...ports(job),
    search_space: job.search_space,
    ...scheduling(job),
    keep_workdir: job.keep_workdir,
    allow_oom_kills: job.allow_oom_kills,
    limits: sparse({ timeout: job.timeout_seconds, no_progress_timeout: job.no_progress_seconds }),
  }),
  spark({ spark: { entry_file, entry_class, runtime_version, ...settings }, ...job }) {
    return {
      entry: sparse({ file: entry_file, class_name: entry_class }),
      ...settings,
      ...TYPES.command(job),
      resources: sparse({ instance_type: job.resources?.instance_type, runtime_version }),
      resume: undefined,
    };
  },
  sweep({ trial, search_space, sampling = { algorithm: "" }, objective, early_termination, limits }) {
    const algorithm = word(sampling.algorithm);
    return {
      trial: sparse(program(trial)),
      ...ports(trial),
      search_space: mapValues(search_space, distribution),
      sampling_algorithm: sparse(
        {
          type: ["grid", "bayesian"].includes(algorithm) ? algorithm : "random",
          rule: algorithm === "sobol" && algorithm,
          seed: sampling.seed,
        },
        "seed",
      ),
      objective: { primary_metric: objective.primary_metric, goal: objective.minimize ? "minimize" : "maximize" },
      early_termination: early_termination && termination(early_termination),
      ...scheduling(trial),
      limits: sparse({
        max_total_trials: limits.max_total,
        max_concurrent_trials: limits.max_concurrent,
        timeout: limits.timeout_seconds,
        trial_timeout: trial.timeout_seconds,
      }),
    };
  },
  pipeline: (job) => ({
    settings: {
      ...sparse({ force_rerun: job.force_rerun }),
      ...(job.stop_on_step_failure && { continue_on_step_failure: false }),
    },
    ...ports(job),
    jobs: Object.fromEntries(job.steps.map((step) => [step.name, jobFile(step.job)])),
  }),
  parallel: (job) => ({
    ...ports(job.task),
    input_data: `\${{inputs.${job.input}}}`,
    mini_batch_size: job.mini_batch_size,
    partition_keys: job.partition_keys,
    resources: sparse({ instance_count: job.instance_count }),
    max_concurrency_per_instance: job.processes,
    error_threshold: threshold(job.error_threshold),
    mini_batch_error_threshold: threshold(job.mini_batch_error_threshold),
    retry_settings: sparse({ max_retries: job.max_retries, timeout: job.timeout_seconds }, "max_retries"),
    task: sparse({
      ...program(job.task),
      entry_script: job.entry_script,
      program_arguments: job.program_arguments,
      append_row_to: job.append_row_to,
    }),
  }),
  automl: ({ task, settings, objective, limits, exit_score }) => ({
    ...JSON.parse(settings),
    primary_metric: objective.primary_metric,
    ...ports(task).inputs,
    limits: sparse(
      {
        max_trials: limits.max_total,
        max_concurrent_trials: limits.max_concurrent,
        timeout_minutes: limits.timeout_seconds / 60,
        exit_score,
      },
      "exit_score",
    ),
  }),
};

export function jobFile(job) {
  const kind = Object.keys(TYPES).find((name) => job[name]);
  const type = job.command?.spark ? "spark" : kind;
  const { display_name, experiment_name, description, compute, tags } = job;
  return sparse(
    {
      type,
      display_name,
      experiment_name,
      description,
      compute: compute && `azureml:${compute}`,
      tags,
      ...(type && TYPES[type](job[kind])),
    },
    "resume",
    "keep_workdir",
    "error_threshold",
    "mini_batch_error_threshold",
  );
}

/** The part of a job that has its inputs and outputs. */
export const portsOf = (job) =>
  job.command ??
  job.sweep?.trial ??
  job.pipeline ??
  job.parallel?.task ??
  job.automl?.task ?? { inputs: {}, outputs: {} };

/** What its file gave, what its sweep chose, and on top what its script logged. */
export function parametersOf(run) {
  const literals = Object.entries(portsOf(run.job).inputs)
    .filter(([, given]) => !given.data)
    .map(([name, { literal }]) => [name, literal]);
  return { ...Object.fromEntries(literals), ...run.job.command?.search_space, ...run.parameters };
}
