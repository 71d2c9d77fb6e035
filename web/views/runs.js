// The list of runs. Its filters and its order are in its address, and the scheduler applies them.

import { call } from "../core/api.js";
import { h, patch, problem } from "../core/dom.js";
import { capitalized, counted, number, parameter, word } from "../core/format.js";
import { address, keepQuery } from "../core/route.js";
import { MAX_COMPARED } from "../parts/chart.js";
import { empty, runLink, select, status, table, time, took } from "../parts/widgets.js";

const PAGE = 50;
const STATUSES = {
  live: ["QUEUED", "PREPARING", "RUNNING", "FINALIZING", "CANCEL_REQUESTED"],
  queued: ["QUEUED"],
  completed: ["COMPLETED"],
  failed: ["FAILED"],
  canceled: ["CANCELED"],
};
const TYPES = ["command", "sweep", "pipeline", "automl", "spark", "mlflow", "build"];
const FIELDS = new Map(
  Object.entries({
    name: "DISPLAY_NAME",
    status: "STATUS",
    owner: "OWNER",
    duration: "DURATION",
    metrics: "METRIC",
    params: "PARAMETER",
  }),
);
const CONDITION = /\b(metrics|params)\.("[^"]*"|[^\s<>=!]+)\s*(<=|>=|!=|=|<|>)\s*("[^"]*"|\S*)/g;

/** As in `metrics.loss`. */
const split = (column) => column.match(/^([^.]*)\.?(.*)$/s).slice(1);

function requestOf({ workspace, user }, query) {
  const unquoted = (text) => text.replace(/^"(.*)"$/s, "$1");
  const text = query.get("q") ?? "";
  const conditions = [...text.matchAll(CONDITION)]
    .filter((match) => match[4])
    .map(([, kind, key, operator, value]) => ({
      field: `RUN_FIELD_${FIELDS.get(kind)}`,
      key: unquoted(key),
      operator,
      value: unquoted(value),
    }));
  const [field, order_key] = split(query.get("sort") ?? "");
  return {
    workspace,
    conditions,
    order_key,
    page_size: PAGE,
    words: text.replace(CONDITION, " ").split(/\s+/).filter(Boolean),
    experiment: query.get("experiment") ?? undefined,
    statuses: (Object.hasOwn(STATUSES, query.get("status")) ? STATUSES[query.get("status")] : []).map(
      (name) => `RUN_STATUS_${name}`,
    ),
    type: TYPES.includes(query.get("type")) ? `RUN_TYPE_${query.get("type").toUpperCase()}` : undefined,
    owner: query.has("mine") ? user.name : "",
    parent: query.get("parent") ?? "",
    include_children: query.has("children"),
    archived: query.has("archived"),
    order_by: `RUN_FIELD_${FIELDS.get(field) ?? "UNSPECIFIED"}`,
    ascending: query.has("ascending"),
    offset: Math.max(0, Math.floor(query.get("from")) || 0),
  };
}

