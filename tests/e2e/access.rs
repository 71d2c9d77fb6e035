//! Every RPC and every HTTP route, with each kind of token and with none.

use prost_reflect::DescriptorPool;
use runyard_proto::{DESCRIPTORS, JoinToken};
use serde_json::Value;
use tonic::{Code, transport::Channel};

use crate::support::{GATE, TestHome, assert_contains, children, wait_until};

/// A letter for each kind of token that is good for anything: a join token, an idle agent's and a working one's, and
/// a user's who has no role, or is a viewer, a member, an admin of the workspace, or an admin of the server.
const VALID: &str = "jiwnvmas";

/// Who may call, and what.
const CALLS: [(&str, &str); 10] = [
    ("jiwnvmas", "GetTime"),
    ("j", "Join"),
    (
        "iw",
        "Renew Session GetWork AppendLog StoreRecords ClaimBuild RecordBuild CallMlflow OfferTunnel SaveHome ClaimPlace GetPublication",
    ),
    ("wvmas", "DownloadBlobs"),
    ("wmas", "FindMissingBlobs FindManifest UploadBlobs"),
    (
        "nvmas",
        "GetCompute ListComputes ListNodes ListNodeHistory GetOverview ListSizes GetUsage WhoAmI ListUsers CreateToken CreateTicket \
         ListTokens RevokeToken GetServerStatus ListWorkspaces Check GetInstance SwitchInstance DeleteInstance OpenPage OpenTunnel",
    ),
    (
        "vmas",
        "GetAsset ListAssets IsPrepared GetRun ExplainRun ListRuns FollowRun ReadLog ReadMetrics ListRunFiles GetSchedule ListSchedules \
         ListSecrets GetWorkspace GetDatastore ListDatastores Watch SearchRuns ListExperiments ListMetrics ReadCharts SearchLog \
         ReadJobFile GetEndpoint ListEndpoints",
    ),
    (
        "mas",
        "CreateAsset ArchiveAsset UpdateAsset SubmitRun RerunRun ArchiveRun CancelRun PreemptRun DeleteRun PutSchedule EnableSchedule \
         TriggerSchedule DeleteSchedule SetSecret DeleteSecret PutDatastore DeleteDatastore AddDatastoreFiles PutEndpoint \
         DeleteEndpoint PutDeployment DeleteDeployment GetCredentials RegenerateKey Score InvokeBatch PutInstance",
    ),
    (
        "as",
        "SetRole ListAudit ListWebhooks TestWebhook PutWorkspace",
    ),
    (
        "s",
        "PutCompute DeleteCompute CreateJoinToken RevokeJoinTokens RemoveNode DrainNode CreateUser UpdateUser CollectGarbage \
         PutWebhook DeleteWebhook DeleteWorkspace StopServer ResumeServer",
    ),
];

const ROUTES: [(&str, &str, &str); 10] = [
    ("jiwnvmas", "HEAD", "/runyard"),
    ("j", "GET", "/join.sh"),
    ("nvmas", "GET", "/metrics"),
    ("vmas", "GET", "/api/2.0/mlflow/runs/get?run_id=working"),
    ("vmas", "POST", "/api/2.0/mlflow/runs/search"),
    (
        "vmas",
        "GET",
        "/api/2.0/mlflow-artifacts/artifacts?path=0/working/artifacts",
    ),
    ("mas", "POST", "/api/2.0/mlflow/runs/create"),
    (
        "as",
        "POST",
        "/api/2.0/mlflow/runs/set-tag?run_id=working&key=a&value=b",
    ),
    (
        "as",
        "PUT",
        "/api/2.0/mlflow-artifacts/artifacts/0/working/artifacts/file",
    ),
    (
        "s",
        "POST",
        "/workspaces/other/api/2.0/mlflow/experiments/search",
    ),
];

/// Each token with its letter of `VALID`. An invalid token has the letter `-`.
fn tokens(home: &TestHome, join: &str) -> Vec<(char, String)> {
    let secret = |text: &str| JoinToken::from_text(text).unwrap().secret;
    let of_node = |name: &str| {
        let node: Value =
            serde_json::from_str(&home.read(&format!("machines/{name}/node.json"))).unwrap();
        secret(node["token"].as_str().unwrap())
    };
    let attempt = children(home.path("machines/working/attempts"))
        .next()
        .unwrap();
    let of_attempt = std::fs::read_to_string(attempt.join("token")).unwrap();

    let disabled = home.token_of("disabled", "--admin");
    let revoked = home.json("token create");
    home.ok("user disable -n disabled");
    home.ok(&format!(
        "token revoke --id {}",
        revoked["id"].as_str().unwrap()
    ));

    let expired = [
        secret(&home.ok("compute join-token -n pool --expires-in 1s")),
        home.ok("token create --expires-in 1s --query token -o tsv")
            .trim()
            .into(),
    ];
    wait_until("the tokens to expire", || {
        home.list("token list")
            .iter()
            .any(|token| token["expired"] == true)
    });

    let mut valid = vec![secret(join), of_node("idle"), of_node("working")];
    let roles = [
        "--role none",
        "--role viewer",
        "--role member",
        "--role admin",
        "--role none --admin",
    ];
    for (number, flags) in roles.iter().enumerate() {
        valid.push(home.token_of(&format!("user{number}"), flags));
    }

    let invalid = [
        String::new(),
        "nonsense".into(),
        of_attempt,
        disabled,
        revoked["token"].as_str().unwrap().into(),
    ];
    let invalid = invalid.into_iter().chain(expired);
    let mut tokens: Vec<_> = invalid.map(|token| ('-', token)).collect();
    tokens.extend(VALID.chars().zip(valid));
    tokens
}

