//! GPU discovery and sampling, through the real NVML binding and a stub library.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    needs,
    support::{
        GATE, Yard, assert_contains,
        bed::{self, IN_CONTAINER, ON_HOST},
        stdout, wait_for,
    },
};

/// The library is there only under its versioned name, as a driver installs it.
fn with_nvml(init_result: u32) -> Yard {
    let yard = Yard::new();
    let (folder, source) = (yard.path(""), bed::repository().join("tests/fixtures/nvml.c"));
    stdout(
        Command::new("cc")
            .args(["-shared", "-fPIC", &format!("-DINIT_RESULT={init_result}"), "-o"])
            .arg(yard.path("libnvidia-ml.so.1"))
            .arg(source),
    );
    yard.with_variable("LD_LIBRARY_PATH", folder)
}

fn node_of(yard: &Yard) -> Value {
    yard.ok("compute create -n gpu --size machine --min-instances 1");
    wait_for("the node", || yard.list("compute list-nodes -n gpu").into_iter().find(|node| node["state"] == "idle"))
}

fn nvml_warnings(node: &Value) -> Vec<&str> {
    node["warnings"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str)
        .filter(|warning| warning.contains("NVML"))
        .collect()
}

#[test]
fn gpus_are_found_given_out_by_uuid_and_sampled() {
    needs!("cc");
    let yard = with_nvml(0);
    let node = node_of(&yard);
    assert_eq!((&node["gpus"], nvml_warnings(&node)), (&json!(2), vec![]));
    assert_eq!(node["machine"]["gpus"][1], json!({"uuid": "GPU-stub-1", "model": "Stub GPU", "memory": 16u64 << 30}));

    let job = format!("{ON_HOST}\ncompute: gpu\nresources: {{gpu: 1, cpu: 0.1}}");
    let runs = [(); 2].map(|()| yard.submit(&format!("echo $CUDA_VISIBLE_DEVICES; {GATE}"), &job));
    yard.wait_for_log(&runs[0], "GPU-stub-0\n");
    yard.wait_for_log(&runs[1], "GPU-stub-1\n");
    let sample = |metric: &str| yard.json(&format!("job metrics --system -n {}", runs[1]))[metric][0]["value"].as_f64();
    assert_eq!(wait_for("a sample", || sample("gpu_0_utilization_percent")), 42.0);
    assert_eq!(sample("gpu_0_memory_bytes"), Some(f64::from(1 << 30)));
    assert_eq!(
        yard.complete("echo \"[${CUDA_VISIBLE_DEVICES-unset}]\"", ON_HOST),
        "[]\n",
        "a job that asks for none sees none"
    );
}

#[test]
fn an_engine_that_cannot_give_gpus_says_so() {
    needs!("cc", "docker");
    let yard = with_nvml(0);
    let name = yard.submit("true", &format!("{IN_CONTAINER}\nresources: {{gpu: 1}}"));
    assert_contains(yard.expect(&name, "Failed"), &["nvidia", "NVIDIA Container Toolkit"]);
    yard.assert_nothing_is_left();
}

#[test]
fn with_no_library_the_node_is_a_quiet_cpu_node() {
    // The loader stops at a file of that name which is no library, so this hides a real driver too.
    let yard = Yard::new();
    let folder = yard.path("");
    if std::path::Path::new("/proc/driver/nvidia").exists() {
        yard.write("libnvidia-ml.so.1", "not a library");
    }
    let node = node_of(&yard.with_variable("LD_LIBRARY_PATH", folder));
    assert_eq!((&node["gpus"], nvml_warnings(&node)), (&json!(0), vec![]));
}

#[test]
fn a_library_that_fails_to_start_gives_a_cpu_node_with_a_warning() {
    needs!("cc");
    const DRIVER_NOT_LOADED: u32 = 9;
    let yard = with_nvml(DRIVER_NOT_LOADED);
    let node = node_of(&yard);
    assert_eq!(node["gpus"], 0);
    assert_contains(nvml_warnings(&node).concat(), &["driver is not loaded", "nvidia-smi"]);
    yard.complete("true", &format!("{ON_HOST}\ncompute: gpu"));
}
