// The frame around every view: signing in, the bar, and which view an address means.

import { call, session } from "./core/api.js";
import { h, patch, problem } from "./core/dom.js";
import { Live, showStale } from "./core/live.js";
import { address, currentRoute } from "./core/route.js";
import { designerView } from "./designer/view.js";
import { assetsView } from "./views/assets.js";
import { compareView } from "./views/compare.js";
import { computeView } from "./views/compute.js";
import { computesView } from "./views/computes.js";
import { endpointsView, endpointView } from "./views/endpoints.js";
import { experimentsView } from "./views/experiments.js";
import { runView } from "./views/run.js";
import { runsView } from "./views/runs.js";
import { signInView, signOut, useTicket } from "./views/sign-in.js";

/**
 * What every view is given. `signal` fires when it is left.
 * @typedef {object} Context
 * @property {string} workspace
 * @property {string[]} path what follows the section in the address
 * @property {URLSearchParams} query
 * @property {object} user
 * @property {boolean} isMember
 * @property {(owner: string) => boolean} mayChange
 * @property {(...parts: string[]) => string} link
 * @property {AbortSignal} signal
 * @property {(run?: string) => Live} live
 */

const SECTIONS = ["Runs", "Experiments", "Computes", "Endpoints", "Assets", "Designer"];
const VIEWS = {
  runs: (context) => (context.path.length ? runView : runsView)(context),
  compare: compareView,
  experiments: experimentsView,
  computes: (context) => (context.path.length ? computeView : computesView)(context),
  endpoints: (context) => (context.path.length ? endpointView : endpointsView)(context),
  assets: assetsView,
  designer: designerView,
};

const [bar, main] = ["bar", "view"].map((id) => document.getElementById(id));
let leave = new AbortController();

async function show() {
  leave.abort();
  const { signal } = (leave = new AbortController());
  let refusal = null;
  try {
    refusal = await useTicket();
    if (!session.token) return draw(null, signInView(refusal));
    const [user, { workspaces }] = await Promise.all(
      ["People/WhoAmI", "Workspaces/ListWorkspaces"].map((method) => call(method, {}, signal)),
    );
    const context = contextOf(user, workspaces, signal);
    draw(context, Object.hasOwn(VIEWS, context.section) ? VIEWS[context.section](context) : notFound(context));
  } catch (error) {
    if (signal.aborted) return;
    if (error.code === "Unauthenticated") return draw(null, signInView(refusal ?? error));
    if (!error.isTransient) return draw(null, problem(error));
    showStale("The scheduler does not answer. Trying again…");
    setTimeout(() => signal.aborted || show(), 1000);
  }
}

/** @returns {Context} */
function contextOf(user, workspaces, signal) {
  const names = workspaces.map(({ name }) => name);
  const usual = names.includes("default") ? "default" : (names[0] ?? "default");
  const {
    parts: [workspace = usual, section = "runs", ...path],
    query,
  } = currentRoute();
  const role = user.admin ? "ROLE_ADMIN" : user.roles[workspace];
  const isMember = role === "ROLE_MEMBER" || role === "ROLE_ADMIN";
  return {
    workspace,
    workspaces: names,
    section,
    path,
    query,
    user,
    isMember,
    signal,
    mayChange: (owner) => role === "ROLE_ADMIN" || (isMember && owner === user.name),
    link: (...parts) => address([workspace, ...parts]),
    live: (run = "") => new Live({ workspace, run }, signal, (error) => main.replaceChildren(problem(error))),
  };
}

function draw(context, view) {
  const hadFocus = main.contains(document.activeElement);
  document.querySelector("dialog")?.remove();
  showStale("");
  patch(
    bar,
    h(
      "a",
      { class: "brand", href: context?.link("runs") ?? "#/" },
      h("img", { src: "/page/icon.svg", alt: "" }),
      "Runyard",
    ),
    context && controls(context),
  );
  main.replaceChildren(view);
  main.className = context?.section ?? "";
  document.title = [context?.path[0] ?? context?.section, "Runyard"].filter(Boolean).join(" · ");
  if (hadFocus) (main.querySelector("[aria-current=page]") ?? main).focus({ preventScroll: true });
}

function controls({ workspace, workspaces, section, user, link }) {
  const tab = (label) => {
    const name = label.toLowerCase();
    return h("a", { href: link(name), "aria-current": name === section && "page" }, label);
  };
  const choose = (event) => (location.hash = address([event.target.value, "runs"]));
  return [
    h("nav", { "aria-label": "Sections" }, SECTIONS.map(tab)),
    h(
      "div",
      { class: "who" },
      h(
        "select",
        { "aria-label": "Workspace", onchange: choose },
        [...new Set([...workspaces, workspace])].map((name) =>
          h("option", { value: name, selected: name === workspace }, name),
        ),
      ),
      h("span", { class: "quiet" }, user.name),
      h("button", { onclick: signOut }, "Sign out"),
    ),
  ];
}

function notFound({ link }) {
  return h("p", { class: "empty" }, "There is no such page. ", h("a", { href: link("runs") }, "Show the runs"));
}

addEventListener("hashchange", () => show().then(() => scrollTo(0, 0)));
session.onChange(show);
show();
