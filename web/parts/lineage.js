// What a run was made from, and what was made from it.

import { h } from "../core/dom.js";
import { counted, reference, withoutSecrets } from "../core/format.js";
import { dataType, place, portsOf } from "./job-file.js";
import { facts, panel, runLink } from "./widgets.js";

export function lineage(context, run) {
  const { inputs, outputs, code, environment } = portsOf(run.job);
  const { properties } = run.job;
  const assetLink = (kind, asset) =>
    h("a", { href: context.link("assets", kind, asset.name, asset.version) }, reference(asset));
  const kindOf = (type) => (dataType(type).endsWith("model") ? "models" : "data");
  const origin = ({ asset, type, source, content }) => {
    const [, maker] = source.match(/^azureml:\/\/jobs\/([^/]+)\//) ?? [];
    return asset ? assetLink(kindOf(type), asset) : maker ? runLink(context, maker, source) : source || place(content);
  };
  const git = (key) => properties[`mlflow.source.git.${key}`];
  const image = (it) => it && (it.digest || `${it.name} ${it.id.slice(0, 19)}`);
  const packages = run.used?.packages && [
    ...run.used.packages.conda.map((url) =>
      url
        .split("/")
        .at(-1)
        .replace(/(\.conda|\.tar\.bz2)(#.*)?$/, ""),
    ),
    ...run.used.packages.pip,
  ];
  const made = ([name, { type }]) => [
    name,
    Object.hasOwn(run.registered, name) ? assetLink(kindOf(type), run.registered[name]) : dataType(type),
  ];
  return [
    panel(
      "Made from",
      facts([
        ["Rerun of", properties["runyard.rerun_of"] && runLink(context, properties["runyard.rerun_of"])],
        ["Part of", run.parent && runLink(context, run.parent)],
        ...Object.entries(inputs)
          .filter(([, { data }]) => data)
          .map(([name, { data }]) => [name, origin(data)]),
        ["Code", place(code)],
        [
          "Commit",
          git("commit") &&
            `${git("commit").slice(0, 12)} on ${git("branch") ?? "no branch"}${properties["azureml.git.dirty"] === "True" ? ", with changes" : ""}`,
        ],
        ["Repository", git("repoURL") && withoutSecrets(git("repoURL"))],
        [
          "Environment",
          environment?.asset
            ? assetLink("environments", environment.asset)
            : environment?.host
              ? "The node's own programs"
              : environment?.curated,
        ],
        ["Build", run.attempts.at(-1)?.build && runLink(context, run.attempts.at(-1).build)],
        ["Image", image(run.used?.image)],
        ["Base image", image(run.used?.base)],
        [
          "Packages",
          packages &&
            h(
              "details",
              {},
              h("summary", {}, counted(packages.length, "package")),
              h("pre", {}, withoutSecrets(packages.join("\n"))),
            ),
        ],
      ]),
    ),
    Object.keys(outputs).length > 0 && panel("Outputs", facts(Object.entries(outputs).map(made))),
  ];
}
