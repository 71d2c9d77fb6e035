// The pipeline that is being designed. It is the file's own keys and values, so what the designer does not know of
// is saved as it was opened.

import { dataType } from "../parts/job-file.js";

const SCHEMA = "https://azuremlschemas.azureedge.net/latest/pipelineJob.schema.json";
const VALUE_TYPES = ["string", "integer", "number", "boolean"];
const BINDING = /^\s*\$\{\{\s*(?:parent\.)?(?:inputs\.([^\s}]+)|jobs\.([^\s.}]+)\.outputs\.([^\s}]+))\s*\}\}\s*$/;

export const isMapping = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const mapping = (value) => (isMapping(value) ? value : {});
const entries = (value) => Object.entries(mapping(value));
const textOf = (value) => String(isMapping(value) ? (value.path ?? "") : value);

/**
 * @typedef {{name: string, type?: string, isRequired?: boolean, declared: object, value: any}} Port
 * @typedef {{id: string, name: string, isData: boolean, about: string, inputs: Port[], parameters: Port[], outputs: Port[]}} Box
 * @typedef {{box: string, port: string}} End a box's id is `inputs.NAME` or `jobs.NAME`
 */

/** Whether data of one type can be read as another. A port that names no type takes any. */
function fits(from, to) {
  if (!from || !to || from === to || to === "path" || from === "path") return true;
  return to === "uri_folder" ? from !== "uri_file" : to === "custom_model" && from.endsWith("_model");
}

export class Pipeline {
  /** @param {Map<string, object>} components definitions, by the text that names them */
  constructor(file, components) {
    this.file = file ?? {
      $schema: SCHEMA,
      type: "pipeline",
      display_name: "",
      experiment_name: "designer",
      settings: {},
      inputs: {},
      outputs: {},
      jobs: {},
    };
    this.components = components;
  }

  /** A mapping of the file, which is made if there is none. */
  part(...keys) {
    return keys.reduce(
      (holder, key) => (Object.hasOwn(holder, key) && isMapping(holder[key]) ? holder[key] : (holder[key] = {})),
      this.file,
    );
  }

  get references() {
    return entries(this.file.jobs)
      .map(([, step]) => step?.component ?? step?.trial)
      .filter((it) => typeof it === "string" && it.startsWith("azureml:"));
  }

  /** @returns {Box[]} */
  get boxes() {
    const data = entries(this.file.inputs)
      .filter(([, input]) => isMapping(input))
      .map(([name, { type = "uri_folder", path = "" }]) => ({
        id: `inputs.${name}`,
        name,
        isData: true,
        about: String(path).replace(/^azureml:(?!\/)/, ""),
        inputs: [],
        parameters: [],
        outputs: [{ name: "data", type }],
      }));
    return [...data, ...entries(this.file.jobs).map(([name, step]) => this.#stepBox(name, mapping(step)))];
  }

  #stepBox(name, step) {
    const given = step.component ?? step.trial;
    const component = mapping(isMapping(given) ? given : this.components.get(given));
    const ports = (side) =>
      Object.keys({ ...mapping(component[side]), ...mapping(step[side]) }).map((port) => {
        const [declared, value] = [mapping(mapping(component[side])[port]), mapping(step[side])[port]];
        const isSearched = Object.hasOwn(mapping(step.search_space), port);
        const isRequired =
          Boolean(declared.type) && !declared.optional && declared.default === undefined && !isSearched;
        return { name: port, type: declared.type ?? value?.type, isRequired, declared, value };
      });
    const isData = ({ type, value }) =>
      type ? !VALUE_TYPES.includes(type) : isMapping(value) || this.source(value) !== null;
    const about = typeof given === "string" ? given.replace(/^azureml:/, "") : String(step.type ?? "command");
    return {
      id: `jobs.${name}`,
      name,
      isData: false,
      about,
      inputs: ports("inputs").filter(isData),
      parameters: ports("inputs").filter((it) => !isData(it)),
      outputs: ports("outputs"),
    };
  }

  /** @returns {End | null} where an input's value comes from, if that is a box */
  source(value) {
    const [, input, step, port] = textOf(value).match(BINDING) ?? [];
    if (step) return { box: `jobs.${step}`, port };
    return input && isMapping(mapping(this.file.inputs)[input]) ? { box: `inputs.${input}`, port: "data" } : null;
  }

  /** @returns {{from: End, to: End}[]} */
  get edges() {
    const into = ([name, step]) =>
      entries(step?.inputs).map(([port, value]) => ({ from: this.source(value), to: { box: `jobs.${name}`, port } }));
    return entries(this.file.jobs)
      .flatMap(into)
      .filter(({ from }) => from);
  }

  #freeName(part, wanted) {
    const stem = wanted
      .toLowerCase()
      .replace(/[^a-z0-9]+/g, "_")
      .replace(/^(?![a-z])/, "n");
    for (let number = 1; ; number++) {
      const name = number === 1 ? stem : `${stem}_${number}`;
      if (!(name in this.part(part))) return name;
    }
  }

