// A run's log, live, with the controls for choosing one, moving in it and searching it.

import { call, download } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { LogWindow } from "./log-window.js";
import { select } from "./widgets.js";

/** In pixels from either end, at which more is fetched. */
const NEAR = 400;

/** @returns {{label: string, request: object}[]} the first is the one to show unless another is chosen */
function logsOf(run, number) {
  const attempt = run.attempts[number - 1];
  const { distribution, resources } = run.job.command ?? {};
  const nodes = resources?.instance_count || 1;
  const isTensorflow = distribution?.framework === "FRAMEWORK_TENSORFLOW";
  const processes = isTensorflow
    ? (distribution.worker_count || nodes) + distribution.parameter_server_count
    : nodes * (distribution?.process_count_per_instance || 1);
  const each = (count, stream, one, several) =>
    Array.from({ length: count }, (_, rank) => ({
      label: count > 1 ? `${several} ${rank}` : one,
      request: { name: run.name, attempt: number, stream, rank },
    }));
  const own = [
    ...each(attempt ? processes : 1, "LOG_STREAM_USER", "Output", "Output of rank"),
    ...each(
      attempt && run.type !== "RUN_TYPE_BUILD" ? nodes : 0,
      "LOG_STREAM_SYSTEM",
      "Runyard's messages",
      "Messages of node",
    ),
    ...each(attempt && distribution?.framework === "FRAMEWORK_MPI" ? 1 : 0, "LOG_STREAM_MPI", "MPI"),
  ];
  const build = attempt?.build
    ? [{ label: "Environment build", request: { name: attempt.build, attempt: 1, stream: "LOG_STREAM_USER", rank: 0 } }]
    : [];
  return attempt?.started_at ? [...own, ...build] : [...build, ...own];
}

export class Log {
  #logs = [];
  #chosen = null;
  #isFollowing = true;
  /** What the reader is to do next. Only it touches the window, so that no two reads cross. */
  #task = null;
  #found = null;
  #note = "";

