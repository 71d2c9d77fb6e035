//! A Kubernetes compute's own settings, under the keys of its file.

use runyard_proto::{InstanceType, KubernetesSpec, Toleration, Volume};
use serde_json::{Map, Value, json};

use super::json::optional;

pub fn settings(spec: &KubernetesSpec) -> Value {
    let toleration = |Toleration {
                          key,
                          operator,
                          value,
                          effect,
                      }: &Toleration| json!({"key": optional(key), "operator": optional(operator), "value": optional(value), "effect": optional(effect)});
    let instance_type = |(
        name,
        InstanceType {
            requests,
            limits,
            node_selector,
            tolerations,
        },
    ): (&String, &_)| {
        let (resources, tolerations) = (
            json!({"requests": requests, "limits": limits}),
            tolerations.iter().map(toleration),
        );
        (
            name.clone(),
            json!({"resources": resources, "nodeSelector": node_selector, "tolerations": tolerations.collect::<Value>()}),
        )
    };
    let volume =
        |Volume {
             claim,
             path,
             read_only,
         }: &Volume| format!("{claim}:{path}{}", if *read_only { ":ro" } else { "" });
    json!({
        "namespace": spec.namespace,
        "kubeconfig": optional(&spec.kubeconfig),
        "context": optional(&spec.context),
        "agent_image": spec.agent_image,
        "build_compute": optional(&spec.build_compute),
        "instance_types": spec.instance_types.iter().map(instance_type).collect::<Map<_, _>>(),
        "volumes": spec.volumes.iter().map(volume).collect::<Value>(),
        "image_pull_secrets": spec.image_pull_secrets,
        "service_account": optional(&spec.service_account),
        "labels": spec.labels,
        "annotations": spec.annotations,
        "queue": optional(&spec.queue),
        "gang_timeout": spec.gang_timeout_seconds,
        "run_as_user": spec.run_as_user,
    })
}
