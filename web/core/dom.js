// Building and updating elements. Text only ever becomes a text node: the content policy forbids parsing any as HTML.

const SVG = new Set(["svg", "path", "text", "g", "line", "title", "circle"]);
const PROPERTIES = ["value", "checked", "selected"];
/** What each element was built with, for `patch`. */
const built = new WeakMap();

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(child)));

/**
 * An attribute that is false or absent is left out. `key` tells `patch` which element this is.
 * @param {string} tag @param {object} [props] @returns {HTMLElement}
 */
export function h(tag, props = {}, ...children) {
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.append(...nodes(children));
  apply(element, props);
  return element;
}

function apply(element, props) {
  const before = built.get(element) ?? {};
  built.set(element, props);
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (PROPERTIES.includes(name)) {
      // What somebody is typing stays.
      if (name !== "value" || element !== document.activeElement) element[name] = value ?? "";
    } else if (value === before[name] || name === "key") {
      continue;
    } else if (name.startsWith("on")) {
      // A handler that returned false would cancel the event, and with it typing or the Tab key.
      element[name] = value ? (event) => void value(event) : null;
    } else if (name === "style") {
      element.style.cssText = "";
      Object.entries(value ?? {}).forEach(([property, text]) => element.style.setProperty(property, text));
    } else if (value === false || value === undefined || value === null) {
      element.removeAttribute(name);
    } else {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
}

const keyOf = (node) => built.get(node)?.key;

/** Makes `parent` hold these children. What is there already is kept, and with it focus, selection and scrolling. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  [...parent.childNodes]
    .filter((old) => keyOf(old) !== undefined && !keys.has(keyOf(old)))
    .forEach((old) => old.remove());
  const keyed = new Map([...parent.childNodes].map((old) => [keyOf(old), old]));
  let place = parent.firstChild;
  for (const fresh of wanted) {
    const key = keyOf(fresh);
    const old = key === undefined ? place && keyOf(place) === undefined && place : keyed.get(key);
    const isKept = old && old.nodeName === fresh.nodeName;
    keyed.delete(key);
    if (isKept && old instanceof Text) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else if (isKept) {
      patch(old, ...fresh.childNodes);
      apply(old, built.get(fresh));
    }
    if (isKept && old === place) place = place.nextSibling;
    else parent.insertBefore(isKept ? old : fresh, place);
  }
  while (place) {
    const next = place.nextSibling;
    place.remove();
    place = next;
  }
}

/** The scheduler's messages have their commands and keys in backticks. */
export const prose = (text) => text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

/** @param {{message: string, hint?: string}} error */
export function problem({ message, hint }) {
  return h(
    "p",
    { class: "problem", role: "alert" },
    h("strong", {}, prose(message.charAt(0).toUpperCase() + message.slice(1))),
    hint && h("span", {}, prose(hint)),
  );
}
