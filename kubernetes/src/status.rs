//! What a pod's status means for its run.

use k8s_openapi::api::core::v1::{ContainerStatus, PodCondition};
use runyard_planner::{PendingCause, PendingReason, PodEvent};
use runyard_proto::{Outcome, OutcomeKind};
use runyard_text as text;

use crate::{Pod, manifest::JOB_CONTAINER};

const PULL_FAILURES: [&str; 4] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
];
/// How containerd and CRI-O say that the image's name is at fault. Anything else may be one node's
/// trouble, or the registry's.
const WRONG_IMAGE: [&str; 8] = [
    "not found",
    "manifest unknown",
    "name unknown",
    "denied",
    "unauthorized",
    "authorization failed",
    "403 forbidden",
    "no match for platform",
];

impl Pod {
    pub fn event(&self) -> PodEvent {
        let phase = self
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        if matches!(phase, Some("Failed" | "Succeeded")) {
            let outcome = self
                .cause_of_end()
                .unwrap_or_else(|| lost("Its pod has ended."));
            return PodEvent::Ended(outcome);
        }
        if let Some(why) = self.disruption() {
            return PodEvent::Disrupted(why);
        }
        if let Some(outcome) = could_not_start(self) {
            return PodEvent::Ended(outcome);
        }
        match condition(self, "PodScheduled") {
            Some(scheduled) if scheduled.status == "False" => PodEvent::Held(PendingReason {
                why: why_unscheduled(self, scheduled),
                cause: PendingCause::Room,
            }),
            _ => PodEvent::Placed,
        }
    }

    /// Why the pod is being taken away through no fault of the job's, as in "because …". The
    /// kubelet's evictions do not count, since a job that fills a disk would be evicted for ever.
    pub fn disruption(&self) -> Option<String> {
        // The second is Kueue's.
        let target = ["DisruptionTarget", "TerminationTarget"]
            .into_iter()
            .find_map(|name| condition(self, name));
        match target.filter(|target| target.status == "True") {
            Some(target) if target.reason.as_deref() == Some("TerminationByKubelet") => None,
            Some(target) => Some(format!(
                "because Kubernetes takes its pod away ({})",
                one_line(target.message.as_deref())
            )),
            None if self.is_terminating() => Some("because its pod was deleted".into()),
            None => None,
        }
    }

    /// What Kubernetes knows of why the job's container has ended.
    pub fn cause_of_end(&self) -> Option<Outcome> {
        let status = self.status.as_ref()?;
        if status.phase.as_deref() == Some("Failed")
            && let Some(reason) = &status.reason
        {
            let message = one_line(status.message.as_deref());
            return Some(lost(format!(
                "Kubernetes ended its pod ({reason}): {message}."
            )));
        }

        let ends = statuses(self).filter_map(|container| {
            let end = container.state.as_ref()?.terminated.as_ref()?;
            Some((&container.name, end))
        });
        let (name, end) = ends
            .filter(|(_, end)| end.exit_code != 0)
            .min_by_key(|(name, _)| *name != JOB_CONTAINER)?;
        let reason = end.reason.as_deref().unwrap_or("Error");
        if name == JOB_CONTAINER && reason == "OOMKilled" {
            return Some(out_of_memory(self, end.exit_code));
        }
        let said = match &end.message {
            Some(message) => format!(": {}", one_line(Some(message))),
            None => String::new(),
        };
        Some(lost(format!(
            "Its pod's container `{name}` ended with code {} ({reason}){said}.",
            end.exit_code
        )))
    }

    /// Whether the job's own image is what the pod has failed for.
    pub fn lacks_its_image(&self) -> bool {
        job_status(self)
            .and_then(failure_to_start)
            .is_some_and(|outcome| outcome.kind() == OutcomeKind::UserFailure)
    }

