//! What a compute gives its jobs, and what it lets them ask for.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown, symlink},
};

use runyard_needs::needs;
use serde_json::json;

use crate::support::{TestHome, assert_contains, components::IN_CONTAINER};

#[needs(docker)]
#[test]
fn a_pools_node_has_its_machines_mounts_caches_and_variables_and_its_own() {
    let home = TestHome::new();
    let _agent = home.attach("a", &home.pool());
    home.write("share/note", "shared");
    let mounts = json!([format!("{}:/data:ro", home.path("share").display())]);
    home.write("pool.yml", format!("name: pool\ntype: attached\nmounts: {mounts}\ncaches: [HF_HOME]\nenvironment_variables: {{A: machine, B: machine, C: machine}}"));
    home.ok("compute create -f pool.yml");
    assert_eq!(
        home.json("compute update -n pool --description kept")["mounts"],
        mounts
    );

    home.ok("compute create -n small --provider pool --size Standard_D1_v2 --set environment_variables.B=cluster environment_variables.C=cluster");
    let ana = home.user("ana", "");
    let ben = home.user("ben", "");
    let command = "cat /data/note; touch /data/x 2>/dev/null || echo ' read-only'; echo $A $B $C; echo >>$HF_HOME/uses; wc -l <$HF_HOME/uses";
    let run = |own: &TestHome| {
        own.complete(
            command,
            &format!("{IN_CONTAINER}\ncompute: small\nenvironment_variables: {{C: job}}"),
        )
    };

    assert_eq!(
        [&ana, &ana, &ben].map(run),
        [1, 2, 1].map(|uses| format!("shared read-only\nmachine cluster job\n{uses}\n"))
    );
    assert_eq!(
        home.json("compute list-nodes -n small --query [].[host,cpus]"),
        json!([["a", 1]])
    );

    fs::remove_dir_all(home.path("share")).unwrap();
    assert_contains(
        ana.expect(
            &ana.submit("true", &format!("{IN_CONTAINER}\ncompute: small")),
            "Failed",
        ),
        &["Cannot mount", "share on a"],
    );
}

#[test]
fn an_update_changes_only_what_it_names() {
    let home = TestHome::new();
    let settings = "description: 'Größe: \"1\"'\ntags: {a: '1.10'}\nenvironment_variables: {A: 'no', B: ''}\n\
        quotas: {ana: {gpu: 0.5, runs: 2}, '*': {cpu: 8}}\nmounts: ['/srv:/data:ro']\ncaches: [HF_HOME]\n\
        allow_docker_args: true\nallow_host_mounts: [/srv]\nnetwork_interface: ib0";
    for (name, own) in [
        (
            "cluster",
            "type: amlcompute\nmax_instances: 7\ntier: low_priority",
        ),
        ("pool", "type: attached"),
    ] {
        home.write("c.yml", format!("name: {name}\n{own}\n{settings}"));
        let mut expected = home.json("compute create -f c.yml");
        assert_eq!(home.json(&format!("compute update -n {name}")), expected);

        let flags =
            "--tags b=2 --set quotas.ana.runs=3 environment_variables.C=c caches=TORCH_HOME";
        expected["tags"]["b"] = json!("2");
        expected["quotas"]["ana"]["runs"] = json!(3);
        expected["environment_variables"]["C"] = json!("c");
        expected["caches"] = json!(["TORCH_HOME"]);
        assert_eq!(
            home.json(&format!("compute update -n {name} {flags}")),
            expected
        );
    }
}

