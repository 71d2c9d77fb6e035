// Keeping a view up to date. The scheduler says when to read again, so catching up after a break is the everyday path.

import { session, stream } from "./api.js";
import { clock } from "./format.js";

/** The scheduler says something every 5 seconds. */
const MAX_SILENCE = 12_000;
const RETRY_PAUSE = 1000;
/** A view spends at most a fifth of its time reading, so that a large one does not burden the scheduler. */
const REST_FACTOR = 4;

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function showStale(text) {
  const banner = document.getElementById("stale");
  if (banner.textContent !== text) banner.textContent = text;
  document.body.classList.toggle("is-stale", text !== "");
}

export class Live {
  #readers = [];
  #connection = new AbortController();
  #heardAt = Date.now();

  /** @param {{workspace: string, run: string}} request @param {(error: Error) => void} onFailure */
  constructor(request, signal, onFailure) {
    Object.assign(this, { request, signal, onFailure });
    // By the wall clock, which jumps when a laptop wakes. Its connections may then be dead with no sign of it.
    const watchdog = setInterval(() => Date.now() - this.#heardAt > MAX_SILENCE && this.#connection.abort(), 1000);
    signal.addEventListener("abort", () => (clearInterval(watchdog), this.#connection.abort()));
    // A browser opens six connections to a host, so tabs in the background must give theirs up.
    document.addEventListener("visibilitychange", () => document.hidden && this.#connection.abort(), { signal });
    addEventListener("offline", () => this.#connection.abort(), { signal });
    queueMicrotask(() => this.#keepWatching());
  }

  /**
   * Calls `read` now and after each such change, never twice at once. "tick" is any message.
   * @param {("state" | "results" | "log" | "tick")[]} topics
   * @param {(signal: AbortSignal) => Promise<void>} read
   * @returns {() => Promise<void>} a function that has it read again at once
   */
  on(topics, read, shortestRest = 0) {
    const reader = { topics, read, shortestRest, restsUntil: 0, queued: null, last: Promise.resolve(), wake() {} };
    this.#readers.push(reader);
    return () => this.#ask(reader, true);
  }

  readAll() {
    this.#readers.forEach((reader) => this.#ask(reader, true));
  }

  #ask(reader, isUrgent) {
    if (isUrgent) (reader.restsUntil = 0), reader.wake();
    reader.isUrgent ||= isUrgent;
    reader.queued ??= reader.last = reader.last.then(async () => {
      const rest = reader.isUrgent ? 0 : reader.restsUntil - Date.now();
      if (rest > 0) await Promise.race([pause(rest), new Promise((resolve) => (reader.wake = resolve))]);
      [reader.queued, reader.isUrgent] = [null, false];
      const [connection, began] = [this.#connection, Date.now()];
      if (connection.signal.aborted) return;
      try {
        await reader.read(connection.signal);
        reader.restsUntil = Date.now() + Math.max(reader.shortestRest, REST_FACTOR * (Date.now() - began));
      } catch (error) {
        this.#fail(error, connection);
      }
    });
    return reader.queued;
  }

  async #keepWatching() {
    for (let freshAt = null; !this.signal.aborted && !this.hasFailed; ) {
      const connection = (this.#connection = new AbortController());
      let isFirst = true;
      this.#heardAt = Date.now();
      try {
        for await (const change of stream("Views/Watch", this.request, connection.signal)) {
          // What is read only now was held up while the machine slept.
          if (Date.now() - this.#heardAt > MAX_SILENCE) break;
          freshAt = this.#heardAt = Date.now();
          const due = this.#readers.filter(
            ({ topics }) => isFirst || topics.some((topic) => topic === "tick" || change[topic]),
          );
          const reads = due.map((reader) => this.#ask(reader, isFirst));
          if (isFirst) Promise.all(reads).then(() => connection.signal.aborted || showStale(""));
          isFirst = false;
        }
      } catch (error) {
        this.#fail(error, connection);
      }
      connection.abort();
      if (this.signal.aborted || this.hasFailed) return;
      showStale(
        freshAt ? `Out of date since ${clock(freshAt)}. Reconnecting…` : "The scheduler does not answer. Trying again…",
      );
      await (document.hidden ? this.#shown() : pause(RETRY_PAUSE));
    }
  }

  #shown() {
    return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }

  #fail(error, connection) {
    if (connection.signal.aborted) return;
    connection.abort();
    if (error.isTransient || error.code === "ResourceExhausted") return;
    this.hasFailed = true;
    showStale("");
    if (error.code === "Unauthenticated") return session.announce();
    if (!error.code) reportError(error);
    this.onFailure(error);
  }
}