    /// The last line of an agent that has exited before. That matters only if it has never
    /// connected.
    pub fn agent_failure(&self) -> Option<String> {
        let message = statuses(self).find_map(|container| {
            let end = container.last_state.as_ref()?.terminated.as_ref()?;
            end.message.as_ref()
        })?;
        let last_error = message
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix("error: "));
        let line = last_error.or(message.lines().last())?;
        Some(format!("its agent exited: {}.", one_line(Some(line))))
    }

    /// What the image's name stood for when the job's container started.
    pub fn image_id(&self) -> Option<&str> {
        let id = job_status(self)?.image_id.as_str();
        (!id.is_empty()).then_some(id)
    }
}

fn why_unscheduled(pod: &Pod, scheduled: &PodCondition) -> String {
    if scheduled.reason.as_deref() == Some("SchedulingGated") {
        let gates = pod
            .spec
            .iter()
            .flat_map(|spec| &spec.scheduling_gates)
            .flatten()
            .map(|gate| &gate.name);
        return format!("Its pod waits to be admitted by {}.", text::some_of(gates));
    }
    let mut message = scheduled.message.as_deref().unwrap_or_default();
    // The rest is about what Kubernetes has tried in order to make room.
    for marker in [" no new claims", " preemption:"] {
        if let Some((before, _)) = message.split_once(marker) {
            message = before;
        }
    }
    format!(
        "Kubernetes has no room for its pod: {}.",
        one_line(Some(message))
    )
}

fn lost(reason: impl Into<String>) -> Outcome {
    Outcome::new(OutcomeKind::PlatformFailure, reason)
}

fn out_of_memory(pod: &Pod, exit_code: i32) -> Outcome {
    let limit = pod
        .spec
        .iter()
        .flat_map(|spec| &spec.containers)
        .find_map(|container| container.resources.as_ref()?.limits.as_ref()?.get("memory"));
    let when = match limit {
        Some(limit) => format!("at the limit of {}", limit.0),
        None => "when its node had none left".into(),
    };
    let reason = format!(
        "It ran out of memory: Kubernetes killed its container {when} (OOMKilled). Raise `resources.memory`, or use a larger instance type."
    );
    Outcome {
        exit_code: Some(exit_code),
        ..Outcome::new(OutcomeKind::UserFailure, reason)
    }
}

/// Once the job's container has run, the kubelet may take its time over restarting the agent.
fn could_not_start(pod: &Pod) -> Option<Outcome> {
    let state = job_status(pod).and_then(|job| job.state.as_ref());
    match state.map(|state| (&state.running, &state.terminated)) {
        Some((_, Some(end))) if end.reason.as_deref() == Some("StartError") => pod.cause_of_end(),
        Some((Some(_), _) | (_, Some(_))) => None,
        _ => statuses(pod).find_map(failure_to_start),
    }
}

/// Kubernetes would try for ever, while the pod holds its GPUs.
fn failure_to_start(container: &ContainerStatus) -> Option<Outcome> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let reason = waiting.reason.as_deref()?;
    let said = one_line(waiting.message.as_deref());
    let image = &container.image;
    Some(match reason {
        // The kubelet limits its own rate, and will try again.
        _ if said.contains("pull QPS exceeded") => return None,
        _ if PULL_FAILURES.contains(&reason) && container.name != JOB_CONTAINER => lost(format!(
            "The agent's image {image} could not be pulled: {said}. Check the compute's `agent_image` and `image_pull_secrets`."
        )),
        // Before 1.32 the kubelet does not repeat the cause, which the next try will show.
        "ImagePullBackOff" if said.ends_with('"') && !said.contains(": ") => return None,
        "ErrImagePull" | "ImagePullBackOff"
            if !WRONG_IMAGE
                .iter()
                .any(|sign| said.to_lowercase().contains(sign)) =>
        {
            lost(format!("The image {image} could not be pulled: {said}."))
        }
        _ if PULL_FAILURES.contains(&reason) => Outcome::new(
            OutcomeKind::UserFailure,
            format!(
                "The image {image} could not be pulled: {said}. Check its name and tag, give the compute `image_pull_secrets` if it is private, or map it to a mirror under [images] in config.toml."
            ),
        ),
        "CreateContainerConfigError" | "CreateContainerError" => lost(format!(
            "Its pod's container `{}` could not be created: {said}.",
            container.name
        )),
        _ => return None,
    })
}

