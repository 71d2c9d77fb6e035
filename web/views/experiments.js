// The list of experiments.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { address } from "../core/route.js";
import { empty, table, time } from "../parts/widgets.js";

export function experimentsView(context) {
  const { workspace } = context;
  const results = h("div", { class: "panel flush" });
  let [experiments, filter] = [[], ""];
  const runsOf = (experiment, more) => address([workspace, "runs"], { experiment, ...more });
  const columns = [
    { title: "Experiment", class: "name", cell: ({ name }) => h("a", { href: runsOf(name) }, name || "(no name)") },
    { title: "Runs", class: "number", cell: ({ runs }) => runs.toLocaleString("en") },
    {
      title: "Live",
      class: "number",
      cell: ({ name, live_runs }) => live_runs > 0 && h("a", { href: runsOf(name, { status: "live" }) }, live_runs),
    },
    { title: "Last run", cell: ({ last_run_at }) => time(last_run_at) },
  ];
  function draw() {
    const matching = experiments.filter(({ name }) => name.toLowerCase().includes(filter));
    patch(
      results,
      matching.length
        ? table(columns, matching, ({ name }) => name)
        : empty(filter ? "No experiment matches." : "An experiment appears with its first run."),
    );
  }
  context.live().on(["state"], async (signal) => {
    ({ experiments } = await call("Views/ListExperiments", { workspace }, signal));
    draw();
  });
  const search = (event) => ((filter = event.target.value.toLowerCase()), draw());
  return h(
    "div",
    { class: "stack" },
    h("h1", {}, "Experiments"),
    h("input", { type: "search", placeholder: "Search", "aria-label": "Search experiments", oninput: search }),
    results,
  );
}
