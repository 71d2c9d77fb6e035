// What runs serve: a job's `services`, and an instance with its JupyterLab.

import { call } from "../core/api.js";
import { h, problem, prose } from "../core/dom.js";
import { duration, word } from "../core/format.js";
import { ask, runLink, status } from "./widgets.js";

export const isInstance = ({ type }) => type === "COMPUTE_TYPE_INSTANCE";

/** Null for one in a workspace that this user is not in. */
export const readInstance = (name, signal) =>
  call("Instances/GetInstance", { name }, signal).catch((error) =>
    ["PermissionDenied", "NotFound"].includes(error.code) ? null : Promise.reject(error),
  );

function button(label, act, kind) {
  const again = (error) => ask({ title: label, verb: "Try again", content: problem(error), act });
  return h("button", { key: label, class: kind, onclick: () => act().catch(again) }, label);
}

async function openPage(place, service) {
  const { port, path } = await call("Tunnels/OpenPage", { place, service });
  open(`${location.protocol}//${location.hostname}:${port}${path}`, "_blank", "noopener");
}

export function serviceButtons({ workspace, user }, { name: run, job, owner, status: state }) {
  const mayOpen = ([, { type }]) =>
    word(type) === "tensor_board" || (owner === user.name && !["ssh", "vs_code"].includes(word(type)));
  return (
    state === "RUN_STATUS_RUNNING" &&
    !job.command?.keeper &&
    Object.entries(job.command?.services ?? {})
      .filter(mayOpen)
      .map(([name]) => button(`Open ${name}`, () => openPage({ workspace, run }, name)))
  );
}

export function instanceControls(context, { compute: { name, assigned_user }, state }) {
  const isOn = ["starting", "running"].includes(word(state));
  const stop = () =>
    ask({
      title: `Stop ${name}?`,
      verb: "Stop",
      isDangerous: true,
      content: h("p", {}, "Its kernels and terminals end. Its home folder is kept."),
      act: () => call("Instances/SwitchInstance", { name, stop: true }),
    });
  return [
    status(state),
    h("span", { class: "grows" }),
    word(state) === "running" &&
      assigned_user === context.user.name &&
      button("Open JupyterLab", () => openPage({ instance: name }), "primary"),
    context.mayChange(assigned_user) &&
      (isOn
        ? h("button", { key: "stop", onclick: stop }, "Stop")
        : button("Start", () => call("Instances/SwitchInstance", { name, start: true }))),
  ];
}

export function instanceNotes(context, { idle_seconds, reason, state, run, workspace }) {
  return [
    idle_seconds > 0 && h("p", { class: "reason" }, `It stops after ${duration(idle_seconds * 1000)} of idleness.`),
    h(
      "p",
      { class: `reason ${word(state)}` },
      prose(reason),
      run && workspace === context.workspace && [reason && " ", runLink(context, run, "Its log")],
    ),
  ];
}
