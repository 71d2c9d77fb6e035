// Small pieces that several views share.

import { h, patch, problem } from "../core/dom.js";
import { capitalized, duration, moment, word } from "../core/format.js";

/** @param {string} constant of a run's status or a node's state */
export function status(constant) {
  const name = word(constant).replace("unspecified", "not_started");
  return h("span", { class: `status ${name}` }, capitalized(name));
}

export const time = (at) => at > 0 && h("time", { title: new Date(at).toString() }, moment(at));

export const took = (run) => duration((run.ended_at || Date.now()) - run.created_at);

export const runLink = ({ link }, name, label = name) => h("a", { href: link("runs", name) }, label);

export const panel = (title, ...content) =>
  h("section", { class: "panel", "aria-label": title }, h("h2", {}, title), content);

export const empty = (...text) => h("p", { class: "empty" }, text);

/** Pairs with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => (Array.isArray(value) ? value.length : value || value === 0));
  return h(
    "dl",
    { class: "facts" },
    given.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

/**
 * A column with `sort` has a button in its heading, and `order` is "ascending" or "descending" if it is in use.
 * @param {{title: string | Node, cell: (row: any) => any, class?: string, sort?: () => void, order?: string}[]} columns
 */
export function table(columns, rows, key, rowClass = () => null) {
  const heading = ({ title, sort, order, class: kind }) =>
    h("th", { scope: "col", class: kind, "aria-sort": order }, sort ? h("button", { onclick: sort }, title) : title);
  const line = (row, index) =>
    h(
      "tr",
      { key: key(row, index), class: rowClass(row) },
      columns.map(({ cell, class: kind }) => h("td", { class: kind }, cell(row))),
    );
  return h(
    "div",
    { class: "scrolls" },
    h("table", {}, h("thead", {}, h("tr", {}, columns.map(heading))), h("tbody", {}, rows.map(line))),
  );
}

/** @param {[label: string, href: string, isCurrent: boolean][]} all */
export function tabs(label, all) {
  return h(
    "nav",
    { class: "tabs", "aria-label": label },
    all.map(([text, href, isCurrent]) => h("a", { href, "aria-current": isCurrent && "page" }, text)),
  );
}

export function meter(used, whole, label) {
  const part = whole > 0 ? Math.min(1, used / whole) : 0;
  return h(
    "span",
    { class: "meter" },
    h("span", { "aria-hidden": "true" }, h("i", { style: { width: `${part * 100}%` } })),
    label,
  );
}

/** @param {[value: string, label: string][]} options */
export function select(label, options, value, choose) {
  return h(
    "select",
    { "aria-label": label, onchange: (event) => choose(event.target.value) },
    options.map(([option, text]) => h("option", { value: option, selected: String(option) === String(value) }, text)),
  );
}

export const field = (label, control, note) =>
  h("label", { class: "field" }, h("span", {}, label), control, note && h("small", {}, note));

/** It stays open, with the reason, if `act` fails. @param {(values: object) => Promise<void>} act */
export function ask({ title, verb, isDangerous, content, act }) {
  const failure = h("div");
  const submit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    try {
      await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    } catch (error) {
      patch(failure, problem(error));
      button.disabled = false;
    }
  };
  const button = h("button", { class: isDangerous ? "danger" : "primary" }, verb);
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h(
      "form",
      { onsubmit: submit },
      h("h2", {}, title),
      content,
      failure,
      h("div", { class: "row end" }, h("button", { type: "button", onclick: () => dialog.close() }, "Back"), button),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}
