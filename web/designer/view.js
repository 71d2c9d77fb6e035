// The designer: registered assets on the left, the canvas, and the file that they make, checked as it changes.

import { call, idempotencyKey, Refusal, toBase64 } from "../core/api.js";
import { h, patch, problem, prose } from "../core/dom.js";
import { toYaml } from "../core/yaml.js";
import { ask, empty, panel } from "../parts/widgets.js";
import { Canvas, DRAGGED_ASSET } from "./canvas.js";
import { inspector } from "./inspector.js";
import { isMapping, Pipeline } from "./pipeline.js";

const KINDS = { COMPONENT: "Components", DATA: "Data", MODEL: "Models" };
const MAX_FILE_BYTES = 256 << 10;

class Designer {
  /** Definitions, by the text that names them. */
  #components = new Map();
  #assets = {};
  #filter = "";
  /** The scheduler's word on the YAML that it was last given. */
  #verdict = {};
  computes = [];

  constructor(context) {
    this.context = context;
    this.draftKey = `runyard.draft.${context.workspace}`;
    const draft = JSON.parse(localStorage.getItem(this.draftKey)) ?? {};
    this.pipeline = new Pipeline(draft.file, this.#components);
    this.canvas = Object.assign(new Canvas(this), { placed: new Map(draft.placed) });
    [this.palette, this.settings, this.verdict, this.failure] = [
      h("div"),
      h("div", { class: "panel inspector" }),
      h("div"),
      h("div"),
    ];
    [this.note, this.yaml] = [h("span", { class: "quiet grows", role: "status" }), h("pre", { tabindex: 0 })];
    const live = context.live();
    live.on(["state"], (signal) => this.#readAssets(signal), 2000);
    this.check = live.on([], (signal) => this.#check(signal));
    this.changed();
  }

  say = (text) => patch(this.note, text);

  changed = () => {
    const { pipeline, canvas } = this;
    localStorage.setItem(this.draftKey, JSON.stringify({ file: pipeline.file, placed: [...canvas.placed] }));
    this.#draw();
    this.check();
  };

  drop = (key, place) => {
    const [kind, name] = key.split(" ");
    const id = this.pipeline.add(this.#assets[kind].find((asset) => asset.name === name));
    if (place) this.canvas.placed = new Map(this.canvas.places).set(id, place);
    this.say(`Added ${id.split(".")[1]}.`);
    this.canvas.select(id);
  };

  rename(box, wanted) {
    const [refusal, { placed }] = [this.pipeline.rename(box, wanted), this.canvas];
    const id = refusal ? box.id : `${box.id.split(".")[0]}.${wanted}`;
    if (placed.has(box.id)) placed.set(id, placed.get(box.id));
    this.say(refusal ?? "");
    // Not at once: the field that has just lost the focus is replaced.
    setTimeout(() => this.canvas.select(id));
  }

  get text() {
    return toYaml(this.pipeline.tidy);
  }

  #readFile(bytes, signal) {
    return call("Views/ReadJobFile", { workspace: this.context.workspace, content: toBase64(bytes) }, signal);
  }

  async #readAssets(signal) {
    const list = async (kind) => [
      kind,
      (await call("Assets/ListAssets", { workspace: this.context.workspace, kind: `ASSET_KIND_${kind}` }, signal))
        .assets,
    ];
    this.#assets = Object.fromEntries(await Promise.all(Object.keys(KINDS).map(list)));
    this.computes = (await call("Computes/ListComputes", {}, signal)).computes.map(({ spec }) => spec.name);
    this.#draw();
  }

  async #check(signal) {
    const unlessRefused = (fallback) => (error) => (error.isTransient ? Promise.reject(error) : fallback(error));
    for (const reference of this.pipeline.references.filter((it) => !this.#components.has(it))) {
      const [, name, version, label] = reference.match(/^azureml:([^:@]*)(?::(.*)|@(.*))?/s);
      const request = {
        workspace: this.context.workspace,
        kind: "ASSET_KIND_COMPONENT",
        asset: { name, version, label: label === "latest" ? "" : label },
      };
      // The file's check says what is wrong with one that is not there.
      const asset = await call("Assets/GetAsset", request, signal).catch(unlessRefused(() => null));
      if (asset) this.#components.set(reference, JSON.parse(asset.component.definition));
    }
    const { text } = this;
    if (text !== this.#verdict.text) {
      this.#verdict = {
        text,
        ...(await this.#readFile(new TextEncoder().encode(text), signal).catch(
          unlessRefused((error) => ({ problem: error })),
        )),
      };
    }
    this.#draw();
  }

  #draw() {
    const { boxes } = this.pipeline;
    const { problem: fault, warnings = [], job, text = "" } = this.#verdict;
    const hasSteps = boxes.some(({ isData }) => !isData);
    this.canvas.draw();
    patch(
      this.settings,
      inspector(
        this,
        boxes.find(({ id }) => id === this.canvas.selected),
      ),
    );
    patch(
      this.yaml,
      this.text
        .split("\n")
        .slice(0, -1)
        .map((line, index) => h("div", { class: hasSteps && index + 1 === fault?.line && "faulty" }, line)),
    );
    const step =
      fault?.line &&
      text
        .split("\n")
        .slice(0, fault.line)
        .join("\n")
        .match(/^jobs:$[\s\S]*^ {2}([\w-]+):/m)?.[1];
    patch(
      this.verdict,
      hasSteps && fault && problem({ ...fault, message: `${step ? `in ${step}, ` : ""}${fault.message}` }),
      warnings.map((warning) => h("p", { class: "warning" }, prose(warning))),
      job && h("p", { class: "good" }, "The pipeline is valid."),
    );
    patch(
      this.palette,
      Object.entries(this.#assets).map(([kind, assets]) => this.#shelf(kind, assets)),
    );
  }

