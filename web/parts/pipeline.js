// A pipeline's steps as a graph.

import { h } from "../core/dom.js";
import { at, edge, extent, layOut, NODE_WIDTH } from "./graph.js";
import { portsOf } from "./job-file.js";
import { status } from "./widgets.js";

const HEIGHT = 62;

export function pipelineGraph({ link }, run) {
  const rows = new Map((run.board?.rows ?? []).map((row) => [row.key, row]));
  const nodes = run.job.pipeline.steps.map(({ name, job }) => {
    const bindings = Object.values(portsOf(job).inputs)
      .map(({ data }) => data?.binding)
      .filter((binding) => binding?.step);
    return {
      id: name,
      height: HEIGHT,
      bindings,
      needs: [...new Set(bindings.map(({ step }) => step))],
      row: rows.get(name) ?? { status: "RUN_STATUS_UNSPECIFIED" },
    };
  });
  const places = layOut(nodes);
  const middle = (id, offset) => [places.get(id).x + offset, places.get(id).y + HEIGHT / 2];
  const box = ({ id, row, needs }) =>
    h(
      row.name ? "a" : "div",
      {
        key: `${id} ${row.name}`,
        class: `node step ${row.reused ? "reused" : ""}`,
        style: at(places.get(id)),
        title: row.detail,
        href: row.name && link("runs", row.name),
      },
      h("strong", {}, id),
      h("span", { class: "row" }, status(row.status), row.reused && h("span", { class: "badge" }, "Reused")),
      needs.length > 0 && h("span", { class: "unseen" }, `after ${needs.join(", ")}`),
    );
  return h(
    "div",
    { class: "graph" },
    h(
      "div",
      { class: "sheet", style: extent(nodes, places) },
      h(
        "svg",
        { "aria-hidden": "true" },
        nodes.flatMap(({ id, needs }) => needs.map((need) => edge(middle(need, NODE_WIDTH), middle(id, 0)))),
      ),
      nodes.map(box),
    ),
  );
}
