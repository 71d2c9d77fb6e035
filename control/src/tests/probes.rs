use std::time::Duration;

use runyard_proto::{OnlineSettings, Probe};

use super::at;
use crate::probes::{Drain, LiveRun, Probes, ReplicaState};

/// It may fail for 30 seconds, or for 35 at the start.
const PROBE: Probe = Probe {
    initial_delay_seconds: 5,
    period_seconds: 10,
    timeout_seconds: 2,
    success_threshold: 2,
    failure_threshold: 3,
};
const EAGER: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_secs(10);

/// Its address is the number of its attempt.
struct Replica {
    state: ReplicaState<u32, ()>,
    probes: Probes,
}

fn run_at(address: Option<u32>) -> LiveRun<u32> {
    LiveRun {
        address,
        is_told_to_stop: false,
        is_crowded_out: false,
        reason: "The planner's reason.".into(),
    }
}

fn answer(is_ok: bool) -> Result<(), String> {
    if is_ok { Ok(()) } else { Err("refused".into()) }
}

impl Replica {
    fn running() -> Self {
        let mut state = ReplicaState::new(at(0), true);
        state.update_from(at(0), &mut run_at(Some(1)));
        Self {
            state,
            probes: Probes::new(at(0), PROBE, PROBE),
        }
    }

    fn ready() -> Self {
        let mut replica = Self::running();
        replica.readiness(0, true).unwrap();
        replica.readiness(0, true).unwrap();
        replica
    }

    fn liveness(&mut self, seconds: u64, is_ok: bool) -> Result<(), String> {
        self.probes
            .record_liveness(at(seconds), answer(is_ok), PROBE)
    }

    fn readiness(&mut self, seconds: u64, is_ok: bool) -> Result<(), String> {
        self.probes
            .record_readiness(at(seconds), answer(is_ok), PROBE, &mut self.state)
    }

    fn pause(&self, seconds: u64) -> Duration {
        let liveness = Probe {
            period_seconds: 20,
            ..PROBE
        };
        self.probes
            .time_to_next_probe(at(seconds), liveness, PROBE, &self.state)
    }
}

#[test]
fn quick_failures_of_liveness_kill_only_once_the_time_is_up() {
    let mut replica = Replica::running();
    for seconds in 0..=35 {
        replica.liveness(seconds, false).unwrap();
    }
    let death = replica.liveness(36, false).unwrap_err();
    assert_eq!(death, "Its liveness probe failed: refused.");
}

#[test]
fn slow_failures_of_liveness_kill_only_at_the_threshold_in_a_row() {
    let mut replica = Replica::running();
    replica.liveness(100, false).unwrap();
    replica.liveness(200, false).unwrap();
    replica.liveness(300, true).unwrap();
    replica.liveness(400, false).unwrap();
    replica.liveness(500, false).unwrap();
    replica.liveness(600, false).unwrap_err();
}

#[test]
fn a_success_of_liveness_renews_the_time_without_the_initial_delay() {
    let mut replica = Replica::running();
    replica.liveness(100, true).unwrap();
    for seconds in 101..=130 {
        replica.liveness(seconds, false).unwrap();
    }
    replica.liveness(131, false).unwrap_err();
}

#[test]
fn readiness_takes_its_successes_in_a_row() {
    let mut replica = Replica::running();
    replica.readiness(1, true).unwrap();
    replica.readiness(2, false).unwrap();
    replica.readiness(3, true).unwrap();
    assert!(!replica.state.takes_requests());
    assert_eq!(replica.state.reason, "It is not ready: refused.");

    replica.readiness(4, true).unwrap();
    assert!(replica.state.takes_requests());
    assert_eq!(replica.state.reason, "");
}

#[test]
fn a_replica_that_is_not_ready_in_time_is_dead() {
    let mut replica = Replica::running();
    replica.readiness(35, false).unwrap();
    let death = replica.readiness(36, false).unwrap_err();
    assert_eq!(death, "It never became ready: refused.");
}

