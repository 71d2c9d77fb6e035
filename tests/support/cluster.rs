//! A real Kubernetes of one node, in a container on a network with no way out, and a scheduler that its pods reach.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::Value;

use super::{
    Daemon, TestHome,
    components::{self, Registry, docker, tool},
    machines,
    services::free_port,
    stdout, wait_until,
};

/// Pods that ask for little, since the machine may have only two CPUs.
pub const SMALL_PODS: &str =
    "instance_types:\n  defaultinstancetype: {resources: {requests: {cpu: 100m}}}";

pub struct Cluster {
    // They are dropped in this order.
    _container: Container,
    pub server: Daemon,
    pub home: TestHome,
    /// The registry's address, which is the same for the machine's Docker and for the cluster.
    pub repository: String,
    name: String,
    _registry: Registry,
}

/// The node's container and its network, which have one name. Both are removed on drop.
struct Container(String);

impl Cluster {
    /// The cluster has the namespace `ml`. The scheduler's kubeconfig has the rights that the chart gives, and no others.
    pub fn start(config: &str) -> Self {
        let name = format!("runyard-test-{:08x}", rand::random::<u32>());
        let registry = Registry::start();
        let port = registry.address.rsplit(':').next().unwrap();
        let container = Container(name.clone());
        let repository = format!("localhost:{port}");
        docker(&["network", "create", "--internal", &name]);
        let gateway = docker(&[
            "network",
            "inspect",
            "--format",
            "{{(index .IPAM.Config 0).Gateway}}",
            &name,
        ]);

        let images = format!(
            "[images]\n'{}' = '{repository}/busybox:1'",
            components::IMAGE
        );
        let home = TestHome::with_config(&format!(
            "{config}\nrun_jobs_here = true\nregistry = '{repository}/built'\n{images}"
        ));

        start_node(&name, &home, &registry, port);
        push_images(&repository);

        let server = home.serve(&format!("{}:{}", gateway.trim(), free_port()));
        let cluster = Self {
            _container: container,
            server,
            home,
            repository,
            name,
            _registry: registry,
        };
        cluster.wait_until("get node node --no-headers", |node| node.contains(" Ready"));
        cluster.wait_until("get node node -o jsonpath={.spec.taints}", str::is_empty);
        cluster.kubectl("create namespace ml");
        cluster.wait_until("get serviceaccount default", |_| true);
        cluster.helm("install runyard --set scheduler.enabled=false");
        cluster.write_scheduler_kubeconfig();
        cluster
    }

    /// Writes `own-kubeconfig`: the admin's file, with a token of the chart's service account.
    fn write_scheduler_kubeconfig(&self) {
        let admin = self.home.read("kubeconfig");
        let (_, rest) = admin.split_once("token: ").unwrap();
        let admin_token = rest.split_whitespace().next().unwrap();
        let token = self.kubectl("create token runyard");
        self.home
            .write("own-kubeconfig", admin.replace(admin_token, token.trim()));
    }

    /// Attaches `ml` as a compute.
    #[track_caller]
    pub fn attach(&self, name: &str, settings: &str) {
        self.home.ok(&self.attaching(name, settings));
    }

    /// The arguments that attach `ml` as a compute.
    pub fn attaching(&self, name: &str, settings: &str) -> String {
        self.home.write(
            "attached.yml",
            format!("name: {name}\ntype: kubernetes\n{settings}"),
        );
        let image = format!("{}/runyard:1", self.repository);
        format!(
            "compute attach -f attached.yml --namespace ml --kubeconfig own-kubeconfig --agent-image {image}"
        )
    }

    /// Runs `program` as the admin, in `ml`. `arguments` is split at spaces.
    fn client(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(tool("../kubernetes/bin").join(program));
        command
            .args(["--namespace", "ml"])
            .args(arguments.split_whitespace())
            .current_dir(self.home.path(""));
        command
            .env("KUBECONFIG", "kubeconfig")
            .env("HOME", self.home.path(""));
        command
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        stdout(&mut self.client("kubectl", arguments))
    }

    /// The chart is added as the last argument.
    #[track_caller]
    pub fn helm(&self, arguments: &str) -> String {
        stdout(
            self.client("helm", arguments)
                .arg(components::repository().join("deploy/chart")),
        )
    }

