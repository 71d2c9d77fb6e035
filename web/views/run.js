// One run: what it is doing and why, and a tab for each kind of its results.

import { call, idempotencyKey } from "../core/api.js";
import { h, patch, prose } from "../core/dom.js";
import { bytes, counted, parameter, withoutSecrets, word } from "../core/format.js";
import { address } from "../core/route.js";
import { toYaml } from "../core/yaml.js";
import { files } from "../parts/files.js";
import { parametersOf } from "../parts/job-file.js";
import { lineage } from "../parts/lineage.js";
import { Log } from "../parts/log.js";
import { Metrics } from "../parts/metrics.js";
import { pipelineGraph } from "../parts/pipeline.js";
import { serviceButtons } from "../parts/services.js";
import { sweep } from "../parts/sweep.js";
import { timeline } from "../parts/timeline.js";
import { ask, facts, meter, panel, runLink, select, status, table, tabs, time, took } from "../parts/widgets.js";

/**
 * Each tab gives its element, and what to do with the run whenever that has been read.
 * @type {Record<string, (context: object, live: object, about: () => object) => {element: Node, show?: Function}>}
 */
const TABS = {
  overview(context, live, about) {
    const [top, side] = [h("div", { class: "stack" }), h("div", { class: "stack" })];
    const [metrics, log, trials] = [
      new Metrics(context, live, { sources: () => [about()] }),
      new Log(context, live),
      sweep(context, live),
    ];
    trials.element.hidden = true;
    const show = (run, explanation) => {
      patch(
        top,
        explanation?.nodes.length + explanation?.remedies.length > 0 && whyItWaits(explanation),
        run.job.pipeline && panel("Steps", pipelineGraph(context, run)),
      );
      patch(side, details(context, run));
      log.setRun(run, about().attempt);
      trials.element.hidden = !run.job.sweep && !run.job.automl;
      if (!trials.element.hidden) trials.setRun(run);
    };
    const main = h(
      "div",
      { class: "stack" },
      top,
      trials.element,
      panel("Metrics", metrics.element),
      panel("Log", log.element),
    );
    return { element: h("div", { class: "with-side" }, main, side), show };
  },
  log(context, live, about) {
    const log = new Log(context, live);
    return { element: h("div", { class: "panel tall" }, log.element), show: (run) => log.setRun(run, about().attempt) };
  },
  resources: (context, live, about) => ({
    element: h(
      "div",
      { class: "panel" },
      new Metrics(context, live, { system: true, sources: () => [about()] }).element,
    ),
  }),
  files: (context, live, about) => ({ element: files(context, live, about) }),
  job(context) {
    const element = h("div", { class: "halves" });
    const show = async (run, _explanation, signal) => {
      const { json } = await call("Views/ReadJobFile", { workspace: context.workspace, run: run.name }, signal);
      patch(
        element,
        panel("YAML, as it ran", h("pre", { tabindex: 0 }, withoutSecrets(toYaml(JSON.parse(json))))),
        h("div", { class: "stack" }, lineage(context, run)),
      );
    };
    return { element, show };
  },
};
const TAB_TITLES = {
  overview: "Overview",
  log: "Log",
  resources: "CPU and GPU",
  files: "Files",
  job: "YAML and lineage",
};

export function runView(context) {
  const {
    workspace,
    query,
    path: [name, wanted],
  } = context;
  const current = Object.hasOwn(TABS, wanted) ? wanted : "overview";
  const [live, head] = [context.live(name), h("div", { class: "stack" })];
  let [run, explanation] = [null, null];
  const attempt = () => Number(query.get("attempt")) || Math.max(1, run?.attempts.length ?? 0);
  // Until the run has been read, 0 asks for its last attempt.
  const tab = TABS[current](context, live, () => ({
    workspace,
    name,
    attempt: run || query.has("attempt") ? attempt() : 0,
  }));

  const drawHead = () =>
    patch(
      head,
      heading(context, run, attempt()),
      run.timeline.length > 0 && timeline(run),
      tabs(
        "Parts of the run",
        Object.entries(TAB_TITLES)
          .filter(([key]) => key !== "resources" || run.timeline.length > 0)
          .map(([key, title]) => [title, address([workspace, "runs", name, key], query), key === current]),
      ),
    );
  live.on(["state", "results"], async (signal) => {
    const before = run && attempt();
    run = await call("Runs/GetRun", { workspace, name }, signal);
    explanation =
      run.status === "RUN_STATUS_QUEUED" ? await call("Runs/ExplainRun", { workspace, name }, signal) : null;
    document.title = `${run.job.display_name} · ${status(run.status).textContent} · Runyard`;
    drawHead();
    await tab.show?.(run, explanation, signal);
    if (before && before !== attempt()) live.readAll();
  });
  const clock = setInterval(
    () => run && !run.ended_at && !document.body.classList.contains("is-stale") && drawHead(),
    1000,
  );
  context.signal.addEventListener("abort", () => clearInterval(clock));
  return h("div", { class: "stack" }, head, tab.element);
}