export function runsView(context) {
  const { query, workspace } = context;
  const [filters, results] = [h("div", { class: "row filters" }), h("div")];
  const chosen = new Set();
  const columnsKey = `runyard.columns.${workspace}.${query.get("experiment") ?? ""}`;
  let [page, refusal] = [null, null];

  const refresh = context.live().on(["tick"], async (signal) => {
    const reply = await call("Views/SearchRuns", requestOf(context, query), signal).catch((error) => {
      if (error.code !== "InvalidArgument") throw error;
      return error;
    });
    [page, refusal] = reply.rows ? [reply, null] : [page, reply];
    draw();
  });

  function set(changes) {
    Object.entries({ from: null, ...changes }).forEach(([key, value]) =>
      value ? query.set(key, value) : query.delete(key),
    );
    keepQuery(query);
    refresh();
  }

  /** Every metric and parameter on this page, and those that are columns: by default, those that vary most. */
  function extraColumns() {
    const variety = (entries) => new Set(entries.map(([, value]) => value)).size;
    const varied = (kind, of) =>
      [
        ...Map.groupBy(
          page.rows.flatMap((row) => Object.entries(of(row))),
          ([key]) => `${kind}.${key}`,
        ),
      ]
        .sort(([a, inA], [b, inB]) => variety(inB) - variety(inA) || a.localeCompare(b))
        .map(([column]) => column);
    const [metrics, parameters] = [
      varied("metrics", (row) => row.metrics),
      varied("params", (row) => row.run.parameters),
    ];
    const picked = JSON.parse(localStorage.getItem(columnsKey)) ?? [
      ...metrics.slice(0, 3).sort(),
      ...parameters.slice(0, 2).sort(),
    ];
    const shown = [...new Set([...picked, query.get("sort") ?? ""])].filter((column) => column.includes("."));
    return { shown, all: [...new Set([...shown, ...metrics, ...parameters])].sort() };
  }

  function columns(extra) {
    const sorted = (name) => {
      const isOn = (query.get("sort") ?? "") === name;
      const sort = () =>
        set({ sort: name, ascending: (isOn ? !query.has("ascending") : ["name", "owner"].includes(name)) && "1" });
      return { sort, order: isOn && (query.has("ascending") ? "ascending" : "descending") };
    };
    const tick = ({ run }) =>
      h("input", {
        type: "checkbox",
        "aria-label": `Compare ${run.job.display_name}`,
        checked: chosen.has(run.name),
        disabled: chosen.size >= MAX_COMPARED && !chosen.has(run.name),
        onchange: () => (chosen.delete(run.name) || chosen.add(run.name), draw()),
      });
    const logged = (column) => {
      const [kind, key] = split(column);
      const cell =
        kind === "metrics"
          ? ({ metrics }) => Object.hasOwn(metrics, key) && number(metrics[key])
          : ({ run }) => Object.hasOwn(run.parameters, key) && parameter(run.parameters[key]);
      return { title: key, class: "number", cell, ...sorted(column) };
    };
    const experiment = ({ run: { job } }) =>
      h(
        "a",
        { class: "quiet", href: address([workspace, "runs"], { experiment: job.experiment_name }) },
        job.experiment_name,
      );
    return [
      { title: h("span", { class: "unseen" }, "Compare"), class: "tick", cell: tick },
      {
        title: "Run",
        class: "name",
        ...sorted("name"),
        cell: ({ run }) => [
          runLink(context, run.name, run.job.display_name),
          run.type !== "RUN_TYPE_COMMAND" && h("span", { class: "badge" }, word(run.type)),
        ],
      },
      { title: "Status", cell: ({ run }) => h("span", { title: run.reason }, status(run.status)), ...sorted("status") },
      !query.has("experiment") && { title: "Experiment", cell: experiment },
      { title: "Submitted", cell: ({ run }) => time(run.created_at), ...sorted("") },
      { title: "Duration", class: "number", cell: ({ run }) => took(run), ...sorted("duration") },
      ...extra.map(logged),
      { title: "Compute", cell: ({ run }) => run.compute },
      { title: "Owner", cell: ({ run }) => run.owner, ...sorted("owner") },
    ].filter(Boolean);
  }

  function drawFilters({ shown, all }) {
    const toggle = (key, label) =>
      h(
        "label",
        { class: "check" },
        h("input", {
          type: "checkbox",
          checked: query.has(key),
          onchange: () => set({ [key]: !query.has(key) && "1" }),
        }),
        label,
      );
    const options = (any, names) => [["", any], ...names.map((name) => [name, capitalized(name)])];
    const pick = (column) => () => {
      localStorage.setItem(
        columnsKey,
        JSON.stringify(shown.includes(column) ? shown.filter((other) => other !== column) : [...shown, column]),
      );
      draw();
    };
    const compare = () =>
      (location.hash = address(
        [workspace, "compare"],
        [...chosen].map((name) => ["run", name]),
      ));
    patch(
      filters,
      h("input", {
        type: "search",
        class: "grows",
        "aria-label": "Search runs",
        placeholder: "Search, or metrics.loss < 0.1 params.rate = 0.01",
        value: query.get("q") ?? "",
        oninput: (event) => set({ q: event.target.value }),
      }),
      select("Status", options("Any status", Object.keys(STATUSES)), query.get("status") ?? "", (value) =>
        set({ status: value }),
      ),
      select("Type", options("Any type", TYPES), query.get("type") ?? "", (value) => set({ type: value })),
      toggle("mine", "Mine"),
      toggle("children", "With children"),
      toggle("archived", "Archived"),
      h(
        "details",
        { class: "menu" },
        h("summary", {}, "Columns"),
        h(
          "div",
          {},
          all.length === 0 && "These runs have no metrics or parameters.",
          all.map((column) =>
            h(
              "label",
              { key: column, class: "check" },
              h("input", { type: "checkbox", checked: shown.includes(column), onchange: pick(column) }),
              column,
            ),
          ),
        ),
      ),
      h(
        "button",
        { class: "primary", disabled: chosen.size < 2, onclick: compare, title: `Tick 2 to ${MAX_COMPARED} runs` },
        `Compare${chosen.size ? ` ${chosen.size}` : ""}`,
      ),
    );
  }

  function draw() {
    const extra = page ? extraColumns() : { shown: [], all: [] };
    drawFilters(extra);
    if (!page) return patch(results, refusal && problem(refusal));
    const { offset } = requestOf(context, query);
    const turn = (label, to, disabled) => h("button", { disabled, onclick: () => set({ from: to }) }, label);
    const nothing = query.size
      ? "No run matches."
      : ["There are no runs yet. Try ", h("code", {}, "runyard init diabetes && runyard run diabetes"), "."];
    patch(
      results,
      h("div", {}, refusal && problem(refusal)),
      h(
        "div",
        { class: "panel flush" },
        page.rows.length ? table(columns(extra.shown), page.rows, ({ run }) => run.name) : empty(nothing),
      ),
      h(
        "div",
        { class: "row end" },
        h(
          "span",
          { class: "quiet" },
          `${page.total > PAGE ? `${offset + 1} to ${offset + page.rows.length} of ` : ""}${counted(page.total, "run")}`,
        ),
        (page.total > PAGE || offset > 0) && [
          turn("Previous", Math.max(0, offset - PAGE), offset === 0),
          turn("Next", offset + PAGE, offset + PAGE >= page.total),
        ],
      ),
    );
  }

  draw();
  const scope = query.has("parent")
    ? ["Children of ", runLink(context, query.get("parent"))]
    : query.has("experiment") && `Runs of ${query.get("experiment")}`;
  return h("div", { class: "stack" }, h("h1", {}, scope || "Runs"), filters, results);
}
