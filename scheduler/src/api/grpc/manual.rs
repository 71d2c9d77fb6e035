//! The methods in docs/grpc.md, from the protocol's files and the rules.
//! `UPDATE_EXPECT=1 cargo test` writes them anew.

use prost_reflect::{FileDescriptor, MethodDescriptor};

use super::rules::{self, Need};
use crate::reflect::API;

const HEADING: &str = "\n## Methods\n";

fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let locations = &file
        .file_descriptor_proto()
        .source_code_info
        .as_ref()
        .unwrap()
        .location;
    let text = locations
        .iter()
        .find(|location| location.path == path)
        .unwrap()
        .leading_comments();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn row(method: &MethodDescriptor) -> String {
    let name = format!("{}/{}", method.parent_service().name(), method.name());
    let (need, _) = rules::of(&name).unwrap();
    let caller = match need {
        Need::AnyToken => "any token".into(),
        Need::AnyUser => "any user".into(),
        Need::In(role, _) => format!("{role:?}").to_lowercase(),
        Need::ServerAdmin => "server admin".into(),
        Need::Blobs(role) => format!("{role:?} in some workspace, or agent").to_lowercase(),
        Need::Agent => "agent".into(),
        Need::JoinToken => "join token".into(),
    };
    let side = |is_stream, name: &str| format!("{}{name}", if is_stream { "stream " } else { "" });
    let request = side(method.is_client_streaming(), method.input().name());
    let answer = side(method.is_server_streaming(), method.output().name());
    let note = comment(&method.parent_file(), method.path());
    format!(
        "| `{}` | {request} → {answer} | {caller} | {note} |\n",
        method.name()
    )
}

#[test]
fn the_reference_has_every_method() {
    let page = expect_test::expect_file!["../../../../docs/grpc.md"];
    let mut text = page.data().split_once(HEADING).unwrap().0.to_owned() + HEADING;
    for service in API.services() {
        let name = service.name();
        let file = service.parent_file();
        text += &format!(
            "\n### [{name}](../proto/{})\n\n{}\n\n",
            file.name(),
            comment(&file, service.path())
        );
        text += "| Method | Messages | Caller | Notes |\n|---|---|---|---|\n";
        text.extend(service.methods().map(|method| row(&method)));
    }
    page.assert_eq(&text);
}
