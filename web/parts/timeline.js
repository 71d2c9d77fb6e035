// Where a run's time went.

import { h } from "../core/dom.js";
import { capitalized, duration, word } from "../core/format.js";

const MEANINGS = {
  queue: "Waiting for its turn",
  node: "Waiting for a node to start",
  image: "Pulling or building its environment",
  data: "Fetching its code and data",
  start: "Getting ready to start the command",
  script: "Running the command",
  results: "Storing its results",
};

export function timeline(run) {
  const stages = run.timeline.map(({ kind, attempt, began_at, ended_at }) => ({
    name: word(kind),
    attempt,
    length: Math.max(0, (ended_at || Date.now()) - began_at),
  }));
  const total = (name) => stages.filter((stage) => stage.name === name).reduce((sum, { length }) => sum + length, 0);
  const part = ({ name, attempt, length }) =>
    h("i", {
      class: `stage ${name}`,
      style: { "flex-grow": length + 1 },
      title: `${MEANINGS[name]}, in attempt ${attempt}: ${duration(length)}`,
    });
  const sum = (name) =>
    h(
      "li",
      { title: MEANINGS[name] },
      h("i", { class: `swatch stage ${name}` }),
      `${capitalized(name)} `,
      h("strong", {}, duration(total(name))),
    );
  return h(
    "div",
    { class: "timeline" },
    h("div", { "aria-hidden": "true" }, stages.map(part)),
    h(
      "ul",
      { "aria-label": "Where its time went" },
      Object.keys(MEANINGS)
        .filter((name) => stages.some((stage) => stage.name === name))
        .map(sum),
    ),
  );
}