  /** Returns the new box's id. */
  add({ name, version, component, data, model }) {
    const [part, reference] = [component ? "jobs" : "inputs", `azureml:${name}:${version}`];
    const key = this.#freeName(part, name);
    if (component) this.components.set(reference, JSON.parse(component.definition));
    this.part(part)[key] = component
      ? { type: component.type, component: reference }
      : { type: dataType((data ?? model).type), path: reference };
    return `${part}.${key}`;
  }

  remove({ id, name, isData, outputs }) {
    this.edges.filter(({ from }) => from.box === id).forEach(({ to }) => this.setInput(to, undefined));
    if (!isData) outputs.forEach((port) => this.setExposed(name, port, false));
    delete this.part(isData ? "inputs" : "jobs")[name];
  }

  /** Returns why it cannot have that name, if it cannot. */
  rename({ id, name, isData }, wanted) {
    const part = isData ? "inputs" : "jobs";
    if (!/^[a-z][a-z0-9_]*$/.test(wanted))
      return "A name has lower-case letters, digits and underscores, and starts with a letter.";
    if (wanted !== name && wanted in this.part(part)) return `There is already one named ${wanted}.`;
    this.file[part] = Object.fromEntries(
      entries(this.file[part]).map(([key, value]) => [key === name ? wanted : key, value]),
    );
    const parent = part === "jobs" ? "(?:parent\\.)?" : "parent\\.";
    const mention = new RegExp(`(\\$\\{\\{\\s*${parent})${id.replace(/\W/g, "\\$&")}(?=[.\\s}])`, "g");
    // The steps of a component that is written out have another parent.
    const renamed = (value, key) => {
      if (key === "component") return value;
      if (isMapping(value)) return Object.fromEntries(entries(value).map(([inner, it]) => [inner, renamed(it, inner)]));
      return typeof value === "string" ? value.replace(mention, `$1${part}.${wanted}`) : value;
    };
    this.file.jobs = renamed(this.part("jobs"));
    return null;
  }

  /** Returns why they cannot be connected, if they cannot. @param {End} from @param {End} to */
  obstacle(from, to) {
    const [boxes, edges] = [this.boxes, this.edges];
    const typeAt = ({ box, port }, side) =>
      boxes.find(({ id }) => id === box)?.[side].find(({ name }) => name === port)?.type;
    const [given, wanted] = [typeAt(from, "outputs"), typeAt(to, "inputs")];
    if (!fits(given, wanted)) return `${to.port} takes a ${wanted}, but ${from.port} is a ${given}.`;
    const earlier = new Set([from.box]);
    earlier.forEach((box) => edges.filter((edge) => edge.to.box === box).forEach((edge) => earlier.add(edge.from.box)));
    return earlier.has(to.box) ? "That would make a step wait for itself." : null;
  }

  connect(from, to) {
    this.setInput(to, `\${{parent.${from.box}${from.box.startsWith("jobs.") ? `.outputs.${from.port}` : ""}}}`);
  }

  /** `undefined` removes it. @param {End} to */
  setInput({ box, port }, value) {
    const inputs = this.part("jobs", box.slice("jobs.".length), "inputs");
    if (value === undefined) delete inputs[port];
    else inputs[port] = value;
  }

  /** The pipeline's output that a step's is, if any. @param {Port} port */
  exposedAs({ value }) {
    return textOf(value).match(/^\s*\$\{\{\s*parent\.outputs\.([^\s}]+)/)?.[1];
  }

  setExposed(step, port, isExposed) {
    const [outputs, present] = [this.part("jobs", step, "outputs"), this.exposedAs(port)];
    if (present) delete this.part("outputs")[present], (outputs[port.name] = port.type ? { type: port.type } : null);
    if (!isExposed) return;
    const name = this.#freeName("outputs", port.name);
    this.part("outputs")[name] = port.type ? { type: port.type } : null;
    outputs[port.name] = `\${{parent.outputs.${name}}}`;
  }

  /** Without the parts that the designer has made and left empty. */
  get tidy() {
    const isEmpty = (value) => value === "" || (isMapping(value) && entries(value).length === 0);
    const tidied = (holder) => Object.fromEntries(entries(holder).filter(([, value]) => !isEmpty(value)));
    const jobs = Object.fromEntries(
      entries(this.file.jobs).map(([name, step]) => [name, isMapping(step) ? tidied(step) : step]),
    );
    const { jobs: _, ...rest } = this.file;
    return tidied({ ...rest, jobs });
  }
}
