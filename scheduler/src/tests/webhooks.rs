//! The webhook dispatcher.

use axum::http::{HeaderMap, StatusCode};
use ring::hmac;
use runyard_proto::Webhook;
use serde_json::Value;
use tokio::{net::TcpListener, sync::oneshot};

use super::*;
use crate::{
    controllers::webhooks::Dispatcher,
    services::webhooks::{WebhookTarget, associated_data},
};

const JOB: &str = "command: 'true'\nenvironment: host\ncompute: pool";
const SIGNING_KEY: &str = "the test's key";

/// A request that a webhook has got, and that waits for the test's answer.
struct Post {
    headers: HeaderMap,
    body: String,
    reply: oneshot::Sender<StatusCode>,
}

impl Post {
    /// Returns the event.
    fn answer(self, status: StatusCode) -> Value {
        self.reply.send(status).unwrap();
        serde_json::from_str(&self.body).unwrap()
    }
}

/// The other end of a webhook.
struct Receiver(mpsc::UnboundedReceiver<Post>);

impl Receiver {
    async fn next(&mut self) -> Post {
        wait_for("an event", async || self.0.try_recv().ok()).await
    }
}

fn start_dispatcher(fixture: &Fixture) {
    let core = &fixture.core;
    let dispatcher = Dispatcher {
        term: core.term.clone(),
        store: core.store.clone(),
        keyring: core.keyring.clone(),
        notifications: core.notifications.clone(),
    };
    core.term.spawn(Arc::new(dispatcher).run());
}

async fn add_webhook(fixture: &Fixture, name: &str) -> Receiver {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let (sender, posts) = mpsc::unbounded_channel();
    let receive = move |headers: HeaderMap, body: String| async move {
        let (reply, status) = oneshot::channel();
        let _ = sender.send(Post {
            headers,
            body,
            reply,
        });
        status.await.unwrap_or(StatusCode::GONE)
    };
    let routes = axum::Router::new().route("/", axum::routing::post(receive));
    tokio::spawn(axum::serve(listener, routes).into_future());

    let Core { keyring, store, .. } = &fixture.core;
    let target = WebhookTarget {
        url,
        signing_key: SIGNING_KEY.into(),
    };
    let target = serde_json::to_vec(&target).unwrap();
    let sealed = keyring
        .seal(&associated_data(DEFAULT_WORKSPACE, name), &target)
        .await
        .unwrap();
    let webhook = Webhook {
        name: name.into(),
        events: vec!["run.ended".into()],
        ..Webhook::default()
    };
    store
        .put_webhook(DEFAULT_WORKSPACE, &webhook, &sealed)
        .await
        .unwrap();
    Receiver(posts)
}

async fn end_a_run(fixture: &Fixture, name: &str) {
    let run = fixture
        .submit(&format!("name: {name}\n{JOB}"))
        .await
        .unwrap();
    fixture
        .core
        .planner
        .apply(Input::Cancel(run))
        .await
        .unwrap();
}

/// Waits until so many events wait for the webhook, with this error.
async fn wait_for_backlog(fixture: &Fixture, webhook: &str, count: i64, error: &str) {
    let store = &fixture.core.store;
    wait_for("a backlog", async || {
        let backlog = store.backlog(DEFAULT_WORKSPACE, webhook).await.unwrap();
        (backlog == (count, error.into())).then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_end_of_a_run_is_posted_with_a_signature() {
    let (fixture, _) = Fixture::new().await;
    let mut receiver = add_webhook(&fixture, "chat").await;
    start_dispatcher(&fixture);
    end_a_run(&fixture, "train").await;

    let post = receiver.next().await;
    let key = hmac::Key::new(hmac::HMAC_SHA256, SIGNING_KEY.as_bytes());
    let tag = hmac::sign(&key, post.body.as_bytes());
    let digits: String = tag
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    assert_eq!(
        post.headers["runyard-signature"],
        format!("sha256={digits}")
    );

    let event = post.answer(StatusCode::NO_CONTENT);
    assert_eq!(event["event"], "run.ended");
    assert_eq!(event["run"]["name"], "train");
    wait_for_backlog(&fixture, "chat", 0, "").await;
}

#[tokio::test]
async fn an_event_is_sent_again_after_an_error() {
    let (fixture, _) = Fixture::new().await;
    let mut receiver = add_webhook(&fixture, "chat").await;
    end_a_run(&fixture, "train").await;
    start_dispatcher(&fixture);

    let first = receiver
        .next()
        .await
        .answer(StatusCode::INTERNAL_SERVER_ERROR);
    let repeated = receiver.next().await;
    wait_for_backlog(&fixture, "chat", 1, "it answered 500 Internal Server Error").await;
    assert_eq!(repeated.answer(StatusCode::OK), first);
    wait_for_backlog(&fixture, "chat", 0, "").await;
}

#[tokio::test]
async fn a_webhook_that_does_not_answer_delays_no_other() {
    let (fixture, _) = Fixture::new().await;
    let mut slow = add_webhook(&fixture, "slow").await;
    let mut quick = add_webhook(&fixture, "quick").await;
    start_dispatcher(&fixture);

    end_a_run(&fixture, "first").await;
    let _unanswered = slow.next().await;
    quick.next().await.answer(StatusCode::OK);
    end_a_run(&fixture, "second").await;
    let event = quick.next().await.answer(StatusCode::OK);
    assert_eq!(event["run"]["name"], "second");

    // With no error, since the first request has not timed out yet.
    let backlog = fixture.core.store.backlog(DEFAULT_WORKSPACE, "slow").await;
    assert_eq!(backlog.unwrap(), (2, String::new()));
}
