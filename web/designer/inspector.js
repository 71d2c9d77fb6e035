// The settings of what is selected in the designer, or else of the pipeline.

import { h } from "../core/dom.js";
import { field, select } from "../parts/widgets.js";
import { isMapping } from "./pipeline.js";

/** A number stays text unless it would be written the same. Either way the job gets it as typed. */
const typed = (text) =>
  text.trim() !== "" && String(Number(text)) === text && Number.isFinite(Number(text)) ? Number(text) : text;

/** @param {{pipeline: object, computes: string[], changed: Function, rename: Function}} designer */
export function inspector(designer, box) {
  const { pipeline, computes, changed } = designer;
  const text = (value, set, props) =>
    h("input", { value: String(value ?? ""), oninput: (event) => (set(event.target.value), changed()), ...props });
  const setKey = (holder, key) => (value) => (value === "" ? delete holder()[key] : (holder()[key] = value));
  const compute = (label, none, holder, key) => {
    const present = String(holder()[key] ?? "");
    const options = [...new Set(["", present, ...computes.map((name) => `azureml:${name}`)])].map((it) => [
      it,
      it.replace(/^azureml:/, "") || none,
    ]);
    return field(
      label,
      select(label, options, present, (value) => (setKey(holder, key)(value), changed())),
    );
  };

  if (!box) {
    const values = Object.entries(pipeline.part("inputs")).filter(([, value]) => !isMapping(value));
    return h(
      "div",
      { key: "pipeline" },
      h("h2", {}, "Pipeline"),
      field(
        "Display name",
        text(pipeline.file.display_name, (value) => (pipeline.file.display_name = value)),
      ),
      field(
        "Experiment",
        text(pipeline.file.experiment_name, (value) => (pipeline.file.experiment_name = value)),
      ),
      compute("Default compute", "Serverless", () => pipeline.part("settings"), "default_compute"),
      values.map(([name, value]) =>
        field(
          name,
          text(value, (given) => (pipeline.part("inputs")[name] = typed(given))),
        ),
      ),
    );
  }

  const { id, name } = box;
  const setInput = (port) => (value) => pipeline.setInput({ box: id, port }, value === "" ? undefined : typed(value));
  const parameter = ({ name: port, type, declared, value, isRequired }) => {
    const choices = type === "boolean" ? ["true", "false"] : Array.isArray(declared.enum) && declared.enum.map(String);
    const fallback =
      declared.default === undefined ? (isRequired ? "Required" : "Optional") : `Default: ${declared.default}`;
    const note = [
      type,
      declared.min !== undefined && `at least ${declared.min}`,
      declared.max !== undefined && `at most ${declared.max}`,
      declared.description,
    ];
    const options = choices && [...new Set(["", String(value ?? ""), ...choices])].map((it) => [it, it || fallback]);
    const control = options
      ? select(port, options, value ?? "", (it) => (setInput(port)(it), changed()))
      : text(value, setInput(port), { placeholder: fallback, "aria-label": port });
    return field(port, control, note.filter(Boolean).join(", "));
  };
  const input = ({ name: port, value }) => {
    const from = pipeline.source(value);
    const origin = from
      ? `${from.box.split(".")[1]}${from.box.startsWith("jobs") ? `.${from.port}` : ""}`
      : (value?.path ?? value ?? "Not connected");
    return h(
      "div",
      { class: "row" },
      h("span", { class: "grows" }, `${port} ← `, h("span", { class: "quiet" }, String(origin))),
      value !== undefined &&
        h("button", { "aria-label": `Disconnect ${port}`, onclick: () => (setInput(port)(""), changed()) }, "×"),
    );
  };
  const output = (port) => {
    const exposed = pipeline.exposedAs(port);
    const toggle = () => (pipeline.setExposed(name, port, !exposed), changed());
    const asset = () => pipeline.part("outputs", exposed);
    return h(
      "div",
      {},
      h(
        "label",
        { class: "check" },
        h("input", { type: "checkbox", checked: Boolean(exposed), onchange: toggle }),
        `${port.name} is an output of the pipeline`,
      ),
      exposed &&
        field(
          `Register ${port.name} as`,
          text(pipeline.file.outputs?.[exposed]?.name, setKey(asset, "name"), { placeholder: "Not registered" }),
        ),
    );
  };
  const group = (title, items) => items.length > 0 && [h("h3", {}, title), items];
  return h(
    "div",
    { key: id },
    h("h2", {}, box.isData ? "Data" : "Step"),
    field("Name", h("input", { value: name, onchange: (event) => designer.rename(box, event.target.value) })),
    box.isData
      ? field(
          "Path",
          text(
            pipeline.file.inputs[name].path,
            setKey(() => pipeline.part("inputs", name), "path"),
          ),
        )
      : [
          compute("Compute", "The pipeline's", () => pipeline.part("jobs", name), "compute"),
          group("Parameters", box.parameters.map(parameter)),
          group("Inputs", box.inputs.map(input)),
          group("Outputs", box.outputs.map(output)),
        ],
    h("p", {}, h("button", { onclick: () => (pipeline.remove(box), changed()) }, "Remove")),
  );
}
