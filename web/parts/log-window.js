// The stretch of a log that is on the page. However long the log is, this holds a few thousand rows.

import { readBytes } from "../core/api.js";
import { h } from "../core/dom.js";
import { stretches, Terminal } from "./terminal.js";

const STEP_BYTES = 32 << 10;
/** A follower that is further behind skips to the end. */
const MAX_BEHIND = 256 << 10;
const MAX_ROWS = 4000;
const MAX_BYTES = 1 << 20;

export class LogWindow {
  element = h("div", { class: "screen", tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log text" });
  terminal = new Terminal(0);
  /** The whole log's, as last read. */
  length = 0;
  sought = "";

  /** @param {object} request names the log for ReadLog */
  constructor(request) {
    this.request = request;
  }

  get start() {
    return this.terminal.rows[0].offset;
  }

  get isAtEnd() {
    return this.terminal.end >= this.length;
  }

  async #read(range, signal) {
    const { first, bytes } = await readBytes("Runs/ReadLog", { ...this.request, ...range }, signal);
    this.length = first.length;
    return { bytes, offset: first.position.offset };
  }

  /** A terminal that holds these bytes, from the first whole line among the first `within` on. */
  #parsed({ bytes, offset }, within) {
    const skipped = offset > 0 ? bytes.subarray(0, within).indexOf(10) + 1 : 0;
    const terminal = new Terminal(offset + skipped);
    terminal.write(bytes.subarray(skipped));
    return terminal;
  }

  #replace(terminal) {
    this.terminal = terminal;
    this.element.replaceChildren();
    this.draw();
  }

  async follow(signal) {
    const { bytes } = await this.#read(
      { offset: this.terminal.end, max_bytes: this.terminal.end ? MAX_BEHIND : STEP_BYTES },
      signal,
    );
    if (this.terminal.end + bytes.length < this.length) {
      this.#replace(this.#parsed(await this.#read({ tail_bytes: 2 * STEP_BYTES }, signal), STEP_BYTES));
    } else {
      this.#append(bytes);
    }
  }

  /** Shows what lies around a byte, and returns the row that it is in. */
  async jump(offset, signal) {
    const from = Math.max(0, offset - STEP_BYTES / 2);
    this.#replace(this.#parsed(await this.#read({ offset: from, max_bytes: STEP_BYTES }, signal), offset - from));
    return this.terminal.rows.findLast((row) => row.offset <= offset);
  }

  async measure(signal) {
    await this.#read({ max_bytes: 0 }, signal);
  }

  async later(signal) {
    const { bytes } = await this.#read({ offset: this.terminal.end, max_bytes: STEP_BYTES }, signal);
    this.#keepingPlace(() => this.#append(bytes));
  }

  async earlier(signal) {
    const offset = Math.max(0, this.start - STEP_BYTES);
    const { rows } = this.#parsed(await this.#read({ offset, max_bytes: this.start - offset }, signal), STEP_BYTES / 2);
    if (rows.at(-1).offset === this.start) rows.pop();
    this.#keepingPlace(() => {
      const all = [...rows, ...this.terminal.rows];
      const cut = all.findIndex((row, index) => index >= rows.length + MAX_ROWS || row.offset > this.start + MAX_BYTES);
      if (cut > 0) {
        this.terminal = new Terminal(all[cut].offset);
        all.splice(cut, Infinity, ...this.terminal.rows).forEach((row) => row.element.remove());
      }
      this.terminal.rows = all;
      this.draw();
    });
  }

  #append(bytes) {
    const { rows } = this.terminal;
    const before = rows.length;
    this.terminal.write(bytes);
    // Those that a cursor can still reach stay, and so do those that somebody who scrolls down is looking at.
    const isKept = (row, index) =>
      index >= before - 200 || (rows.length - index <= MAX_ROWS && row.offset >= this.terminal.end - MAX_BYTES);
    rows.splice(0, rows.findIndex(isKept)).forEach((row) => row.element?.remove());
    this.draw();
  }

  get topRow() {
    return (
      this.terminal.rows.find(({ element }) => element?.offsetTop >= this.element.scrollTop) ??
      this.terminal.rows.at(-1)
    );
  }

  #keepingPlace(change) {
    const { element } = this.topRow;
    const distance = element.offsetTop - this.element.scrollTop;
    change();
    if (element.isConnected) this.element.scrollTop = element.offsetTop - distance;
  }

  draw(isAllChanged = false) {
    const piece = ({ text, style, isPlain, isMarked }) =>
      isPlain && !isMarked ? text : h(isMarked ? "mark" : "span", { style }, text);
    let next = null;
    for (const row of this.terminal.rows.toReversed()) {
      row.element ??= this.element.insertBefore(h("div"), next);
      if (row.isChanged || isAllChanged) row.element.replaceChildren(...stretches(row, this.sought).map(piece));
      [row.isChanged, next] = [false, row.element];
    }
  }
}
