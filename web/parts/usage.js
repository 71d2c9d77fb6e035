// Node time, GPU time and cost, with idle time apart.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { capitalized, duration } from "../core/format.js";
import { empty, panel, select, table } from "./widgets.js";

const PERIODS = [
  [1, "Last 24 hours"],
  [7, "Last 7 days"],
  [30, "Last 30 days"],
];
const GROUPS = [
  ["COMPUTE", "By compute"],
  ["USER", "By user"],
  ["EXPERIMENT", "By experiment"],
  ["RUN", "By run"],
];
const MAX_ROWS = 50;

/** @param {string} [compute] the only one to show */
export function usage(live, compute) {
  const results = h("div");
  let [days, group] = [7, "COMPUTE"];
  const figures = (part, prefix) =>
    [
      { title: capitalized(`${prefix}node time`), cell: (row) => duration(row[part].node_seconds * 1000) },
      {
        title: `${prefix}GPU time`,
        cell: (row) => (row[part].gpu_seconds > 0 ? duration(row[part].gpu_seconds * 1000) : "–"),
      },
      { title: capitalized(`${prefix}cost`), cell: (row) => row[part].cost?.toFixed(2) ?? "–" },
    ].map((column) => ({ ...column, class: "number" }));
  const refresh = live.on(
    ["tick"],
    async (signal) => {
      const reply = await call(
        "Computes/GetUsage",
        { by: `USAGE_GROUPING_${group}`, since: Date.now() - days * 86_400_000 },
        signal,
      );
      const rows = reply.rows.filter(({ name }) => !compute || name === compute).slice(0, MAX_ROWS);
      const columns = [
        { title: "Name", class: "name", cell: ({ name }) => name },
        ...figures("used", ""),
        ...(rows.every((row) => row.idle) ? figures("idle", "Idle ") : []),
      ];
      patch(
        results,
        rows.length
          ? table(columns, rows, ({ workspace, name }) => `${workspace} ${name}`)
          : empty("Nothing was used in this time."),
        rows.length > 0 &&
          rows.every(({ used }) => used.cost === undefined) &&
          h("p", { class: "quiet" }, "Costs appear once sizes have prices in the scheduler's config.toml."),
      );
    },
    10_000,
  );
  return panel(
    "Usage and cost",
    h(
      "div",
      { class: "row" },
      select("Period", PERIODS, days, (value) => ((days = value), refresh())),
      !compute && select("Grouping", GROUPS, group, (value) => ((group = value), refresh())),
    ),
    results,
  );
}
