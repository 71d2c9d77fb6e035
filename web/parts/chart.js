// One line chart on a canvas, with a cursor for the pointer and the keyboard.

import { h, patch } from "../core/dom.js";
import { bytes, duration, number } from "../core/format.js";
import { scale, ticks, timeTicks } from "./scale.js";

const [HEIGHT, TOP, RIGHT, BOTTOM] = [190, 8, 14, 22];
const MIN_DRAG = 8;
const MAX_IN_CAPTION = 2;

/** As many as there are colours. */
export const MAX_COMPARED = 10;
const colourOf = (index) => `var(--series-${index % MAX_COMPARED})`;

export const swatch = (index) => h("i", { class: "swatch", style: { background: colourOf(index) } });

/** @typedef {{label: string, colour: number, points: {x: number, y: number}[]}} Line its points are in order of x */

export class Chart {
  /** @type {Line[]} */
  #lines = [];
  #cursor = null;
  #dragFrom = null;
  #isLog = false;

  /** @param {(range: [number, number] | null) => void} onZoom */
  constructor(title, { isBytes, isFromZero, onZoom }) {
    Object.assign(this, { title, isBytes, isFromZero, onZoom });
    const place = (event) => event.clientX - this.canvas.getBoundingClientRect().left;
    this.canvas = h("canvas", {
      tabindex: 0,
      role: "img",
      onpointermove: (event) => this.#point(this.x?.value(place(event))),
      onpointerleave: () => this.#dragFrom === null && this.#point(null),
      onpointerdown: (event) => ((this.#dragFrom = place(event)), this.canvas.setPointerCapture(event.pointerId)),
      onpointerup: (event) => this.#endDrag(place(event)),
      onpointercancel: () => (this.#dragFrom = null),
      onkeydown: (event) => this.#press(event),
      onblur: () => this.#point(null),
    });
    [this.heading, this.tip] = [h("figcaption"), h("div", { class: "tip", hidden: true, "aria-live": "polite" })];
    this.element = h("figure", { class: "chart", "aria-label": title }, this.heading, this.canvas, this.tip);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** @param {Line[]} lines */
  show(lines, { isTime, isZoomed }) {
    Object.assign(this, { isTime, isZoomed });
    this.#lines = lines;
    this.draw();
  }

  #format = (value, digits) => (this.isBytes ? bytes(value) : number(value, digits));

  draw() {
    const drawn = this.#lines.filter(({ points }) => points.length);
    const lasts = drawn.map(({ points }) => this.#format(points.at(-1).y));
    const last = ({ label, colour }, index) =>
      h("span", { title: label }, drawn.length > 1 && swatch(colour), lasts[index]);
    const toggle = () => ((this.#isLog = !this.#isLog), this.draw());
    patch(
      this.heading,
      h("strong", { title: this.title }, this.title),
      h("span", { class: "last" }, drawn.length <= MAX_IN_CAPTION && drawn.map(last)),
      this.isZoomed && h("button", { key: "all", onclick: () => this.onZoom(null) }, "Show all"),
      h(
        "button",
        { key: "log", onclick: toggle, "aria-pressed": String(this.#isLog), "aria-label": `Logarithmic ${this.title}` },
        "log",
      ),
    );
    this.canvas.setAttribute(
      "aria-label",
      `${this.title}, last ${lasts.join(", ")}. Arrow keys move along it, + zooms in, and - out.`,
    );
    const width = this.canvas.clientWidth;
    if (!width) return;
    [this.canvas.width, this.canvas.height] = [width * devicePixelRatio, HEIGHT * devicePixelRatio];
    const [pen, style] = [this.canvas.getContext("2d"), getComputedStyle(this.canvas)];
    // A canvas cannot work out a colour that depends on the theme, but the element can.
    const colour = (value) => ((this.canvas.style.color = value), style.color);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${style.fontFamily}`;
    this.#drawAxes(pen, colour, width);
    this.#lines.forEach((line) => this.#drawLine(pen, line, colour));
    this.#drawCursor(pen, colour, width);
  }

  #drawAxes(pen, colour, width) {
    const points = this.#lines.flatMap((line) => line.points);
    this.y = scale(points.map(({ y }) => y).concat(this.isFromZero && !this.#isLog ? 0 : []), [HEIGHT - BOTTOM, TOP], {
      isLog: this.#isLog,
      margin: 0.06,
    });
    const marks = this.y.ticks(
      5,
      this.isBytes ? 1024 ** Math.floor(Math.log2(Math.max(1, this.y.high - this.y.low)) / 10) : 1,
    );
    const labels = marks.map((value) => this.#format(value, 6));
    const left = 10 + Math.max(18, ...labels.map((label) => pen.measureText(label).width));
    this.x = scale(
      points.map(({ x }) => x),
      [left + 4, width - RIGHT],
    );
    [pen.strokeStyle, pen.fillStyle, pen.textAlign, pen.textBaseline] = [
      colour("var(--line)"),
      colour("var(--quiet)"),
      "right",
      "middle",
    ];
    marks.forEach((value, index) => {
      const y = Math.round(this.y.place(value)) + 0.5;
      pen.stroke(new Path2D(`M${left},${y}H${width - RIGHT}`));
      pen.fillText(labels[index], left - 6, y);
    });
    pen.textAlign = "center";
    for (const value of (this.isTime ? timeTicks : ticks)(this.x.low, this.x.high, width / 80)) {
      const label = this.isTime
        ? value >= 0 && (value ? duration(value) : "0")
        : Number.isInteger(value) && number(value);
      if (label)
        pen.fillText(label, Math.min(this.x.place(value), width - pen.measureText(label).width / 2), HEIGHT - 8);
    }
  }

  #drawLine(pen, { points, colour: index }, colour) {
    const [line, dots, faults] = [new Path2D(), new Path2D(), new Path2D()];
    const isDrawn = (point) => point && Number.isFinite(this.y.place(point.y));
    points.forEach((point, at) => {
      const [x, y] = [this.x.place(point.x), this.y.place(point.y)];
      if (!Number.isFinite(point.y)) faults.addPath(new Path2D(`M${x - 3},${TOP}l6,6m0,-6l-6,6`));
      if (!isDrawn(point)) return;
      line[isDrawn(points[at - 1]) ? "lineTo" : "moveTo"](x, y);
      if (points.length <= 30 || !(isDrawn(points[at - 1]) || isDrawn(points[at + 1])))
        dots.moveTo(x, y), dots.arc(x, y, 2.5, 0, 7);
    });
    [pen.lineWidth, pen.lineJoin] = [1.5, "round"];
    pen.strokeStyle = pen.fillStyle = colour(colourOf(index));
    pen.stroke(line);
    pen.fill(dots);
    pen.strokeStyle = colour("var(--bad)");
    pen.stroke(faults);
  }

  #drawCursor(pen, colour, width) {
    const nearest = (points) =>
      points.reduce((a, b) => (Math.abs(b.x - this.#cursor) < Math.abs(a.x - this.#cursor) ? b : a));
    const hits =
      this.#cursor === null
        ? []
        : this.#lines.filter(({ points }) => points.length).map((line) => ({ line, ...nearest(line.points) }));
    this.tip.hidden = hits.length === 0;
    if (this.tip.hidden) return;
    const [{ x }, pointer] = [nearest(hits), this.x.place(this.#cursor)];
    pen.fillStyle = colour("var(--quiet)");
    pen.fillRect(this.x.place(x), TOP, 1, HEIGHT - TOP - BOTTOM);
    pen.globalAlpha = 0.2;
    if (this.#dragFrom !== null) pen.fillRect(this.#dragFrom, TOP, pointer - this.#dragFrom, HEIGHT - TOP - BOTTOM);
    this.tip.classList.toggle("left", pointer > width / 2);
    patch(
      this.tip,
      h("div", { class: "quiet" }, this.isTime ? `after ${duration(x)}` : `step ${x}`),
      hits.map(({ line, y }) =>
        h("div", {}, swatch(line.colour), line.label && `${line.label} `, h("strong", {}, this.#format(y, 6))),
      ),
    );
  }

  #point(value) {
    this.#cursor = value ?? null;
    this.draw();
  }

  #endDrag(to) {
    const from = this.#dragFrom;
    this.#dragFrom = null;
    if (from !== null && Math.abs(to - from) >= MIN_DRAG)
      this.onZoom([Math.min(from, to), Math.max(from, to)].map(this.x.value));
  }

  #press(event) {
    const xs = this.#lines.flatMap(({ points }) => points.map(({ x }) => x)).sort((a, b) => a - b);
    const [at, quarter] = [this.#cursor ?? xs.at(-1), (this.x.high - this.x.low) / 4];
    const action = {
      ArrowLeft: () => this.#point(xs.findLast((x) => x < at - quarter / 25) ?? xs[0]),
      ArrowRight: () => this.#point(xs.find((x) => x > at + quarter / 25) ?? xs.at(-1)),
      "+": () => this.onZoom([at - quarter, at + quarter]),
      "-": () => this.onZoom(null),
    }[event.key];
    if (action && !event.ctrlKey && !event.metaKey && !event.altKey) event.preventDefault(), action();
  }
}
