// The charts of one run's metrics, or of several overlaid. After the first read, only new points are fetched.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { number } from "../core/format.js";
import { Chart, swatch } from "./chart.js";
import { empty } from "./widgets.js";

const MAX_CHARTS = 24;
const MAX_LINES_A_CALL = 200;
const BUCKETS = 400;
/** Once this many have been added up, they are all thinned afresh. */
const MAX_POINTS = 6 * BUCKETS;

const SAMPLES = {
  gpu_utilization_percent: "GPU use (%)",
  gpu_memory_bytes: "GPU memory",
  cpus: "CPUs in use",
  memory_bytes: "Memory",
  gpu_power_watts: "GPU power (W)",
  gpu_temperature_celsius: "GPU temperature (°C)",
  disk_read_bytes: "Read from disk",
  disk_written_bytes: "Written to disk",
  disk_free_bytes: "Free disk",
};

/** Every node's and every GPU's samples of one kind share a chart. */
function placeOfSample(name) {
  const [, node, gpu, kind] = name.match(/^(?:node_(\d+)_)?(?:gpu_(\d+)_)?(.*)$/s);
  const label = [node && `node ${node}`, gpu && `GPU ${gpu}`].filter(Boolean).join(" ");
  return { title: SAMPLES[gpu ? `gpu_${kind}` : kind] ?? name, label, isBytes: kind.endsWith("_bytes") };
}

export class Metrics {
  /** By title: the chart, its zoom, and its series by run, attempt and name. */
  #groups = new Map();
  #filter = "";

  /** @param {() => {name: string, attempt: number, label?: string}[]} sources */
  constructor({ workspace, signal }, live, { system = false, sources }) {
    Object.assign(this, { workspace, system, sources });
    const filter = (event) => ((this.#filter = event.target.value.toLowerCase()), this.refresh());
    this.search = h("input", {
      type: "search",
      placeholder: "Filter metrics",
      "aria-label": "Filter metrics",
      hidden: true,
      oninput: filter,
    });
    [this.tiles, this.charts, this.note] = [h("div", { class: "tiles" }), h("div", { class: "charts" }), h("div")];
    this.element = h("div", { class: "metrics" }, this.search, this.tiles, this.charts, this.note);
    this.refresh = live.on(["results"], (signal) => this.#read(signal));
    const redraw = () => this.#groups.forEach(({ chart }) => chart.draw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw, { signal });
  }

  async #read(signal) {
    const sources = this.sources();
    const about = ({ name, attempt }) => ({ workspace: this.workspace, name, attempt, system: this.system });
    const lists = await Promise.all(sources.map((source) => call("Views/ListMetrics", about(source), signal)));
    const all = sources.flatMap((source, colour) =>
      lists[colour].names.map((metric) => ({
        source,
        metric,
        colour,
        key: `${source.name} ${source.attempt} ${metric}`,
        ...(this.system ? placeOfSample(metric) : { title: metric, label: source.label }),
      })),
    );
    const titles = [
      ...new Set([...(this.system ? Object.values(SAMPLES) : []), ...all.map(({ title }) => title)]),
    ].filter((title) => all.some((series) => series.title === title));
    const matching = titles.filter((title) => title.toLowerCase().includes(this.#filter));
    this.#groups = new Map(
      matching.slice(0, MAX_CHARTS).map((title) => [
        title,
        this.#group(
          title,
          all.filter((it) => it.title === title),
        ),
      ]),
    );
    await Promise.all(sources.map((source) => this.#readPoints(source, about(source), signal)));
    this.search.hidden = titles.length <= 9 && !this.#filter;
    this.#draw(sources.length, matching.length);
  }

  #group(title, wanted) {
    const group = this.#groups.get(title) ?? { series: [], zoom: null };
    const onZoom = (zoom) => {
      group.zoom = zoom;
      group.series = group.series.map((series) => ({ ...series, isOutdated: true }));
      this.refresh();
    };
    group.chart ??= new Chart(title, { isBytes: wanted[0].isBytes, isFromZero: this.system, onZoom });
    group.series = wanted.map((it) =>
      Object.assign(group.series.find(({ key }) => key === it.key) ?? { points: [], marks: [] }, it),
    );
    return group;
  }

  async #readPoints(source, about, signal) {
    const due = [...this.#groups.values()].flatMap((group) =>
      group.series.filter((series) => series.source === source).map((series) => ({ group, series })),
    );
    for (let at = 0; at < due.length; at += MAX_LINES_A_CALL)
      await this.#readLines(due.slice(at, at + MAX_LINES_A_CALL), about, signal);
  }

  async #readLines(due, about, signal) {
    const charts = due.map(({ group: { zoom, isTime }, series }) => {
      const [first, last] = (zoom ?? []).map((x) => x + (isTime ? series.origin : 0));
      const span = zoom && { [isTime ? "timestamps" : "steps"]: { first: Math.floor(first), last: Math.ceil(last) } };
      return {
        metric: series.metric,
        marks: series.isOutdated || series.points.length > MAX_POINTS ? [] : series.marks,
        ...span,
      };
    });
    const reply = await call("Views/ReadCharts", { ...about, charts, buckets: BUCKETS }, signal);
    reply.charts.forEach(({ points, marks }, index) => {
      const { series } = due[index];
      Object.assign(series, {
        points: charts[index].marks.length ? series.points.concat(points) : points,
        marks,
        isOutdated: false,
      });
      series.origin ??= points[0]?.timestamp;
    });
  }

  #draw(sourceCount, matchCount) {
    const groups = [...this.#groups];
    const isOneValue = ([, { series, zoom }]) =>
      !this.system && !zoom && series.every(({ points }) => points.length <= 1);
    const value = ({ points, colour, label }) =>
      points.length > 0 && h("strong", { title: label }, sourceCount > 1 && swatch(colour), number(points[0].value, 5));
    patch(
      this.tiles,
      groups
        .filter(isOneValue)
        .map(([title, { series }]) => h("div", { key: title }, h("span", { title }, title), series.map(value))),
    );
    const charted = groups.filter((group) => !isOneValue(group)).map(([, group]) => group);
    const elements = charted.map(({ chart }) => chart.element);
    [...this.charts.children].filter((old) => !elements.includes(old)).forEach((old) => old.remove());
    elements.forEach(
      (element, index) =>
        this.charts.children[index] === element ||
        this.charts.insertBefore(element, this.charts.children[index] ?? null),
    );
    charted.forEach((group) => this.#drawChart(group));
    const nothing = this.system
      ? "There are no samples. They begin a second after the command starts."
      : "No metrics have been logged.";
    patch(
      this.note,
      matchCount === 0 && empty(this.#filter ? "No metric matches." : nothing),
      matchCount > MAX_CHARTS && empty(`These are ${MAX_CHARTS} of ${matchCount} metrics. Filter them to see others.`),
    );
  }

  #drawChart(group) {
    // MLflow gives step 0 to every point of a script that names none.
    const hasSteps = group.series.some(({ points }) => points.some(({ step }) => step !== points[0].step));
    if (!group.zoom) group.isTime = this.system || !hasSteps;
    const lines = group.series.map(({ label, colour, points, origin }, index) => ({
      label,
      colour: this.system ? index : colour,
      points: points
        .map((it) => ({ x: group.isTime ? it.timestamp - origin : it.step, y: Number(it.value) }))
        .sort((a, b) => a.x - b.x),
    }));
    group.chart.show(lines, { isTime: group.isTime, isZoomed: Boolean(group.zoom) });
  }
}