/// Calls with an empty message, which names the default workspace.
async fn call(channel: Channel, token: &str, path: &str) -> Result<(), tonic::Status> {
    let mut client = tonic::client::Grpc::new(channel);
    let mut request = tonic::Request::new(futures::stream::iter([()]));
    if !token.is_empty() {
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    client.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    client
        .streaming(request, path.parse().unwrap(), codec)
        .await?;
    Ok(())
}

#[test]
fn each_token_reaches_what_its_kind_and_role_allow_and_nothing_else() {
    let home = TestHome::new();
    let join = home.pool();
    let _working = home.attach("working", &join);
    home.ok(&format!(
        "job create -n working -f {}",
        home.job(
            &format!("echo up; {GATE}"),
            "environment: host\ncompute: pool"
        )
    ));
    home.wait_for_log("working", "up");
    let _idle = home.attach("idle", &join);
    home.ok("workspace create -n other");
    let tokens = tokens(&home, &join);

    check_http_routes(&home, &tokens);
    check_rpcs(&home, &tokens);
}

fn check_http_routes(home: &TestHome, tokens: &[(char, String)]) {
    for (kind, token) in tokens {
        assert_eq!(
            ["/healthz", "/readyz"].map(|path| home.http(token, "GET", path, "").0),
            [200, 200]
        );
        for (allowed, method, path) in ROUTES {
            let (status, body) = home.http(token, method, path, "");
            let expected: &[u16] = if allowed.contains(*kind) {
                &[200]
            } else if *kind == '-' {
                &[401]
            } else {
                &[401, 403]
            };
            assert!(
                expected.contains(&status),
                "{method} {path} as {kind}: {status} {body}"
            );
        }
    }
}

fn check_rpcs(home: &TestHome, tokens: &[(char, String)]) {
    let api = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let methods = api
        .services()
        .flat_map(|service| service.methods().collect::<Vec<_>>());
    let mut paths: Vec<_> = methods
        .map(|method| format!("/{}/{}", method.parent_service().full_name(), method.name()))
        .collect();
    paths.push("/grpc.health.v1.Health/Check".into());
    paths.sort_by_key(|path| path.ends_with("/StopServer"));
    assert_eq!(
        paths.len(),
        CALLS
            .iter()
            .flat_map(|(_, names)| names.split_whitespace())
            .count()
    );

    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = Channel::from_shared(format!("http://{}", home.read("home/listen")))
            .unwrap()
            .connect()
            .await
            .unwrap();
        for path in &paths {
            let lists_it = |names: &str| {
                names
                    .split_whitespace()
                    .any(|name| path.rsplit('/').next() == Some(name))
            };
            let (allowed, _) = CALLS.iter().find(|(_, names)| lists_it(names)).expect(path);
            for (kind, token) in tokens {
                let status = call(channel.clone(), token, path).await.err();
                let is_refused = status.as_ref().is_some_and(|status| {
                    status.code() == Code::PermissionDenied
                        || status.message() == "this node has no attempt"
                });
                let is_unknown = status
                    .as_ref()
                    .is_some_and(|status| status.code() == Code::Unauthenticated);
                assert_eq!(is_unknown, *kind == '-', "{path} as {kind}: {status:?}");
                assert_eq!(
                    is_refused,
                    *kind != '-' && !allowed.contains(*kind),
                    "{path} as {kind}: {status:?}"
                );
            }
        }
    });
}

#[test]
fn a_jobs_token_writes_to_its_own_run_and_its_inputs_and_dies_with_its_attempt() {
    let home = TestHome::new();
    let named = |name: &str, command: &str, rest: &str| {
        home.ok(&format!(
            "job create -n {name} --stream -f {}",
            home.job(command, &format!("environment: host\n{rest}"))
        ))
    };

    let first_token = named(
        "source",
        "echo $MLFLOW_TRACKING_TOKEN | rev; echo x >${{outputs.model}}/x",
        "outputs: {model: {type: uri_folder}}",
    );
    named("stranger", "true", "");
    let command = format!(
        r#"try() {{ curl -s -o /dev/null -w '%{{http_code}} ' -H "authorization: Bearer $1" "$MLFLOW_TRACKING_URI/api/2.0/mlflow/runs/$2" -d "{{\"run_id\": \"$3\", \"key\": \"a\", \"value\": \"b\"}}"; }}
           for run in own source stranger; do try $MLFLOW_TRACKING_TOKEN set-tag $run; done
           try $MLFLOW_TRACKING_TOKEN delete stranger; try {} set-tag own"#,
        first_token.trim().chars().rev().collect::<String>()
    );
    assert_eq!(
        named(
            "own",
            &command,
            "inputs: {model: {type: uri_folder, path: 'azureml://jobs/source/outputs/model'}}"
        ),
        "200 200 403 403 401 "
    );
}

#[test]
fn a_join_token_can_be_revoked_and_so_can_a_node_that_has_runs() {
    let home = TestHome::new();
    let token = home.pool();
    let mut agent = home.attach("a", &token);
    home.ok("compute join-token -n pool --revoke");
    assert_contains(
        crate::support::text(&home.agent_command("b", &token).output().unwrap().stderr),
        &["not valid, or has expired"],
    );

    home.ok("compute drain -n pool --node a");
    let name = home.submit(
        &format!("echo up; {GATE}"),
        "environment: host\ncompute: pool",
    );
    home.wait_for_reason(&name, "a is drained");
    home.ok("compute resume -n pool --node a");
    home.wait_for_log(&name, "up");
    home.ok("compute remove-node -n pool --node a --force");
    assert!(agent.process.wait().success());
    home.wait_for_reason(&name, "Node a was removed");
}
