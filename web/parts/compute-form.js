// Creating and editing a compute. What the form does not show stays as it is.

import { call, Refusal } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, counted, number } from "../core/format.js";
import { ask, field } from "./widgets.js";

export const nodeSize = ({ cpus, memory, gpus }) =>
  [gpus > 0 && counted(gpus, "GPU"), cpus > 0 && counted(Number(number(cpus)), "CPU"), memory > 0 && bytes(memory)]
    .filter(Boolean)
    .join(", ");

export const isCluster = ({ type }) => ["COMPUTE_TYPE_UNSPECIFIED", "COMPUTE_TYPE_CLUSTER"].includes(type);

const NEW = {
  type: "COMPUTE_TYPE_CLUSTER",
  size: "Standard_DS3_v2",
  min_instances: 0,
  max_instances: 4,
  idle_seconds_before_scale_down: 120,
};

/** @param {object} [present] the ComputeSpec to change */
export function editCompute({ link }, present) {
  const spec = present ?? NEW;
  const text = (name, props) => h("input", { name, value: spec[name] ?? "", ...props });
  const count = (name) => text(name, { type: "number", min: 0, required: true });
  const sizes = h("datalist", { id: "sizes" }, h("option", { value: "machine" }, "As much as the provider has"));
  call("Computes/ListSizes", {}).then(
    (reply) =>
      sizes.append(...reply.sizes.map(({ name, capacity }) => h("option", { value: name }, nodeSize(capacity)))),
    () => {},
  );
  const ofCluster = h(
    "fieldset",
    { disabled: !isCluster(spec) },
    field("Size", text("size", { list: "sizes", required: true })),
    sizes,
    h(
      "div",
      { class: "row" },
      field("Fewest nodes", count("min_instances")),
      field("Most nodes", count("max_instances")),
    ),
    field("Release an idle node after (seconds)", count("idle_seconds_before_scale_down")),
    field("Provider", text("provider", { placeholder: "The scheduler's default" })),
    h(
      "label",
      { class: "check" },
      h("input", { type: "checkbox", name: "low_priority", checked: spec.low_priority }),
      "Low priority: cheaper nodes that can be taken away",
    ),
  );
  const type = h(
    "select",
    { name: "type", onchange: () => (ofCluster.disabled = type.value !== NEW.type) },
    h("option", { value: NEW.type }, "A cluster that grows and shrinks"),
    h("option", { value: "COMPUTE_TYPE_ATTACHED" }, "A pool for your own machines"),
  );

  async function save(values) {
    const name = present?.name ?? values.name.trim();
    // Somebody may have changed it, or created one of this name, since the form was opened.
    const stored = await call("Computes/GetCompute", { name }).catch((error) =>
      error.code === "NotFound" && !present ? null : Promise.reject(error),
    );
    if (stored && !present)
      throw new Refusal({
        message: `there is already a compute named ${name}`,
        hint: "edit that one, or choose another name",
      });
    await call("Computes/PutCompute", {
      compute: { ...stored?.spec, ...values, name, low_priority: "low_priority" in values },
    });
    location.hash = link("computes", name);
  }

  ask({
    title: present ? `Edit ${present.name}` : "Create a compute",
    verb: present ? "Save" : "Create",
    act: save,
    content: [
      !present && [field("Name", text("name", { required: true })), field("Type", type)],
      ofCluster,
      field("Description", text("description")),
    ],
  });
}
