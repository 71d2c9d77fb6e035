// A search's trials: the leaderboard, and their values as parallel coordinates.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { isNumeric, number, parameter } from "../core/format.js";
import { address } from "../core/route.js";
import { MAX_COMPARED } from "./chart.js";
import { scale } from "./scale.js";
import { empty, panel, status, table } from "./widgets.js";

const [HEIGHT, TOP, BOTTOM, SIDE, AXIS_GAP] = [280, 34, 12, 90, 150];
const MAX_ROWS = 100;

export function sweep(context, live) {
  const [plot, board] = [h("div", { class: "scrolls" }), h("div")];
  /** By name. A trial's values never change, so each is read once. */
  const values = new Map();
  let [run, pointed] = [null, null];

  const refresh = live.on([], async (signal) => {
    const isMissing = () => run?.job.sweep && run.board?.rows.some(({ name }) => name && !values.has(name));
    for (let page_token = ""; isMissing(); ) {
      const page = await call(
        "Runs/ListRuns",
        { workspace: context.workspace, parent: run.name, page_token, page_size: 200, include_archived: true },
        signal,
      );
      page.runs.forEach(({ name, job }) => values.set(name, job.command?.search_space ?? {}));
      if (!(page_token = page.next_page_token)) break;
    }
    draw();
  });
  const point = (name) => ((pointed = name), draw());
  const pointing = (name) => ({
    onpointerenter: () => point(name),
    onpointerleave: () => point(null),
    onfocus: () => point(name),
    onblur: () => point(null),
  });

  function draw() {
    if (!run) return;
    const { objective, search_space = {} } = run.job.sweep ?? run.job.automl;
    const names = Object.keys(search_space);
    const trials = (run.board?.rows ?? []).map((row) => ({ ...row, values: values.get(row.name) ?? {} }));
    const columns = [
      {
        title: "Trial",
        cell: ({ name, key }) => [
          h("a", { href: context.link("runs", name), ...pointing(name) }, key),
          name === run.board.best_child && h("span", { class: "badge" }, "Best"),
        ],
      },
      { title: "Status", cell: (trial) => status(trial.status) },
      {
        title: `${objective.primary_metric} ${objective.minimize ? "↓" : "↑"}`,
        class: "number",
        cell: ({ score }) => score !== undefined && number(score, 5),
      },
      ...(names.length
        ? names.map((name) => ({ title: name, class: "number", cell: (trial) => parameter(trial.values[name]) }))
        : [{ title: "Algorithm", cell: ({ detail }) => detail }]),
    ];
    const compare = address(
      [context.workspace, "compare"],
      trials.slice(0, MAX_COMPARED).map(({ name }) => ["run", name]),
    );
    const all = address([context.workspace, "runs"], { parent: run.name });
    patch(
      board,
      trials.length === 0
        ? empty("No trial has started.")
        : [
            table(
              columns,
              trials.slice(0, MAX_ROWS),
              ({ key }) => key,
              ({ name }) => name === pointed && "pointed",
            ),
            h(
              "p",
              { class: "row" },
              h("a", { href: compare }, `Compare the best ${Math.min(MAX_COMPARED, trials.length)}`),
              h("a", { href: all }, "List all trials"),
            ),
          ],
    );
    const scored = trials.filter(({ name, score }) => values.has(name) && Number.isFinite(score));
    patch(plot, scored.length ? coordinates(scored, search_space, objective) : empty("No trial has a score yet."));
    plot.parentNode.hidden = names.length === 0;
  }

  /** `trials` come best first. */
  function coordinates(trials, space, objective) {
    const axes = [
      ...Object.entries(space).map(([name, { log }]) =>
        axis(
          name,
          trials.map((trial) => trial.values[name] ?? ""),
          log,
        ),
      ),
      axis(
        objective.primary_metric,
        trials.map(({ score }) => String(score)),
        false,
      ),
    ];
    const width = Math.max(plot.clientWidth, 2 * SIDE + AXIS_GAP * (axes.length - 1));
    const x = (index) => SIDE + (index * (width - 2 * SIDE)) / (axes.length - 1);
    const line = ({ name, key, score }, rank) =>
      h(
        "path",
        {
          key: name,
          class: `trial ${name === pointed ? "pointed" : ""}`,
          ...pointing(name),
          onfocus: null,
          d: `M${axes.map((it, index) => `${x(index)},${it.places[rank]}`).join("L")}`,
          style: { "--rank": `${Math.round((100 * rank) / Math.max(1, trials.length - 1))}%` },
          onclick: () => (location.hash = context.link("runs", name)),
        },
        h("title", {}, `Trial ${key}: ${number(score)}`),
      );
    return h(
      "svg",
      {
        class: "coordinates",
        width,
        height: HEIGHT,
        role: "img",
        "aria-label": "Each trial's values and score. The leaderboard has the same.",
      },
      h("g", {}, trials.map(line).reverse()),
      axes.map(({ title, marks }, index) =>
        h(
          "g",
          { transform: `translate(${x(index)})` },
          h("line", { y1: TOP, y2: HEIGHT - BOTTOM }),
          h("text", { class: "name", y: 14 }, title),
          marks.map(([label, y]) => h("text", { class: index ? "" : "before", x: index ? 6 : -6, y }, label)),
        ),
      ),
    );
  }

  const element = h("div", { class: "stack" }, panel("Leaderboard", board), panel("Parallel coordinates", plot));
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(plot);
  return { element, setRun: (given) => ((run = given), refresh()) };
}

function axis(title, texts, isLog) {
  const range = [HEIGHT - BOTTOM, TOP];
  const distinct = [...new Set(texts)].sort((a, b) => (texts.every(isNumeric) ? a - b : a.localeCompare(b)));
  if (texts.every(isNumeric) && distinct.length > 6) {
    const { place, ticks } = scale(texts.map(Number), range, {
      isLog: isLog && texts.every((text) => text > 0),
      margin: 0.03,
    });
    return {
      title,
      places: texts.map((text) => place(Number(text))),
      marks: ticks(5).map((value) => [number(value), place(value)]),
    };
  }
  const { place } = scale([0, distinct.length - 1], range, { margin: 0.03 });
  const marks = distinct.map((text, index) => [parameter(text).slice(0, 14), place(index)]);
  return {
    title,
    places: texts.map((text) => place(distinct.indexOf(text))),
    marks: marks.filter((_, index) => index % Math.ceil(marks.length / 15) === 0),
  };
}