    /// Gives `input` to a kubectl that reads `-f -`.
    #[track_caller]
    pub fn feed(&self, arguments: &str, input: &str) {
        let mut kubectl = self
            .client("kubectl", arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        kubectl
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        assert!(kubectl.wait().unwrap().success(), "{input}");
    }

    /// Waits until kubectl succeeds, and prints what is wanted.
    #[track_caller]
    pub fn wait_until(&self, arguments: &str, is_wanted: impl Fn(&str) -> bool) {
        wait_until(arguments, || {
            let state = docker(&["inspect", "--format", "{{.State.Running}}", &self.name]);
            assert_eq!(
                state,
                "true\n",
                "{:?}",
                Command::new("docker").args(["logs", &self.name]).output()
            );
            // Without its kubeconfig, kubectl would try a port of this machine.
            let has_file = std::fs::read_to_string(self.home.path("kubeconfig"))
                .is_ok_and(|config| config.contains("current-context: test"));
            if !has_file {
                return false;
            }
            let output = self.client("kubectl", arguments).output().unwrap();
            output.status.success() && is_wanted(&super::text(&output.stdout))
        });
    }

    /// The run's pods that are not being deleted.
    pub fn pods_of(&self, run: &str) -> Vec<Value> {
        let all: Value = serde_json::from_str(&self.kubectl("get pods -o json")).unwrap();
        let is_of_run = |pod: &&Value| {
            pod["metadata"]["annotations"]["runyard/run"] == run
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        all["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter(is_of_run)
            .cloned()
            .collect()
    }

    pub fn pod_name(&self, run: &str) -> String {
        super::wait_for("a pod", || {
            let pods = self.pods_of(run);
            pods.first()?["metadata"]["name"].as_str().map(String::from)
        })
    }

    /// Runs the script on the node.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        docker(&["exec", &self.name, "sh", "-c", script])
    }

    pub fn restart_api_server(&self) {
        self.sh("old=$(cat /run/api.pid); kill -KILL $old; while [ $(cat /run/api.pid) = $old ]; do sleep 0.1; done");
        self.wait_until("get --raw /readyz", |answer| answer == "ok");
    }

    /// A volume of that name, which is a folder of the node.
    pub fn add_volume(&self, name: &str) {
        self.sh(&format!("mkdir -m 777 /var/lib/cluster/{name}"));
        let spec = format!(
            "{{capacity: {{storage: 1Ti}}, accessModes: [ReadWriteOnce], hostPath: {{path: /var/lib/cluster/{name}}}}}"
        );
        self.feed(
            "create -f -",
            &format!(
                "apiVersion: v1\nkind: PersistentVolume\nmetadata: {{name: {name}}}\nspec: {spec}"
            ),
        );
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        self.wait_until(
            "get pods,secrets,configmaps,services -l owner!=helm -o name",
            |left| left == "configmap/kube-root-ca.crt\n",
        );
        self.home.assert_nothing_is_left();
    }
}

fn start_node(name: &str, home: &TestHome, registry: &Registry, registry_port: &str) {
    let mut run = Command::new("docker");
    run.args([
        "run",
        "--detach",
        "--init",
        "--name",
        name,
        "--hostname",
        "node",
        "--network",
        name,
    ]);
    run.args(
        "--cap-add SYS_ADMIN --cap-add NET_ADMIN --cap-add SYS_PTRACE --tmpfs /run:exec".split(' '),
    );
    run.args(
            "--security-opt seccomp=unconfined --security-opt systempaths=unconfined -v /var/lib/cluster".split(' '),
        );

    let real = |name: &str| tool(name).canonicalize().unwrap();
    for (source, target) in [
        (home.path(""), "/state"),
        (registry.folder.path().into(), "/state/images:ro"),
        (real("../kubernetes"), "/kubernetes:ro"),
        (real("bridge").parent().unwrap().into(), "/cni:ro"),
        (real("docker-registry"), "/registry:ro"),
        (real("busybox"), "/busybox:ro"),
        (
            components::repository().join("tests/fixtures/machine"),
            "/fixture:ro",
        ),
    ] {
        run.arg(format!("--volume={}:{target}", source.display()));
    }
    stdout(run.args([&machines::image(), "/fixture/kubernetes.sh", registry_port]));
}

fn push_images(repository: &str) {
    let agent = format!("{repository}/runyard:1");
    components::build_own_image(&agent);

    let busybox = format!("{repository}/busybox:1");
    docker(&["tag", components::IMAGE, &busybox]);

    let pause = format!("{repository}/pause:1");
    let container = docker(&["create", components::IMAGE, "true"]);
    docker(&[
        "commit",
        "--change",
        r#"ENTRYPOINT ["/bin/sleep", "1000000"]"#,
        "--change",
        "CMD []",
        container.trim(),
        &pause,
    ]);
    docker(&["rm", container.trim()]);

    for image in [agent, busybox, pause] {
        docker(&["push", &image]);
        docker(&["rmi", &image]);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Finding the images takes the installation's id, which only a running scheduler gives.
        self.home.remove_images();
        if std::thread::panicking() {
            let described = self
                .client("kubectl", "get pods,events --request-timeout 10s")
                .output();
            let described = described.map(|output| super::text(&output.stdout));
            eprintln!("{}", described.unwrap_or_default());
        }
        self.home.output("server stop --force");
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = Command::new("docker")
            .args(["rm", "--force", "--volumes", &self.0])
            .output();
        let _ = Command::new("docker")
            .args(["network", "rm", &self.0])
            .output();
    }
}
