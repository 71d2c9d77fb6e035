// All computes, with what they have cost.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { editCompute, nodeSize } from "../parts/compute-form.js";
import { isInstance } from "../parts/services.js";
import { usage } from "../parts/usage.js";
import { empty, table } from "../parts/widgets.js";

export function computesView(context) {
  const [live, list] = [context.live(), h("div", { class: "panel flush" })];
  const counts = ({ node_counts }) =>
    Object.entries(node_counts)
      .filter(([, count]) => count > 0)
      .map(([state, count]) => `${count} ${state}`);
  const columns = [
    {
      title: "Compute",
      class: "name",
      cell: ({ spec }) => [
        h("a", { href: context.link("computes", spec.name) }, spec.name),
        spec.low_priority && h("span", { class: "badge" }, "low priority"),
        isInstance(spec) && h("span", { class: "badge" }, `instance of ${spec.assigned_user}`),
      ],
    },
    { title: "Size", cell: ({ spec }) => spec.size || (spec.kubernetes ? "Kubernetes pods" : "Attached machines") },
    { title: "Each node", cell: ({ node_capacity }) => node_capacity && nodeSize(node_capacity) },
    { title: "Nodes", cell: (compute) => counts(compute).join(", ") || h("span", { class: "quiet" }, "None") },
    {
      title: "Limits",
      cell: ({ spec }) =>
        spec.max_instances > 0 && !isInstance(spec) && `${spec.min_instances} to ${spec.max_instances}`,
    },
    { title: "Queued", class: "number", cell: ({ queued_runs }) => queued_runs },
    {
      title: h("span", { class: "unseen" }, "Trouble"),
      class: "wraps bad",
      cell: ({ provider_error }) => provider_error,
    },
  ];
  live.on(["state"], async (signal) => {
    const { computes } = await call("Computes/ListComputes", {}, signal);
    patch(
      list,
      computes.length ? table(columns, computes, ({ spec }) => spec.name) : empty("There are no computes yet."),
    );
  });
  return h(
    "div",
    { class: "stack" },
    h(
      "div",
      { class: "row" },
      h("h1", { class: "grows" }, "Computes"),
      context.user.admin && h("button", { class: "primary", onclick: () => editCompute(context) }, "Create a compute"),
    ),
    list,
    usage(live),
  );
}
