//! `runyard job explain`.

use runyard_proto::{GetRunRequest, NodeVerdict};
use runyard_text as text;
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
    let node = |verdict: &NodeVerdict| {
        json!({
            "node": verdict.node,
            "obstacle": verdict.obstacle,
            "remedy": json::optional(&verdict.remedy),
        })
    };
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
        let nodes = head["nodes"].take();
        head["remedies"] = Value::Null;

        let mut sections = vec![table::fields(&head)];
        if !explanation.nodes.is_empty() {
            sections.push(table::rows(&nodes, &["node", "obstacle", "remedy"]));
        }
        if !explanation.remedies.is_empty() {
            let remedies: String = explanation
                .remedies
                .iter()
                .map(|remedy| format!("\n  {}", text::printable(remedy)))
                .collect();
            sections.push(format!("To start sooner:{remedies}"));
        }
        sections.join("\n\n")
    })
}