#[needs(docker)]
#[test]
fn docker_args_need_the_computes_permission_and_mounts_stay_within_its_folders() {
    let home = TestHome::new();
    home.ok("compute create -n c");
    let ana = home.user("ana", "");
    let open = home.path("open").display().to_string();
    home.write("open/set/note", "mounted\n");
    symlink("/etc", home.path("open/link")).unwrap();
    let with = |arguments: &str| {
        format!(
            "{IN_CONTAINER}\ncompute: c\nresources: {{docker_args: {}}}",
            json!(arguments)
        )
    };
    let refusal =
        |rest: &str, code| ana.refused(&format!("job create -f {}", ana.job("true", rest)), code);
    let flags = "--ipc=host --ulimit nofile=99 --device /dev/zero:/dev/mine --cap-add SYS_PTRACE";
    assert_contains(
        refusal(&with(flags), 1),
        &["c does not allow `docker_args`", "allow_docker_args: true"],
    );
    assert_contains(
        refusal(&with(&format!("-v '{open}'")), 1),
        &["allow_host_mounts"],
    );
    assert_contains(
        refusal("environment: host\ncompute: c", 1),
        &["allow_host_environment"],
    );
    assert_contains(
        refusal(&with("--privileged"), 2),
        &["cannot have `--privileged`"],
    );

    home.write(
        "c.yml",
        format!(
            "name: c\ntype: amlcompute\nallow_docker_args: true\nallow_host_mounts: ['{open}']"
        ),
    );
    home.ok("compute update -f c.yml");
    let as_docker_29 = with("--ulimit nofile=1024:9000");
    assert_eq!(ana.complete("ulimit -n", &as_docker_29), "9000\n");

    let command = "cat /set/note; ulimit -n; ls /dev/mine; readlink /proc/self/ns/ipc; echo $((0x$(awk '/CapEff/ {print $2}' /proc/self/status) >> 19 & 1))";
    let ipc = fs::read_link("/proc/self/ns/ipc").unwrap();
    assert_eq!(
        ana.complete(command, &with(&format!("{flags} -v '{open}/set:/set:ro'"))),
        format!("mounted\n99\n/dev/mine\n{}\n1\n", ipc.display())
    );
    assert_contains(
        refusal(&with(&format!("-v '{open}-not:/x'")), 1),
        &["does not allow mounting"],
    );
    assert_contains(
        ana.expect(
            &ana.submit("true", &with(&format!("-v '{open}/link:/x'"))),
            "Failed",
        ),
        &["a link leads out"],
    );

    let missing = ana.submit("true", &with("--device /dev/none-such"));
    assert_contains(
        ana.expect(&missing, "Failed"),
        &["/dev/none-such", "`docker_args`"],
    );
    assert_eq!(ana.attempts(&missing).len(), 1);
}

#[needs(docker, root)]
#[test]
fn a_job_runs_under_its_submitters_uid_with_a_home_and_their_rights_on_a_share() {
    let home = TestHome::new().unprivileged();
    home.ok("compute create -n nfs --set run_as_submitter=true caches=HF_HOME");
    fs::create_dir_all(home.path("share/ana")).unwrap();
    chown(home.path("share/ana"), Some(4001), None).unwrap();
    home.write(
        "share.yml",
        format!(
            "name: share\ntype: folder\npath: '{}'",
            home.path("share").display()
        ),
    );
    home.ok("datastore create -f share.yml");
    let ana = home.user("ana", "");
    ana.write("code/note", "code");
    let into = |folder: &str| {
        format!(
            "{IN_CONTAINER}\ncompute: nfs\ncode: code\noutputs: {{kept: {{type: uri_folder}}, out: {{path: 'azureml://datastores/share/paths/{folder}/new'}}}}"
        )
    };

    assert_contains(
        ana.refused(
            &format!("job create -f {}", ana.job("true", &into("ana"))),
            1,
        ),
        &["ana has none", "--uid"],
    );
    home.ok("user update -n ana --uid 4001 --gid 4000 --groups 4002");
    let command = "set -e; id -un; id -G >/dev/stderr; umask 077; touch ~/x $HF_HOME/x note outputs/x ${{outputs.kept}}/x \"${{outputs.out}}/x\"";
    let name = ana.submit(command, &into("ana"));
    ana.expect(&name, "Completed");
    assert_eq!(ana.logs(&name), "ana\n4000 4002\n");
    assert!(
        ["outputs/x", "named-outputs/kept/x"]
            .iter()
            .all(|path| ana.file_paths(&name).contains(&(*path).into()))
    );
    assert_eq!(home.path("share/ana/new/x").metadata().unwrap().uid(), 4001);
    assert_contains(
        ana.expect(&ana.submit("true", &into("other")), "Failed"),
        &["cannot create it"],
    );
    home.assert_attempts_are_gone();
}
