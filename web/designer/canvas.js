// The designer's canvas. Ports are connected by dragging from one to another, or by pressing one and then the other.

import { h, patch } from "../core/dom.js";
import { at, edge, extent, layOut, NODE_WIDTH } from "../parts/graph.js";

const [HEAD, ROW, FOOT] = [48, 24, 8];
const ARROWS = { ArrowLeft: [-16, 0], ArrowRight: [16, 0], ArrowUp: [0, -16], ArrowDown: [0, 16] };
export const DRAGGED_ASSET = "application/x-runyard-asset";

export class Canvas {
  /** Those that somebody has placed, by id. The others are laid out. */
  placed = new Map();
  selected = null;
  /** The output that waits for an input, and the pointer while it is dragged. */
  #from = null;
  #pointer = null;

  /** @param {{pipeline: object, changed: Function, say: Function, drop: Function}} designer */
  constructor(designer) {
    this.designer = designer;
    this.sheet = h("div", { class: "sheet" });
    this.element = h(
      "div",
      {
        class: "graph canvas",
        role: "group",
        "aria-label": "Canvas",
        onclick: ({ target }) => !target.closest(".node") && this.select(null),
        onkeydown: ({ key }) => key === "Escape" && this.#start(null),
        ondragover: (event) => event.dataTransfer.types.includes(DRAGGED_ASSET) && event.preventDefault(),
        ondrop: (event) => (
          event.preventDefault(), designer.drop(event.dataTransfer.getData(DRAGGED_ASSET), this.#placeOf(event))
        ),
      },
      this.sheet,
    );
  }

  #placeOf({ clientX, clientY }) {
    const { left, top } = this.sheet.getBoundingClientRect();
    return { x: Math.max(0, clientX - left), y: Math.max(0, clientY - top) };
  }

  select(id) {
    [this.selected, this.#from] = [id, null];
    this.designer.changed();
  }

  #start(from) {
    this.#from = from;
    this.designer.say(from ? `Choose an input for ${from.port}.` : "");
    this.draw();
  }

  #finish(to) {
    const { pipeline, say } = this.designer;
    if (!this.#from) return this.select(to.box);
    const obstacle = pipeline.obstacle(this.#from, to);
    say(obstacle ?? `Connected ${this.#from.port} to ${to.port}.`);
    if (!obstacle) pipeline.connect(this.#from, to);
    this.select(to.box);
  }

  /** Calls `move` while the pointer is held, and then `end` if it has moved. */
  #drag(down, move, end = () => {}) {
    const over = new AbortController();
    let hasMoved = false;
    addEventListener(
      "pointermove",
      (event) => {
        hasMoved ||= Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) > 4;
        if (hasMoved) move(event), this.draw();
      },
      over,
    );
    for (const name of ["pointerup", "pointercancel"])
      addEventListener(name, (event) => (over.abort(), hasMoved && end(event)), over);
  }

