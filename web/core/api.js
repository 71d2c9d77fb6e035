// Calls to the scheduler, by their names in the gRPC API, and the token that they carry.

import { h } from "./dom.js";

const SESSION_KEY = "runyard.session";

export class Refusal extends Error {
  constructor({ code, message, hint }) {
    super(message);
    Object.assign(this, { code, hint });
  }

  get isTransient() {
    return ["Unavailable", "Internal", "Unknown", "Cancelled"].includes(this.code);
  }
}

/** In localStorage, which belongs to one port. A cookie would go to every port of the host. */
export const session = {
  get stored() {
    return JSON.parse(localStorage.getItem(SESSION_KEY)) ?? {};
  },
  get token() {
    return this.stored.token;
  },
  keep(stored) {
    localStorage.setItem(SESSION_KEY, JSON.stringify(stored));
  },
  announce() {
    dispatchEvent(new StorageEvent("storage", { key: SESSION_KEY }));
  },
  /** In another tab too. */
  onChange(listener) {
    addEventListener("storage", ({ key }) => key === SESSION_KEY && listener());
  },
};

const unreachable = () =>
  new Refusal({ code: "Unavailable", message: "the scheduler does not answer", hint: "try again" });

/** @returns {Promise<Response>} one that is not a refusal */
export async function post(path, body, signal) {
  const headers = session.token ? { authorization: `Bearer ${session.token}` } : {};
  const response = await fetch(path, { method: "POST", headers, body, signal }).catch(() => {
    throw unreachable();
  });
  if (response.ok) return response;
  const text = await response.text().catch(() => "");
  if (text.startsWith('{"error"')) throw new Refusal(JSON.parse(text).error);
  throw response.status >= 500 ? unreachable() : new Refusal({ code: "FailedPrecondition", message: text });
}

/** Yields each reply. Leaving the loop early ends the call. */
export async function* stream(method, request, signal) {
  const response = await post(`/ui/call/${method}`, JSON.stringify(request), signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ; ) {
      const { value } = await reader.read().catch(() => ({}));
      if (value === undefined) throw unreachable();
      const lines = value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const { reply, error } of lines.map(parse)) {
        if (error) throw new Refusal(error);
        if (!reply) return;
        yield reply;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** A whole number that is too large for a float stays text, as which the scheduler takes it back. */
function parse(line) {
  const exact = (_, value, { source = "" } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? source : value;
  return JSON.parse(line, /"seed":\d{16}/.test(line) ? exact : undefined);
}

export async function call(method, request, signal) {
  const replies = [];
  for await (const reply of stream(method, request, signal)) replies.push(reply);
  return replies[0];
}

/** Makes a call that is sent twice have one effect. */
export function idempotencyKey() {
  return `${Date.now().toString(16)}-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
}

const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

export function toBase64(bytes) {
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(text);
}

/** The `data` of a stream's replies, up to `most` bytes, with the first reply. */
export async function readBytes(method, request, signal, most = Infinity) {
  const pieces = [];
  let [first, size] = [null, 0];
  for await (const reply of stream(method, request, signal)) {
    first ??= reply;
    pieces.push(fromBase64(reply.data));
    size += pieces.at(-1).length;
    if (size >= most) break;
  }
  return { first, bytes: new Uint8Array(await new Blob(pieces).slice(0, Math.min(size, most)).arrayBuffer()) };
}

/** Saves the `data` of a stream's replies. */
export function download(method, request, name) {
  const fields = { token: session.token, call: method, request: JSON.stringify(request), name };
  const form = h(
    "form",
    { method: "post", action: "/ui/download", target: "_blank", hidden: true },
    Object.entries(fields).map(([name, value]) => h("input", { type: "hidden", name, value })),
  );
  document.body.append(form);
  form.submit();
  form.remove();
}
