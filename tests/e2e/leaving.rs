//! Taking access away.

use runyard_needs::needs;
use serde_json::Value;

use crate::{
    canaries::deploy,
    support::{
        TestHome, assert_contains, components, serving::Caller, team::Team, text, wait_until,
    },
};

fn is_valid(admin: &TestHome, token: &str) -> bool {
    admin.http(token, "GET", "/metrics", "").0 == 200
}

fn first_token_of(admin: &TestHome, user: &str) -> Value {
    admin.list(&format!("token list --user {user}")).remove(0)["id"].take()
}

#[test]
fn revoking_a_token_revokes_all_that_were_made_with_it() {
    let Team {
        ana, cat, admin, ..
    } = &Team::new();
    let login = first_token_of(admin, "ana");
    let colleague = cat.new_token();
    let child = ana.json("token create");
    let through_child = TestHome::new();
    through_child.piped("login", child["login"].as_str().unwrap());
    let grandchild = through_child.new_token();
    let separate = admin.ok("token create --user ana --query token -o tsv");
    assert!(is_valid(admin, &grandchild));

    let revoked = admin.output(&format!("token revoke --id {}", login.as_str().unwrap()));
    let stderr = text(&revoked.stderr);
    assert_eq!(stderr.matches("is revoked too").count(), 2, "{stderr}");
    let tokens = [
        child["token"].as_str().unwrap(),
        &grandchild,
        separate.trim(),
        &colleague,
    ];
    assert_eq!(
        tokens.map(|token| is_valid(admin, token)),
        [false, false, true, true]
    );
}

#[test]
fn an_admin_sees_what_a_user_did_in_every_workspace() {
    let Team { ben, admin, .. } = &Team::new();
    ben.piped("secret set -n KEY", "hunter2");
    assert_eq!(admin.list("audit --user ben")[0]["workspace"], "speech");
    assert!(admin.list("audit --user ben -w vision").is_empty());
}

#[needs(docker)]
#[test]
fn a_leavers_instance_stops_and_their_keys_end_but_their_deployment_goes_on() {
    let Team {
        ana, cat, admin, ..
    } = &Team::of(TestHome::with_config("endpoint_key_grace_seconds = 0"));
    ana.piped("secret set -n KEY", "hunter2");
    deploy(
        ana,
        "ok",
        "environment_variables: {KEY: '${{secrets.KEY}}'}",
    );

    // A Python that only sleeps spares the test JupyterLab, and holds the node all the same.
    ana.write(
        "desk.yml",
        "name: desk\ntype: computeinstance\nsize: Standard_DS1_v2\nenvironment: {build: {path: desk}}",
    );
    ana.write("desk/python", "#!/bin/sh\nexec sleep 3600\n");
    ana.write(
        "desk/Dockerfile",
        format!("FROM {}\nCOPY --chmod=755 python /bin/", components::IMAGE),
    );
    ana.ok("compute create --no-wait -f desk.yml");
    let is_held = || {
        admin
            .list("compute list-nodes -n desk")
            .iter()
            .any(|node| node["state"] == "busy")
    };

    wait_until("the instance to have a node", is_held);
    let hers = ana.caller("web");
    let his = cat.caller("web");
    assert_eq!(hers.post("{}").status, 200);
    assert_eq!(his.post("{}").status, 200);

    let stderr = text(&admin.output("user disable -n ana").stderr);
    assert_contains(
        stderr,
        &[
            "instance desk is being stopped",
            "web goes on",
            "that ana has read end",
            "deletes them: KEY",
        ],
    );

    wait_until("the instance to let its node go", || !is_held());
    assert_eq!(hers.post("{}").status, 401);
    assert_eq!(his.post("{}").status, 200);
    let replica = cat.wait_for_replicas("blue", 1).remove(0);
    admin.ok(&format!("job cancel -n {replica} -w vision"));
    cat.wait(&replica);
    wait_until("another replica", || {
        cat.wait_for_replicas("blue", 1)[0] != replica
    });
    assert_eq!(his.post("{}").body, "ok\n");
    admin.ok("server stop --force");
}

#[test]
fn endpoint_keys_and_tokens_end_with_the_role_or_the_token_that_read_them() {
    let Team {
        ana, cat, admin, ..
    } = &Team::new();
    ana.ok("online-endpoint create -n keyed");
    ana.ok("online-endpoint create -n timed --auth-mode aml_token");
    // With no deployment, whoever gets in finds nothing.
    let gets_in = |caller: &Caller| caller.post("{}").status == 404;
    let key = cat.caller("keyed");
    let token = cat.caller("timed");
    let own = ana.caller("keyed");
    assert_eq!(cat.caller("keyed").key, key.key);
    assert_ne!(own.key, key.key);

    let demoted = admin.output("user grant -n cat --role viewer -w vision");
    let stderr = text(&demoted.stderr);
    assert_contains(stderr, &["keyed that cat has read end in 1 h"]);
    assert_eq!([&key, &token, &own].map(gets_in), [true, false, true]);
    ana.ok("online-endpoint regenerate-keys -n keyed --key-type secondary");
    assert_eq!([&key, &own].map(gets_in), [false, true]);

    let token = ana.caller("timed");
    let login = first_token_of(admin, "ana");
    let revoked = ana.output(&format!("token revoke --id {}", login.as_str().unwrap()));
    assert_contains(text(&revoked.stderr), &["keyed that ana has read end"]);
    assert!(!gets_in(&token));
}
