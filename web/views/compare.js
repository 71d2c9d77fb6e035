// Several runs side by side: their charts overlaid, and the parameters in which they differ.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { parameter, reference } from "../core/format.js";
import { MAX_COMPARED, swatch } from "../parts/chart.js";
import { parametersOf, portsOf } from "../parts/job-file.js";
import { Metrics } from "../parts/metrics.js";
import { empty, panel, runLink, status, table, took } from "../parts/widgets.js";

/** Its parameters, and what else can make it end otherwise than its like. */
function settingsOf(run) {
  const { inputs, code, command, environment } = portsOf(run.job);
  const data = Object.entries(inputs)
    .filter(([, { data }]) => data)
    .map(([name, { data }]) => [
      name,
      data.asset ? reference(data.asset) : (data.content?.manifest?.slice(0, 12) ?? data.source),
    ]);
  const others = {
    "(command)": command,
    "(code)": code?.manifest?.slice(0, 12),
    "(environment)": environment?.asset && reference(environment.asset),
    "(compute)": run.compute,
  };
  return new Map([
    ...Object.entries(parametersOf(run)),
    ...data,
    ...Object.entries(others).filter(([, value]) => value),
  ]);
}

export function compareView(context) {
  const names = [...new Set(context.query.getAll("run"))].slice(0, MAX_COMPARED);
  if (names.length === 0) return empty("Tick some runs in the list to compare them.");
  const [live, legend, differences] = [context.live(), h("ul", { class: "legend" }), h("div")];
  let [runs, showsAll] = [[], false];

  // Runs of one job often share a display name.
  const label = ({ name, job }) =>
    runs.filter((other) => other.job.display_name === job.display_name).length > 1 ? name : job.display_name;
  const sources = () =>
    runs.map((run) => ({ name: run.name, attempt: Math.max(1, run.attempts.length), label: label(run) }));
  const metrics = new Metrics(context, live, { sources });

  function draw() {
    patch(
      legend,
      runs.map((run, index) =>
        h(
          "li",
          {},
          swatch(index),
          runLink(context, run.name, label(run)),
          status(run.status),
          h("span", { class: "quiet" }, took(run)),
        ),
      ),
    );
    const settings = runs.map(settingsOf);
    const differs = (key) => new Set(settings.map((it) => it.get(key))).size > 1;
    const keys = [...new Set(settings.flatMap((it) => [...it.keys()]))].filter((key) => showsAll || differs(key));
    const columns = runs.map((run, index) => ({
      title: [swatch(index), label(run)],
      class: "wraps",
      cell: (key) => parameter(settings[index].get(key)) ?? "–",
    }));
    patch(
      differences,
      h(
        "label",
        { class: "check" },
        h("input", { type: "checkbox", checked: showsAll, onchange: () => ((showsAll = !showsAll), draw()) }),
        "Also those that are the same",
      ),
      keys.length
        ? table(
            [{ title: "Parameter", cell: (key) => key }, ...columns],
            keys,
            (key) => key,
            (key) => showsAll && differs(key) && "pointed",
          )
        : empty("They differ in nothing."),
    );
  }

  live.on(["state"], async (signal) => {
    const before = JSON.stringify(sources());
    runs = await Promise.all(names.map((name) => call("Runs/GetRun", { workspace: context.workspace, name }, signal)));
    draw();
    if (before !== JSON.stringify(sources())) metrics.refresh();
  });
  return h(
    "div",
    { class: "stack" },
    h("h1", {}, `Compare ${names.length} runs`),
    legend,
    panel("Metrics", metrics.element),
    panel("Parameters that differ", differences),
  );
}
