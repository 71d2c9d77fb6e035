//! `runyard job explain`.

use runyard_proto::{GetRunRequest, NodeVerdict, text};
use serde_json::{Value, json};

use crate::{
    connect::Context,
    output::{json, table},
};

pub async fn run(context: &Context, name: String) -> anyhow::Result<()> {
    let request = GetRunRequest {
        workspace: context.workspace.clone(),
        name,
    };
    let explanation = context
        .connect()
        .await?
        .runs()
        .explain_run(request)
        .await?
        .into_inner();
    let node = |it: &NodeVerdict| json!({"node": it.node, "obstacle": it.obstacle, "remedy": json::optional(&it.remedy)});
    let shown = json!({
        "name": explanation.name,
        "status": explanation.status().name(),
        "reason": explanation.reason,
        "request": json::optional(&explanation.request),
        "place": (explanation.place > 0).then_some(explanation.place),
        "standing": json::optional(&explanation.standing),
        "latest_start_at": json::time(explanation.starts_by),
        "nodes": explanation.nodes.iter().map(node).collect::<Value>(),
        "remedies": explanation.remedies,
    });
    context.output.print(shown, |shown| {
        let mut head = shown.clone();
        let (nodes, _) = (head["nodes"].take(), head["remedies"].take());
        let nodes = (!explanation.nodes.is_empty())
            .then(|| table::rows(&nodes, &["node", "obstacle", "remedy"]));
        let remedies: String = explanation
            .remedies
            .iter()
            .map(|it| format!("\n  {}", text::printable(it)))
            .collect();
        let remedies = (!remedies.is_empty()).then(|| format!("To start sooner:{remedies}"));
        [table::fields(&head)]
            .into_iter()
            .chain(nodes)
            .chain(remedies)
            .collect::<Vec<_>>()
            .join("\n\n")
    })
}