function heading(context, run, attempt) {
  const { workspace, link, path } = context;
  const { name, job, progress } = run;
  const cancel = () =>
    ask({
      title: `Cancel ${job.display_name}?`,
      verb: "Cancel the run",
      isDangerous: true,
      content: h("p", {}, "Its command gets a grace period in which to save. Its log, metrics and files are kept."),
      act: () => call("Runs/CancelRun", { workspace, name }),
    });
  const rerun = (idempotency_key) =>
    ask({
      title: `Run ${job.display_name} again?`,
      verb: "Submit",
      content: h("p", {}, "The new run has the same code, data, asset versions and packages."),
      act: async () =>
        (location.hash = link("runs", (await call("Runs/RerunRun", { workspace, name, idempotency_key })).name)),
    });
  const choose = (number) =>
    (location.hash = address(
      [workspace, "runs", ...path],
      Number(number) === run.attempts.length ? {} : { attempt: number },
    ));
  const hasCommand = !["RUN_TYPE_MLFLOW", "RUN_TYPE_BUILD", "RUN_TYPE_SERVICE"].includes(run.type);
  return h(
    "div",
    { class: "heading" },
    h(
      "div",
      { class: "quiet" },
      h(
        "a",
        { href: address([workspace, "runs"], { experiment: job.experiment_name }) },
        job.experiment_name || "Runs",
      ),
      run.parent && [" / ", runLink(context, run.parent)],
    ),
    h(
      "div",
      { class: "row" },
      h("h1", {}, job.display_name),
      h("span", { "aria-live": "polite" }, status(run.status)),
      run.reused && h("span", { class: "badge" }, "Reused"),
      h("span", { class: "quiet grows" }, took(run)),
      run.attempts.length > 1 &&
        select(
          "Attempt",
          run.attempts.map(({ number }) => [number, `Attempt ${number}`]),
          attempt,
          choose,
        ),
      serviceButtons(context, run),
      !run.ended_at && context.mayChange(run.owner) && h("button", { key: "cancel", onclick: cancel }, "Cancel"),
      hasCommand && context.isMember && h("button", { key: "rerun", onclick: () => rerun(idempotencyKey()) }, "Rerun"),
    ),
    h("p", { class: `reason ${word(run.status)}` }, prose(run.reason)),
    progress?.total_bytes > 0 &&
      meter(
        progress.done_bytes,
        progress.total_bytes,
        `${bytes(progress.done_bytes)} of ${bytes(progress.total_bytes)}`,
      ),
    run.warnings.map((warning) => h("p", { class: "warning" }, prose(warning))),
  );
}

function whyItWaits({ request, standing, nodes, remedies, starts_by }) {
  const columns = [
    { title: "Node", cell: ({ node }) => node },
    { title: "Obstacle", class: "wraps", cell: ({ obstacle }) => obstacle },
    { title: "Remedy", class: "wraps", cell: ({ remedy }) => prose(remedy) },
  ];
  return panel(
    "Why it waits",
    facts([
      ["Asks for", request],
      ["Place", standing],
      ["Starts by", time(starts_by)],
      ["To start sooner", remedies.map((remedy) => h("div", {}, prose(remedy)))],
    ]),
    nodes.length > 0 && table(columns, nodes, ({ node }) => node),
  );
}

function details(context, run) {
  const last = run.attempts.at(-1);
  const tags = Object.entries({ ...run.job.tags, ...run.logged_tags }).filter(([key]) => !key.startsWith("mlflow."));
  const parameters = Object.entries(parametersOf(run)).map(([key, value]) => [
    key,
    h("span", { title: value }, parameter(value)),
  ]);
  const attempt = ({ number, status: state, reason }) => [
    `Attempt ${number}`,
    [status(state), h("div", { class: "quiet" }, reason)],
  ];
  return [
    panel(
      "Details",
      facts([
        ["Name", h("code", {}, run.name)],
        ["Type", word(run.type)],
        ["Owner", run.owner],
        ["Description", run.job.description],
        ["Compute", run.compute && h("a", { href: context.link("computes", run.compute) }, run.compute)],
        ["Nodes", last?.nodes.join(", ")],
        ["GPUs", last?.gpus.length > 0 && counted(last.gpus.length, "GPU")],
        ["Submitted", time(run.created_at)],
        ["Ended", time(run.ended_at)],
        ["Exit code", run.exit_code],
        [
          "Children",
          (run.board || run.type === "RUN_TYPE_MLFLOW") &&
            h("a", { href: address([context.workspace, "runs"], { parent: run.name }) }, "List them"),
        ],
      ]),
    ),
    parameters.length > 0 && panel("Parameters", facts(parameters)),
    tags.length > 0 && panel("Tags", facts(tags.map(([key, value]) => [key, value || " "]))),
    run.attempts.length > 1 && panel("Attempts", facts(run.attempts.map(attempt))),
  ];
}
