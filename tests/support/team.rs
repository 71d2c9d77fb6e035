//! The other users of a `TestHome`'s scheduler.

use std::{
    io::Write,
    os::unix::fs::PermissionsExt,
    process::{Command, Output, Stdio},
};

use runyard_client::{Connection, Target};

use super::{TestHome, text};

/// Two workspaces: ana and cat are members of `vision`, vic is its viewer, and ben is a member of `speech`.
pub struct Team {
    pub ana: TestHome,
    pub cat: TestHome,
    pub vic: TestHome,
    pub ben: TestHome,
    pub admin: TestHome,
}

impl Team {
    pub fn new() -> Self {
        Self::of(TestHome::new())
    }

    pub fn of(admin: TestHome) -> Self {
        admin.ok("workspace create -n vision");
        admin.ok("workspace create -n speech");
        let user = |name, role, workspace| {
            admin
                .user(name, &format!("--role {role} -w {workspace}"))
                .with_variable("RUNYARD_WORKSPACE", workspace)
        };
        Self {
            ana: user("ana", "member", "vision"),
            cat: user("cat", "member", "vision"),
            vic: user("vic", "viewer", "vision"),
            ben: user("ben", "member", "speech"),
            admin,
        }
    }
}

impl TestHome {
    /// Another bare token of whoever is logged in.
    pub fn new_token(&self) -> String {
        self.ok("token create --query token -o tsv").trim().into()
    }

    /// The result must be called within a runtime.
    pub fn connection_with(&self, token: &str) -> impl Fn() -> Connection + use<> {
        let target = Target {
            addresses: vec![format!("http://{}", self.read("home/listen"))],
            ..Target::default()
        };
        let token = token.to_owned();
        move || Connection::new(&target, &token).unwrap()
    }

    /// The standard error of a job that must not be accepted.
    #[track_caller]
    pub fn refused_job(&self, command: &str, rest: &str) -> String {
        let output = self.output(&format!("job create -f {}", self.job(command, rest)));
        assert!(!output.status.success(), "{}", text(&output.stdout));
        text(&output.stderr)
    }

    /// Adds a user, and returns their bare token.
    pub fn token_of(&self, name: &str, flags: &str) -> String {
        self.ok(&format!("user create -n {name} {flags}"));
        self.ok(&format!("token create --user {name} --query token -o tsv"))
            .trim()
            .into()
    }

    /// Adds a user, and returns a home of theirs that is logged in.
    pub fn user(&self, name: &str, flags: &str) -> TestHome {
        self.ok(&format!("user create -n {name} {flags}"));
        let own = TestHome::new();
        let login = self.ok(&format!("token create --user {name} --query login -o tsv"));
        own.piped("login", &login);
        own
    }

    pub fn try_piped(&self, arguments: &str, input: &str) -> Output {
        let mut child = self
            .command(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        child.wait_with_output().unwrap()
    }

    #[track_caller]
    pub fn piped(&self, arguments: &str, input: &str) {
        let output = self.try_piped(arguments, input);
        assert!(output.status.success(), "{}", text(&output.stderr));
    }

    pub fn write_program(&self, relative: &str, script: &str) {
        let source = format!("{relative}.text");
        self.write(&source, format!("#!/bin/bash\n{script}"));
        super::components::copy_program(self.path(&source), self.path(relative));
        std::fs::set_permissions(self.path(relative), std::fs::Permissions::from_mode(0o755))
            .unwrap();
    }

    /// Its commands and its scheduler find the programs in its `bin` first.
    pub fn with_own_programs(self) -> Self {
        let path = format!(
            "{}:{}",
            self.path("bin").display(),
            std::env::var("PATH").unwrap()
        );
        self.with_variable("PATH", path)
    }

    /// The status and the body of a plain HTTP request to the scheduler.
    pub fn http(&self, token: &str, method: &str, path: &str, body: &str) -> (u16, String) {
        let url = format!("http://{}{path}", self.read("home/listen"));
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-w", "%{http_code}", &url]);
        if method == "HEAD" {
            curl.arg("-I");
        } else {
            curl.args(["-X", method]);
        }
        if !token.is_empty() {
            curl.arg(format!("-Hauthorization: Bearer {token}"));
        }
        if !body.is_empty() {
            curl.arg(format!("-d{body}"));
        }

        let mut response = super::stdout(&mut curl);
        let status = response.split_off(response.len() - 3);
        (status.parse().unwrap(), response)
    }

    /// The files below a folder that hold the text.
    pub fn files_with(&self, folder: &str, part: &str) -> String {
        let found = Command::new("grep")
            .args(["-rlaF", "-D", "skip", "--", part])
            .arg(self.path(folder))
            .output()
            .unwrap();
        text(&found.stdout)
    }
}