  #shelf(kind, assets) {
    const item = ({ name, version, description }) =>
      h(
        "button",
        {
          key: name,
          draggable: "true",
          title: description,
          "aria-label": `Add ${name}`,
          onclick: () => this.drop(`${kind} ${name}`),
          ondragstart: (event) => event.dataTransfer.setData(DRAGGED_ASSET, `${kind} ${name}`),
        },
        h("span", {}, name),
        h("small", {}, version),
      );
    return h(
      "div",
      { class: "list" },
      h("h3", {}, KINDS[kind]),
      assets
        .filter(({ name }) => name.toLowerCase().includes(this.#filter))
        .slice(0, 100)
        .map(item),
      assets.length === 0 && empty(h("code", {}, `runyard ${kind.toLowerCase()} create`), " registers one."),
    );
  }

  #replace(file) {
    [this.pipeline, this.canvas.placed] = [new Pipeline(file, this.#components), new Map()];
    this.canvas.select(null);
  }

  /** What has been drawn is not thrown away without a question. */
  #startOver(title, file) {
    if (this.pipeline.boxes.length === 0 || this.text === this.savedText) return this.#replace(file);
    ask({
      title,
      verb: "Discard",
      isDangerous: true,
      content: h("p", {}, "The pipeline on the canvas has not been saved."),
      act: async () => this.#replace(file),
    });
  }

  async #open(input) {
    const [file] = input.files;
    const bytes = new Uint8Array(await file.slice(0, MAX_FILE_BYTES + 1).arrayBuffer());
    input.value = "";
    const { json, problem: fault } = await this.#readFile(bytes);
    if (!json)
      throw new Refusal({
        ...fault,
        message: `${file.name}${fault.line ? `, line ${fault.line}` : ""}: ${fault.message}`,
      });
    // To a script, `1.0` is not `1`, and a long seed must not be rounded.
    const asTyped = (_, value, { source } = {}) =>
      typeof value === "number" && source && source !== String(value) ? source : value;
    const opened = JSON.parse(json, asTyped);
    if (!isMapping(opened) || opened.type !== "pipeline" || !isMapping(opened.jobs)) {
      throw new Refusal({
        message: `${file.name} is not a pipeline job`,
        hint: "open a file that has `type: pipeline` and `jobs`",
      });
    }
    this.#startOver(`Open ${file.name}?`, opened);
  }

  #save() {
    const href = `data:application/yaml;base64,${toBase64(new TextEncoder().encode((this.savedText = this.text)))}`;
    h("a", { href, download: "pipeline.yml" }).click();
  }

  async #submit() {
    const {
      text,
      context: { workspace, link },
    } = this;
    // A second press, as after a broken connection, must not make a second run.
    if (this.submission?.text !== text) this.submission = { text, key: idempotencyKey() };
    const { job, problem: fault, warnings } = await this.#readFile(new TextEncoder().encode(text));
    if (!job) throw new Refusal({ message: "the pipeline cannot be submitted yet", hint: fault?.message });
    job.experiment_name ||= "designer";
    location.hash = link(
      "runs",
      (await call("Runs/SubmitRun", { workspace, job, warnings, idempotency_key: this.submission.key })).name,
    );
  }

  get element() {
    const reporting = (action) => (event) => (
      patch(this.failure), action(event).catch((error) => patch(this.failure, problem(error)))
    );
    const picker = h("input", {
      type: "file",
      accept: ".yml,.yaml,.json",
      hidden: true,
      onchange: reporting(() => this.#open(picker)),
    });
    const search = (event) => ((this.#filter = event.target.value.toLowerCase()), this.#draw());
    const button = (label, onclick, props) => h("button", { onclick, ...props }, label);
    return h(
      "div",
      { class: "stack" },
      h(
        "div",
        { class: "row" },
        h("h1", {}, "Designer"),
        this.note,
        picker,
        button("New", () => this.#startOver("Start a new pipeline?")),
        button("Open YAML", () => picker.click()),
        button("Save YAML", () => this.#save()),
        button("Tidy up", () => (this.canvas.placed.clear(), this.changed())),
        this.context.isMember &&
          button(
            "Submit",
            reporting(() => this.#submit()),
            { class: "primary" },
          ),
      ),
      this.failure,
      h(
        "div",
        { class: "workbench" },
        h(
          "div",
          { class: "panel palette" },
          h("input", { type: "search", placeholder: "Search", "aria-label": "Search assets", oninput: search }),
          this.palette,
        ),
        h("div", { class: "stack" }, this.canvas.element, this.verdict),
        this.settings,
      ),
      panel("YAML", this.yaml),
    );
  }
}

export const designerView = (context) => new Designer(context).element;
