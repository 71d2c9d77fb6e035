// Endpoints: where their traffic goes, their replicas, and how many requests were answered how fast.

import { call } from "../core/api.js";
import { h, patch, prose } from "../core/dom.js";
import { number, reference, word } from "../core/format.js";
import { address } from "../core/route.js";
import { empty, facts, meter, panel, runLink, status, table, time } from "../parts/widgets.js";

const MAX_MINUTES = 15;

const whole = (count) => Number(count).toLocaleString("en");

export function endpointsView(context) {
  const list = h("div", { class: "panel flush" });
  const sum =
    (key) =>
    ({ deployments, is_batch }) =>
      !is_batch && whole(deployments.reduce((all, { requests }) => all + Number(requests?.total[key] ?? 0), 0));
  const deployments = (endpoint) =>
    endpoint.deployments.map(({ name, state }) =>
      h("div", {}, status(state), ` ${name} `, h("span", { class: "quiet" }, share(endpoint, name))),
    );
  const columns = [
    { title: "Endpoint", class: "name", cell: ({ name }) => h("a", { href: context.link("endpoints", name) }, name) },
    { title: "Kind", cell: ({ is_batch }) => (is_batch ? "Batch" : "Online") },
    { title: "Deployments", cell: deployments },
    { title: "Requests in the last hour", class: "number", cell: sum("count") },
    { title: "Failed", class: "number", cell: sum("failed") },
    { title: "Owner", cell: ({ owner }) => owner },
  ];
  context.live().on(["tick", "state"], async (signal) => {
    const { endpoints } = await call("Endpoints/ListEndpoints", { workspace: context.workspace }, signal);
    const none = empty("There are no endpoints yet. See ", h("code", {}, "runyard online-endpoint create"), ".");
    patch(list, endpoints.length ? table(columns, endpoints, ({ name }) => name) : none);
  });
  return h("div", { class: "stack" }, h("h1", {}, "Endpoints"), list);
}

function share({ is_batch, default_deployment, traffic, mirror_traffic }, name) {
  if (is_batch) return name === default_deployment ? "default" : "";
  return mirror_traffic[name] ? `copies of ${mirror_traffic[name]}%` : `${traffic[name]}%`;
}

export function endpointView(context) {
  const element = h("div", { class: "stack" });
  context.live().on(["tick", "state"], async (signal) => {
    const { workspace, path } = context;
    const endpoint = await call("Endpoints/GetEndpoint", { workspace, name: path[0] }, signal);
    patch(
      element,
      heading(context, endpoint),
      endpoint.deployments.map((deployment) => deploymentPanel(context, endpoint, deployment)),
      endpoint.deployments.length === 0 && empty("It has no deployments yet."),
    );
  });
  return element;
}

function heading(context, { name, description, is_batch, scoring_path, owner }) {
  const runs = address([context.workspace, "runs"], { experiment: name });
  return h(
    "div",
    { class: "heading" },
    h("div", { class: "quiet" }, h("a", { href: context.link("endpoints") }, "Endpoints")),
    h("h1", {}, name),
    facts([
      ["Description", description],
      ["Owner", owner],
      ["URL", !is_batch && h("code", {}, location.origin + scoring_path)],
      ["Key", !is_batch && h("code", {}, `runyard online-endpoint get-credentials -n ${name}`)],
      ["To score", is_batch && h("code", {}, `runyard batch-endpoint invoke -n ${name} --input DATA`)],
      ["Runs", is_batch && h("a", { href: runs }, "List them")],
    ]),
  );
}

function deploymentPanel(context, endpoint, deployment) {
  const { name, state, reason, model, compute, online, replicas, requests, last_replica } = deployment;
  const { min_instances: least, max_instances: most } = online ?? {};
  return panel(
    name,
    facts([
      ["State", status(state)],
      [online ? "Traffic" : "Role", share(endpoint, name)],
      ["Model", model?.asset ? reference(model.asset) : model?.source],
      ["Compute", compute && h("a", { href: context.link("computes", compute) }, compute)],
      ["Replicas", online && (least === most ? least : `${least} to ${most}, by load`)],
      ["Last to end", last_replica && runLink(context, last_replica)],
    ]),
    h("p", { class: `reason ${word(state)}` }, prose(reason)),
    replicas.length > 0 && replicaTable(context, replicas),
    requests && requestTable(requests),
  );
}

function replicaTable(context, replicas) {
  const name = ({ name, is_outdated }) => [runLink(context, name), is_outdated && h("span", { class: "badge" }, "old")];
  const columns = [
    { title: "Replica", class: "name", cell: name },
    { title: "State", cell: ({ state }) => status(state) },
    { title: "Answering", class: "number", cell: ({ requests_in_flight }) => requests_in_flight },
    { title: "Notes", class: "wraps quiet", cell: ({ reason }) => reason },
  ];
  return table(columns, replicas, ({ name }) => name);
}

function requestTable({ total, minutes }) {
  if (minutes.length === 0) return empty("It has had no requests in the last hour.");
  const most = Math.max(...minutes.map(({ count }) => count));
  const latency = (title, key) => ({ title, class: "number", cell: (span) => `${number(span[key], 2)} ms` });
  const count = (span) => (span === total ? whole(span.count) : meter(span.count, most, whole(span.count)));
  const columns = [
    { title: "Minute", cell: (span) => (span === total ? h("strong", {}, "Last hour") : time(span.began_at)) },
    { title: "Requests", cell: count },
    { title: "Failed", class: "number", cell: ({ failed }) => whole(failed) },
    { title: "Turned away", class: "number", cell: ({ rejected }) => whole(rejected) },
    latency("Median", "p50_milliseconds"),
    latency("95th percentile", "p95_milliseconds"),
    latency("99th percentile", "p99_milliseconds"),
  ];
  const rows = [total, ...minutes.slice(-MAX_MINUTES).reverse()];
  return table(columns, rows, (span) => (span === total ? "all" : span.began_at));
}