  #dragEdge(down, from) {
    this.#drag(
      down,
      (event) => ([this.#from, this.#pointer] = [from, this.#placeOf(event)]),
      ({ clientX, clientY }) => {
        const { box, port } = document.elementFromPoint(clientX, clientY)?.closest(".port.in")?.dataset ?? {};
        this.#pointer = null;
        // After the click that ends the drag, which would otherwise undo this.
        setTimeout(() => (port ? ((this.#from = from), this.#finish({ box, port })) : this.#start(null)));
      },
    );
  }

  #move(id, { x, y }, [right, down]) {
    this.placed = new Map(this.places).set(id, { x: Math.max(0, x + right), y: Math.max(0, y + down) });
  }

  #press(event, box) {
    const step = ARROWS[event.key];
    if (step) this.#move(box.id, this.places.get(box.id), step);
    else if (event.key === "Delete" || event.key === "Backspace") this.designer.pipeline.remove(box);
    else return;
    event.preventDefault();
    this.designer.changed();
  }

  draw() {
    const { pipeline } = this.designer;
    const { edges } = pipeline;
    const boxes = pipeline.boxes.map((box) => ({
      ...box,
      height: HEAD + ROW * (box.inputs.length + box.outputs.length) + FOOT,
      needs: edges.filter(({ to }) => to.box === box.id).map(({ from }) => from.box),
    }));
    this.places = layOut(boxes);
    // One that is new among placed ones comes below them.
    let free = Math.max(
      0,
      ...boxes.filter(({ id }) => this.placed.has(id)).map(({ id, height }) => this.placed.get(id).y + height),
    );
    for (const { id, height } of free ? boxes : []) {
      this.places.set(id, this.placed.get(id) ?? { x: 16, y: free + 18 });
      if (!this.placed.has(id)) free += height + 18;
    }
    const point = ({ box: id, port }, side) => {
      const box = boxes.find((it) => it.id === id);
      if (!box) return null;
      const index = box[side].findIndex(({ name }) => name === port);
      const { x, y } = this.places.get(id);
      const row = index + (side === "outputs" ? box.inputs.length : 0);
      return [x + (side === "outputs" ? NODE_WIDTH : 0), y + (index < 0 ? HEAD / 2 : HEAD + ROW * (row + 0.5))];
    };
    const lines = edges.map(({ from, to }) => [point(from, "outputs"), point(to, "inputs")]).filter(([from]) => from);
    Object.assign(this.sheet.style, extent(boxes, this.places));
    patch(
      this.sheet,
      h(
        "svg",
        { key: "edges", "aria-hidden": "true" },
        lines.map((ends) => edge(...ends)),
        this.#pointer && edge(point(this.#from, "outputs"), [this.#pointer.x, this.#pointer.y], { class: "pending" }),
      ),
      boxes.map((box) => this.#box(box)),
      boxes.length === 0 &&
        h("p", { key: "empty", class: "empty" }, "Add components and data, or open a pipeline's file."),
    );
  }

  #box(box) {
    const { id, name, about, isData } = box;
    const place = this.places.get(id);
    const port = (side, { name: port, type }, props) =>
      h(
        "button",
        {
          ...props,
          class: `port ${side} ${props.class ?? ""}`,
          "aria-label": `${side === "in" ? "Input" : "Output"} ${port} of ${name}`,
        },
        h("span", {}, port),
        h("small", {}, type),
      );
    const input = (it) => {
      const to = { box: id, port: it.name };
      const offer = this.#from && (this.designer.pipeline.obstacle(this.#from, to) ? "unfit" : "fit");
      const state = it.value === undefined ? it.isRequired && "missing" : "given";
      return port("in", it, {
        class: `${offer || ""} ${state || ""}`,
        "data-box": id,
        "data-port": it.name,
        onclick: () => this.#finish(to),
      });
    };
    const output = (it) => {
      const [from, isOn] = [{ box: id, port: it.name }, this.#from?.box === id && this.#from.port === it.name];
      return port("out", it, {
        "aria-pressed": String(isOn),
        onclick: () => this.#start(isOn ? null : from),
        onpointerdown: (event) => this.#dragEdge(event, from),
      });
    };
    const drag = (down) =>
      this.#drag(
        down,
        (event) => this.#move(id, place, [event.clientX - down.clientX, event.clientY - down.clientY]),
        () => this.designer.changed(),
      );
    return h(
      "div",
      {
        key: id,
        class: `node box ${isData ? "data" : ""} ${id === this.selected ? "selected" : ""}`,
        style: at(place),
      },
      h(
        "button",
        {
          class: "head",
          "aria-label": `${isData ? "Data" : "Step"} ${name}`,
          onclick: () => this.select(id),
          onpointerdown: drag,
          onkeydown: (event) => this.#press(event, box),
        },
        h("strong", {}, name),
        h("small", { title: about }, about),
      ),
      box.inputs.map(input),
      box.outputs.map(output),
    );
  }
}
