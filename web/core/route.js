// Addresses, as in `#/WORKSPACE/runs/NAME?attempt=2`. They lie in the fragment, so none reaches a server's log.

/** @param {string[]} parts @param {Record<string, string> | URLSearchParams} query */
export function address(parts, query = {}) {
  const rest = new URLSearchParams(query).toString();
  return `#/${parts.map(encodeURIComponent).join("/")}${rest && `?${rest}`}`;
}

export function currentRoute() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const decoded = (part) => new URLSearchParams(`a=${part.replaceAll("+", "%2B").replaceAll("&", "%26")}`).get("a");
  return { parts: path.split("/").filter(Boolean).map(decoded), query: new URLSearchParams(query) };
}

/** Notes a view's state in its address, and does not start the view again. */
export function keepQuery(query) {
  history.replaceState(null, "", address(currentRoute().parts, query));
}
