// A run's files, with previews. Whatever a job wrote is shown as text or as an image, never as a page.

import { download, readBytes, stream, toBase64 } from "../core/api.js";
import { h, patch, problem } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { empty } from "./widgets.js";

const MAX_SHOWN = 1000;
const MAX_TEXT_LENGTH = 256 << 10;
const MAX_IMAGE_BYTES = 20 << 20;
const IMAGES = new Map(
  Object.entries({ png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp", svg: "svg+xml", bmp: "bmp" }),
);

const pathOf = ({ output, path }) => (output ? `named-outputs/${output}/${path}` : path);

export function files({ workspace, signal: viewSignal }, live, about) {
  const [list, preview] = [
    h("div", { class: "list" }),
    h("div", { class: "preview" }, empty("Choose a file to see it.")),
  ];
  let [found, filter, chosen] = [[], "", null];

  const source = ({ hash, log }) =>
    hash
      ? ["Blobs/DownloadBlobs", { hashes: [hash] }]
      : ["Runs/ReadLog", { workspace, name: log.run, attempt: log.attempt, rank: log.rank, stream: log.stream }];

  async function content(file) {
    const image = IMAGES.get(file.path.split(".").at(-1).toLowerCase());
    if (image && file.size > MAX_IMAGE_BYTES) return empty(`Images above ${bytes(MAX_IMAGE_BYTES)} are not shown.`);
    const data = (await readBytes(...source(file), viewSignal, image ? MAX_IMAGE_BYTES : MAX_TEXT_LENGTH)).bytes;
    if (image) return h("img", { src: `data:image/${image};base64,${toBase64(data)}`, alt: file.path });
    if (data.includes(0)) return empty("This is not text.");
    return [
      h("pre", { tabindex: 0 }, new TextDecoder().decode(data)),
      file.size > data.length && empty(`These are its first ${bytes(data.length)}.`),
    ];
  }

  async function show(file) {
    chosen = file;
    drawList();
    const body = await content(file).catch(problem);
    const save = () => download(...source(file), file.path.split("/").at(-1));
    if (chosen !== file) return;
    patch(
      preview,
      h(
        "div",
        { class: "row" },
        h("strong", { class: "grows" }, pathOf(file)),
        h("button", { onclick: save }, "Download"),
      ),
      body,
    );
  }

  function drawList() {
    const entry = (file) =>
      h(
        "button",
        {
          key: pathOf(file),
          "aria-pressed": String(chosen !== null && pathOf(chosen) === pathOf(file)),
          onclick: () => show(file),
        },
        h("span", {}, pathOf(file)),
        h("small", {}, bytes(file.size)),
      );
    patch(
      list,
      found.slice(0, MAX_SHOWN).map(entry),
      found.length === 0 && empty(filter ? "No file matches." : "There are no files yet."),
      found.length > MAX_SHOWN && empty(`These are the first ${MAX_SHOWN}. Filter them to see others.`),
    );
  }

  const refresh = live.on(
    ["results", "state"],
    async (signal) => {
      const matching = [];
      for await (const file of stream("Runs/ListRunFiles", about(), signal)) {
        if (pathOf(file).toLowerCase().includes(filter) && matching.push(file) > MAX_SHOWN) break;
      }
      found = matching;
      const current = chosen && found.find((file) => pathOf(file) === pathOf(chosen));
      if (current && (current.hash !== chosen.hash || current.size !== chosen.size)) show(current);
      drawList();
    },
    1000,
  );
  const search = (event) => ((filter = event.target.value.toLowerCase()), refresh());
  return h(
    "div",
    { class: "files" },
    h(
      "div",
      { class: "panel" },
      h("input", { type: "search", placeholder: "Filter files", "aria-label": "Filter files", oninput: search }),
      list,
    ),
    h("div", { class: "panel" }, preview),
  );
}
