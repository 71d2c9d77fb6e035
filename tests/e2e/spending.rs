//! What one caller can take of the team's money, and of the scheduler.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use runyard_needs::needs;

use crate::{
    canaries::deploy,
    support::{
        TestHome, assert_contains, components::IN_CONTAINER, serving::Caller, team::Team, text,
        wait_until,
    },
};

const CLOUD: &str = "default_provider = 'cloud'
[providers.cloud]\ntype = 'command'\ncreate = '/bin/true'\ndelete = '/bin/true'\nlist = '/bin/true'";
const LARGE: &str = "Standard_ND96isr_H100_v5";

#[test]
fn members_rent_only_small_machines_until_an_admin_lists_more() {
    let Team { ben, admin, .. } = &Team::of(TestHome::with_config(CLOUD));
    let on = |size: &str| format!("{IN_CONTAINER}\nresources: {{instance_type: {size}}}");
    assert_contains(
        ben.refused_job("true", &on(LARGE)),
        &[
            "cannot have the size",
            "Standard_DS3_v2",
            "serverless_sizes",
        ],
    );

    let by_name = format!(
        "{IN_CONTAINER}\ncompute: serverless-{}",
        LARGE.to_lowercase()
    );
    assert_contains(ben.refused_job("true", &by_name), &["cannot have the size"]);

    ben.ok(&format!(
        "job validate -f {}",
        ben.job("true", &on("Standard_DS2_v2"))
    ));
    admin.ok(&format!(
        "job validate -f {}",
        admin.job("true", &on(LARGE))
    ));

    ben.write(
        "desk.yml",
        format!("name: desk\ntype: computeinstance\n{IN_CONTAINER}"),
    );
    assert_contains(
        ben.refused(
            &format!("compute create --no-wait -f desk.yml --size {LARGE}"),
            1,
        ),
        &["serverless_sizes"],
    );
    assert_eq!(
        ben.json("compute create --no-wait -f desk.yml")["idle_time_before_shutdown"],
        "PT3600S"
    );
    admin.ok("server stop --force");

    let Team { ben, .. } = &Team::of(TestHome::with_config(&format!(
        "serverless_sizes = ['{LARGE}']\n{CLOUD}"
    )));
    ben.ok(&format!("job validate -f {}", ben.job("true", &on(LARGE))));
}

#[test]
fn a_key_that_promises_less_access_is_refused_unless_an_admin_has_waived_it() {
    let home = TestHome::with_config("waived_keys = ['hbi_workspace']");
    for (command, file, key) in [
        (
            "online-endpoint",
            "name: web\npublic_network_access: disabled",
            "public_network_access",
        ),
        (
            "workspace",
            "name: closed\nmanaged_network: {isolation_mode: allow_only_approved_outbound}",
            "managed_network",
        ),
        (
            "compute",
            "name: inside\ntype: amlcompute\nenable_node_public_ip: false",
            "enable_node_public_ip",
        ),
        (
            "compute",
            "name: desk\ntype: computeinstance\nenable_root_access: false",
            "enable_root_access",
        ),
    ] {
        home.write("file.yml", file);
        assert_contains(
            home.refused(&format!("{command} create -f file.yml"), 2),
            &[key, "waived_keys"],
        );
    }

    for command in [
        "workspace create -n closed --public-network-access Disabled",
        "workspace create -n closed --managed-network allow_only_approved_outbound",
        "compute create -n inside --enable-node-public-ip false",
        "compute create -n inside --vnet-name v --subnet s",
    ] {
        assert_contains(home.refused(command, 2), &["waived_keys"]);
    }

    home.ok("compute create -n outside --enable-node-public-ip");
    assert_contains(
        home.json("validate -f file.yml --kind compute")["unsupported"].to_string(),
        &["enable_root_access"],
    );

    home.write(
        "file.yml",
        "name: open\npublic_network_access: Enabled\nhbi_workspace: true",
    );
    home.ok("workspace create -f file.yml");
}

/// Sends the head of a request and, once the gateway has begun to read the body, `sent` bytes of that.
fn begin_request(caller: &Caller, size: usize, sent: usize) -> TcpStream {
    const CONTINUE: &str = "HTTP/1.1 100 Continue\r\n\r\n";
    let (address, path) = caller
        .url
        .strip_prefix("http://")
        .unwrap()
        .split_once('/')
        .unwrap();
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(crate::WAIT_TIMEOUT)).unwrap();
    let head = format!(
        "POST /{path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {}\r\n\
         expect: 100-continue\r\ncontent-length: {size}\r\n\r\n",
        caller.key
    );
    stream.write_all(head.as_bytes()).unwrap();

    let mut interim = [0; CONTINUE.len()];
    stream.read_exact(&mut interim).unwrap();
    assert_eq!(text(&interim), CONTINUE);

    stream.write_all(&vec![b' '; sent]).unwrap();
    stream
}

#[needs(docker)]
#[test]
fn a_caller_that_stops_reading_or_sending_keeps_nobody_from_an_endpoint() {
    let Team {
        ana, cat, admin, ..
    } = &Team::of(TestHome::with_config("endpoint_buffer_size = '4MB'"));
    // A request of one byte gets far more than the sockets and the budget hold.
    let answer = r#"ok; head -c "${CONTENT_LENGTH:-0}" >/dev/null; [ "${CONTENT_LENGTH:-0}" != 1 ] || head -c 200000000 /dev/zero"#;
    deploy(
        ana,
        answer,
        "request_settings: {request_timeout_ms: 3000, max_queue_wait_ms: 200000}",
    );
    let hers = ana.caller("web");
    let his = cat.caller("web");

    let mut stalled = BufReader::new(begin_request(&hers, 1, 1));
    stalled.read_line(&mut String::new()).unwrap();
    wait_until("the one replica to answer again", || {
        his.post("{}").status == 200
    });
    let mut rest = Vec::new();
    let _ = stalled.read_to_end(&mut rest);
    assert!(
        rest.len() < 200_000_000,
        "a part must not pass for the whole"
    );
    assert!(
        !rest.ends_with(b"0\r\n\r\n"),
        "a part must not pass for the whole"
    );

    // A body counts against the budget once its length is announced, and only against its own caller's.
    let large = " ".repeat(3 << 20);
    let unfinished = begin_request(&hers, large.len(), 10);
    assert_eq!(hers.post(&large).status, 429);
    assert_ne!(hers.post("{}").status, 429);
    assert_ne!(his.post(&large).status, 429);
    drop(unfinished);
    wait_until("her budget to be free", || hers.post(&large).status != 429);
    admin.ok("server stop --force");
}