fn job_status(pod: &Pod) -> Option<&ContainerStatus> {
    statuses(pod).find(|container| container.name == JOB_CONTAINER)
}

fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| {
            status
                .init_container_statuses
                .iter()
                .chain(&status.container_statuses)
        })
        .flatten()
}

fn condition<'a>(pod: &'a Pod, name: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == name)
}

/// A message of Kubernetes, made fit to quote within a sentence.
fn one_line(message: Option<&str>) -> String {
    let message = text::without_secrets(&text::printable(message.unwrap_or_default()));
    let words: Vec<_> = message.split_whitespace().collect();
    text::shorten(words.join(" ").trim_end_matches('.'), 700).into()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn event(status: Value) -> PodEvent {
        let containers = json!([{"name": "job", "resources": {"limits": {"memory": "2Gi"}}}]);
        let spec = json!({"containers": containers, "schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]});
        let pod = json!({"metadata": {}, "spec": spec, "status": status});
        Pod::new(serde_json::from_value(pod).unwrap()).event()
    }

    fn job(phase: &str, state: Value) -> (OutcomeKind, String) {
        let job = json!({"name": "job", "image": "a:1", "imageID": "", "ready": false, "restartCount": 0, "state": state});
        let PodEvent::Ended(outcome) = event(json!({"phase": phase, "containerStatuses": [job]}))
        else {
            panic!()
        };
        (outcome.kind(), outcome.reason)
    }

    #[test]
    fn a_container_that_is_killed_whole_as_under_cgroup_v2_has_run_out_of_memory() {
        let (kind, reason) = job(
            "Failed",
            json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}),
        );
        assert_eq!(kind, OutcomeKind::UserFailure, "{reason}");
        assert!(reason.contains("at the limit of 2Gi"), "{reason}");
    }

    #[test]
    fn a_pull_is_retried_only_if_its_fault_may_pass() {
        let kind = |message| {
            let waiting = json!({"reason": "ErrImagePull", "message": message});
            let (kind, _) = job("Pending", json!({"waiting": waiting}));
            kind
        };
        assert_eq!(
            ["a:1: not found", "401 Unauthorized"].map(kind),
            [OutcomeKind::UserFailure; 2]
        );
        assert_eq!(
            ["connection refused", "429 Too Many Requests"].map(kind),
            [OutcomeKind::PlatformFailure; 2]
        );
    }

    #[test]
    fn a_running_job_outlives_a_pull_that_fails_for_its_agent() {
        let status = |name, state| json!([{"name": name, "image": "a:1", "imageID": "", "ready": false, "restartCount": 0, "state": state}]);
        let agent = status(
            "agent",
            json!({"waiting": {"reason": "ErrImagePull", "message": "not found"}}),
        );
        let beside = |job| {
            event(json!({"initContainerStatuses": agent, "containerStatuses": status("job", job)}))
        };
        assert_eq!(beside(json!({"running": {}})), PodEvent::Placed);
        assert!(matches!(beside(json!({"waiting": {}})), PodEvent::Ended(_)));
    }

    #[test]
    fn a_container_that_cannot_start_ends_its_pod_before_the_agent_has_gone() {
        let end = json!({"exitCode": 128, "reason": "StartError", "message": "no such mount"});
        let (_, reason) = job("Running", json!({"terminated": end}));
        assert!(reason.contains("(StartError): no such mount"));
    }

    #[test]
    fn a_gated_pod_names_who_holds_it() {
        let gated = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]});
        let why = "Its pod waits to be admitted by kueue.x-k8s.io/admission.".into();
        assert_eq!(
            event(gated),
            PodEvent::Held(PendingReason {
                why,
                cause: PendingCause::Room
            })
        );
    }
}