#[test]
fn a_ready_replica_may_fail_for_a_while_and_then_only_loses_its_requests() {
    let mut replica = Replica::ready();
    replica.state.idle.push(());
    replica.readiness(30, false).unwrap();
    // One success is enough for a replica that is still ready.
    replica.readiness(30, true).unwrap();
    replica.readiness(60, false).unwrap();
    assert!(replica.state.is_ready);
    assert_eq!(replica.state.idle.len(), 1);

    replica.readiness(61, false).unwrap();
    assert!(!replica.state.is_ready);
    assert!(replica.state.idle.is_empty());
}

#[test]
fn silence_counts_from_the_loss_of_readiness_and_ends_with_its_return() {
    let mut replica = Replica::ready();
    replica.state.set_unready(at(10), String::new());
    replica.readiness(20, false).unwrap();
    assert!(!replica.state.has_gone_silent(at(40)));
    assert!(replica.state.has_gone_silent(at(41)));

    replica.readiness(50, true).unwrap();
    replica.readiness(60, true).unwrap();
    assert!(!replica.state.has_gone_silent(at(100)));
}

#[test]
fn a_replica_that_is_slow_to_start_is_not_silent() {
    let mut replica = Replica::running();
    replica.readiness(1, false).unwrap();
    assert!(!replica.state.has_gone_silent(at(100)));
}

#[test]
fn probes_are_eager_only_while_a_first_answer_may_be_near() {
    let mut replica = Replica::running();
    assert_eq!(replica.pause(0), EAGER);
    replica.readiness(0, true).unwrap();
    assert_eq!(replica.pause(0), PERIOD);
    replica.readiness(10, true).unwrap();
    replica.readiness(20, false).unwrap();
    assert_eq!(replica.pause(20), PERIOD);

    replica.readiness(50, false).unwrap();
    assert_eq!(replica.pause(80), EAGER);
    assert_eq!(replica.pause(81), PERIOD);
}

#[test]
fn a_new_attempt_has_to_become_ready_again() {
    let mut state = Replica::ready().state;
    state.update_from(at(1), &mut run_at(Some(1)));
    assert!(state.is_ready);
    assert_eq!(state.reason, "");

    state.update_from(at(2), &mut run_at(Some(2)));
    assert!(!state.is_ready);
    assert_eq!(state.reason, "The planner's reason.");
    assert!(!state.has_gone_silent(at(100)));
}

#[test]
fn a_replica_that_is_told_to_stop_takes_no_requests_again() {
    let mut state = Replica::ready().state;
    let mut stopping = LiveRun {
        is_told_to_stop: true,
        ..run_at(Some(1))
    };
    state.update_from(at(1), &mut stopping);
    state.update_from(at(2), &mut run_at(Some(1)));
    assert!(state.is_ready);
    assert!(!state.takes_requests());
}

#[test]
fn a_replica_is_unknown_until_it_answers_or_is_seen_queued_or_has_had_its_time() {
    let mut state = Replica::running().state;
    assert!(state.is_unknown(at(29)));
    assert!(!state.is_unknown(at(30)));
    assert!(!Replica::ready().state.is_unknown(at(0)));

    state.update_from(at(0), &mut run_at(None));
    assert!(!state.is_unknown(at(0)));
}

#[test]
fn a_drain_lasts_until_the_requests_have_ended_or_timed_out() {
    let settings = OnlineSettings {
        request_timeout_milliseconds: 5000,
        ..OnlineSettings::default()
    };
    let mut drain = Drain::default();
    assert!(drain.is_over(at(0), 0, &settings));
    assert!(!drain.is_over(at(100), 2, &settings));
    assert!(!drain.is_over(at(165), 1, &settings));
    assert!(drain.is_over(at(165), 0, &settings));
    assert!(drain.is_over(at(166), 1, &settings));
}