  constructor({ workspace }, live) {
    this.workspace = workspace;
    [this.tools, this.holder, this.foot] = [
      h("div", { class: "row" }),
      h("div", { class: "holder" }),
      h("div", { class: "row foot" }),
    ];
    this.element = h("div", { class: "log" }, this.tools, this.holder, this.foot);
    this.refresh = live.on(["log", "state"], (signal) => this.#read(signal));
  }

  setRun(run, attempt) {
    this.#logs = logsOf(run, attempt);
    const { request, label } = this.#logs.find((log) => log.label === this.#chosen) ?? this.#logs[0];
    this.label = label;
    this.choose = (chosen) => ((this.#chosen = chosen), this.setRun(run, attempt));
    if (JSON.stringify(request) === this.shown) return this.#drawControls();
    [this.shown, this.#isFollowing, this.#found, this.#task] = [JSON.stringify(request), true, null, null];
    this.window = new LogWindow({ workspace: this.workspace, ...request });
    this.window.element.addEventListener("scroll", () => this.#scrolled());
    this.holder.replaceChildren(this.window.element);
    this.refresh();
  }

  async #read(signal) {
    const { window } = this;
    if (!window) return;
    const task = this.#task;
    this.#task = null;
    await (task ? task(window, signal) : this.#isFollowing ? window.follow(signal) : window.measure(signal));
    if (this.#isFollowing) window.element.scrollTop = window.element.scrollHeight;
    // The event that this causes is not the reader's scrolling.
    this.placedAt = window.element.scrollTop;
    this.#drawControls();
  }

  #do(task) {
    [this.#task, this.#isFollowing, this.#note] = [task, false, ""];
    this.refresh();
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.window.element;
    if (scrollTop === this.placedAt) return;
    const below = scrollHeight - scrollTop - clientHeight;
    const wasFollowing = this.#isFollowing;
    [this.placedAt, this.#isFollowing] = [null, below < 4 && (wasFollowing || this.window.isAtEnd)];
    const isNearTop = (window) => window.element.scrollTop < NEAR && window.start > 0;
    if (this.#task || this.#isFollowing) this.#drawControls();
    else if (isNearTop(this.window)) this.#do((window, signal) => isNearTop(window) && window.earlier(signal));
    else if (below < NEAR && !this.window.isAtEnd) this.#do((window, signal) => window.later(signal));
    else this.#drawControls();
  }

  #jump(offset) {
    this.#found = null;
    this.#do(async (window, signal) => {
      const { element } = await window.jump(offset, signal);
      window.element.scrollTop = element.offsetTop;
    });
  }

  #find(text, backwards) {
    const isAgain = this.#found !== null && text === this.window.sought;
    this.#do(async (window, signal) => {
      [window.sought, this.#note] = [text, ""];
      window.draw(true);
      const far = backwards ? window.length : 0;
      const near = isAgain ? this.#found + (backwards ? 0 : 1) : far;
      const offset =
        text &&
        ((await this.#search(window, near, backwards, signal)) ??
          (isAgain ? await this.#search(window, far, backwards, signal) : null));
      [this.#found, this.#note] = offset === null ? [null, "Not found"] : [offset === "" ? null : offset, ""];
      if (this.#found === null) return;
      const { element } = await window.jump(offset, signal);
      element.classList.add("found");
      window.element.scrollTop = element.offsetTop - window.element.clientHeight / 2;
    });
  }

  async #search(window, offset, backwards, signal) {
    const { name: run, attempt, rank, stream } = window.request;
    // Anything else that is asked for ends it.
    while (!this.#task && window === this.window) {
      const request = {
        workspace: this.workspace,
        from: { run, attempt, rank, stream, offset },
        text: window.sought,
        backwards,
      };
      const reply = await call("Views/SearchLog", request, signal);
      if (reply.found || reply.reached_end) return reply.found ? reply.offset : null;
      [offset, this.#note] = [reply.offset, `Searching at ${bytes(reply.offset)}…`];
      this.#drawControls();
    }
    return null;
  }

  #drawControls() {
    const { window } = this;
    const find = (event, backwards) => (
      event.preventDefault(), this.#find(this.tools.querySelector("input").value, backwards)
    );
    const follow = () => ((this.#isFollowing = !this.#isFollowing), (this.#task = null), this.refresh());
    const place = this.#isFollowing ? window.length : window.topRow.offset;
    patch(
      this.tools,
      select(
        "Which log",
        this.#logs.map(({ label }) => [label, label]),
        this.label,
        (label) => this.choose(label),
      ),
      h(
        "form",
        { class: "row grows", role: "search", onsubmit: (event) => find(event, false) },
        h("input", {
          type: "search",
          class: "grows",
          maxlength: 250,
          placeholder: "Search the whole log",
          "aria-label": "Search the log",
        }),
        h("button", { type: "button", "aria-label": "Previous match", onclick: (event) => find(event, true) }, "↑"),
        h("button", { "aria-label": "Next match" }, "↓"),
        h("span", { class: "quiet", role: "status" }, this.#note),
      ),
      h("button", { "aria-pressed": String(this.#isFollowing), onclick: follow }, "Follow"),
      h(
        "button",
        { onclick: () => download("Runs/ReadLog", window.request, `${window.request.name}.log`) },
        "Download",
      ),
    );
    patch(
      this.foot,
      h("input", {
        type: "range",
        class: "grows",
        "aria-label": "Place in the log",
        max: 1000,
        value: window.length ? Math.round((1000 * place) / window.length) : 1000,
        hidden: window.start === 0 && window.isAtEnd,
        onchange: (event) => this.#jump(Math.floor((window.length * event.target.value) / 1000)),
      }),
      h("span", { class: "quiet" }, window.length ? bytes(window.length) : "The log is empty."),
    );
  }
}
