//! Calls as the web page makes them.

use serde_json::Value;

use super::TestHome;

impl TestHome {
    /// The first reply. `method` is as in `Runs/GetRun`.
    #[track_caller]
    pub fn page_call(&self, method: &str, request: &Value) -> Value {
        let path = format!("/ui/call/{method}");
        let token = self.read("home/token");
        let (status, lines) = self.http(token.trim(), "POST", &path, &request.to_string());
        assert_eq!(status, 200, "{lines}");
        serde_json::from_str::<Value>(lines.lines().next().unwrap()).unwrap()["reply"].take()
    }

    /// The display names of the runs that a search finds.
    #[track_caller]
    pub fn searched(&self, request: &Value) -> Vec<String> {
        let found = self.page_call("Views/SearchRuns", request);
        let name = |row: &Value| {
            row["run"]["job"]["display_name"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        found["rows"].as_array().unwrap().iter().map(name).collect()
    }
}
