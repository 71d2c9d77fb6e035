// Writing YAML. Reading it is the scheduler's job, so that files have one parser.

/** What every parser takes for text with no quotes around it. */
const isPlain = (text) =>
  /^[A-Za-z_$/][\w $/.{}@:=[\]+-]*$/.test(text) &&
  !/: | $|:$/.test(text) &&
  !/^(y|n|yes|no|on|off|true|false|null)$/i.test(text);

function scalar(value) {
  if (value === null) return "null";
  if (typeof value !== "string") return typeof value === "object" ? JSON.stringify(value) : String(value);
  // JSON leaves these as they are, and YAML does not allow them.
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return isPlain(value) ? value : JSON.stringify(value).replace(/[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]/g, escape);
}

const hasItems = (value) => value !== null && typeof value === "object" && Object.keys(value).length > 0;

function lines(value) {
  if (!hasItems(value)) return [scalar(value)];
  const indented = (inner) => lines(inner).map((line) => `  ${line}`);
  if (Array.isArray(value))
    return value.flatMap((item) => indented(item).map((line, index) => (index ? line : `-${line.slice(1)}`)));
  return Object.entries(value).flatMap(([key, inner]) =>
    hasItems(inner) ? [`${scalar(key)}:`, ...indented(inner)] : [`${scalar(key)}: ${scalar(inner)}`],
  );
}

export const toYaml = (value) => `${lines(value).join("\n")}\n`;

/** Without the keys whose values say nothing. */
export function sparse(mapping) {
  const isFilled = (value) => (value && typeof value === "object" ? hasItems(value) : Boolean(value));
  return Object.fromEntries(Object.entries(mapping).filter(([, value]) => isFilled(value)));
}
