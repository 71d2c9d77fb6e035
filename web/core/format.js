// Values as people read them.

/** Also takes the texts that stand for what is not finite. */
export function number(given, digits = 4) {
  const value = Number(given);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  if (value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e9)) {
    return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  }
  return String(
    Number.isInteger(value)
      ? value
      : Number(value.toPrecision(Math.max(digits, Math.ceil(Math.log10(Math.abs(value)))))),
  );
}

export const isNumeric = (text) => /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text);

/** A parameter stays as it was typed, unless it is a long fraction. */
export const parameter = (text) => (text?.length > 10 && text.includes(".") && isNumeric(text) ? number(text) : text);

export function bytes(count) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, Math.abs(count))) / 10));
  return `${Number((count / 1024 ** power).toFixed(power && count < 100 * 1024 ** power ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function duration(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  const [[size, name], [smaller, smallerName]] = units.slice(units.findIndex(([size]) => seconds >= size));
  const rest = Math.floor((seconds % size) / smaller);
  return `${Math.floor(seconds / size)} ${name}${rest ? ` ${rest} ${smallerName}` : ""}`;
}

export const clock = (time) => new Date(time).toLocaleTimeString(undefined, { hourCycle: "h23" });

export function moment(time) {
  const [date, today] = [new Date(time), new Date()];
  if (date.toDateString() === today.toDateString()) return clock(time);
  const year = date.getFullYear() === today.getFullYear() ? undefined : "numeric";
  return date.toLocaleString(undefined, {
    year,
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
  });
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** `RUN_STATUS_CANCEL_REQUESTED` becomes `cancel_requested`. `prefix` counts the words of its enum's name. */
export const word = (constant, prefix = 2) => constant.toLowerCase().split("_").slice(prefix).join("_");

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1).replaceAll("_", " ");

export const reference = ({ name, version, label }) =>
  version ? `${name}:${version}` : `${name}@${label || "latest"}`;

/** A URL's password, conda token and query may be credentials. */
export const withoutSecrets = (text) =>
  text
    .replace(/:\/\/[^/\s]+@/g, "://****@")
    .replace(/(:\/\/[^/\s?"]+\/t\/)[^/\s]+\//g, "$1****/")
    .replace(/(:\/\/[^\s?"]+)\?[^\s"]+/g, "$1?****");
