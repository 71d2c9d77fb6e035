use runyard_planner::RunId;
use runyard_proto::{AppendLogResponse, LogStream};

use super::{Fixture, on_every_backend};
use crate::{LogKey, logs::Logs};

on_every_backend!(
    overlaps_are_trimmed_gaps_are_refused_and_only_flushed_bytes_are_stored,
    rows_blobs_and_the_tail_read_as_one_log
);

async fn read_whole(logs: &Logs, key: LogKey) -> Vec<u8> {
    let mut all = Vec::new();
    loop {
        let data = logs.read(key, all.len() as u64).await.unwrap();
        if data.is_empty() {
            return all;
        }
        all.extend_from_slice(&data);
    }
}

async fn overlaps_are_trimmed_gaps_are_refused_and_only_flushed_bytes_are_stored(
    mut fixture: Fixture,
) {
    let key = LogKey::new(
        RunId(fixture.attempt("run").await.run),
        1,
        0,
        LogStream::User,
    );
    let open = || Logs::new(fixture.store.clone(), fixture.blobs.clone());
    let at = |received, stored| AppendLogResponse { received, stored };
    let logs = open();
    assert_eq!(logs.append(key, 0, b"a\0c", true).await.unwrap(), at(3, 3));
    assert_eq!(
        logs.append(key, 1, b"\0cde", false).await.unwrap(),
        at(5, 3)
    );
    assert_eq!(logs.append(key, 9, b"zzz", false).await.unwrap(), at(5, 3));
    assert_eq!(read_whole(&logs, key).await, b"a\0cde");

    let restarted = open();
    assert_eq!(
        restarted.append(key, 5, b"f", true).await.unwrap(),
        at(3, 3)
    );
    assert_eq!(
        restarted.append(key, 3, b"def", true).await.unwrap(),
        at(6, 6)
    );
    // A write that seemed to fail may land after its repetition.
    logs.close(key).await.unwrap();
    assert_eq!(read_whole(&open(), key).await, b"a\0cdef");
}

async fn rows_blobs_and_the_tail_read_as_one_log(mut fixture: Fixture) {
    let key = LogKey::new(
        RunId(fixture.attempt("run").await.run),
        1,
        0,
        LogStream::User,
    );
    let logs = Logs::new(fixture.store.clone(), fixture.blobs.clone());
    let text: String = (0..300_000).map(|line| format!("{line:07}\n")).collect();
    let cuts = [0, 10, 30, 2_000_001, 2_000_100, 2_399_990, text.len()];
    for cut in cuts.windows(2) {
        let data = &text.as_bytes()[cut[0]..cut[1]];
        let flush = cut[1] < text.len();
        logs.append(key, cut[0] as u64, data, flush).await.unwrap();
    }
    assert!(read_whole(&logs, key).await == text.as_bytes());
    for (lines, start) in [(0, 2_400_000), (1, 2_399_992), (299_999, 8), (1_000_000, 0)] {
        assert_eq!(
            logs.start_of_last_lines(key, text.len() as u64, lines)
                .await
                .unwrap(),
            start
        );
    }
}
