use runyard_proto::{RunStatus::*, early_termination::Policy, job_spec::Type, *};

use crate::{Child, Decision, ParentState, batches::Tally, decide};

fn child(key: impl ToString, status: RunStatus, reports: &[f64]) -> Child {
    let key = key.to_string();
    Child {
        name: format!("p_{key}"),
        ended_at: key.parse().unwrap_or(0),
        key,
        status,
        reason: "Why.".into(),
        reports: reports.into(),
    }
}

fn decided(job: Type, now: i64, children: &[Child]) -> Decision {
    let job = JobSpec {
        r#type: Some(job),
        ..Default::default()
    };
    let parent = ParentState {
        now,
        children,
        ..Default::default()
    };
    decide(&job, parent)
}

fn sweep(max_total: u32, minimize: bool) -> SweepJob {
    let limits = Some(TrialLimits {
        max_total,
        max_concurrent: 3,
        timeout_seconds: 100,
    });
    SweepJob {
        limits,
        objective: Some(Objective {
            primary_metric: "m".into(),
            minimize,
        }),
        ..Default::default()
    }
}

/// The keys of the trials that the policy stops, joined into one string.
fn stopped(
    policy: Policy,
    minimize: bool,
    (evaluation_interval, delay_evaluation): (u32, u32),
    histories: &[&[f64]],
) -> String {
    let early_termination = Some(EarlyTermination {
        evaluation_interval,
        delay_evaluation,
        policy: Some(policy),
    });
    let trials: Vec<_> = histories
        .iter()
        .enumerate()
        .map(|(number, history)| child(number, Running, history))
        .collect();
    let job = SweepJob {
        early_termination,
        ..sweep(9, minimize)
    };
    let decision = decided(Type::Sweep(job), 0, &trials);
    decision.stop.into_iter().map(|(key, _)| key).collect()
}

#[test]
fn a_bandit_compares_the_best_so_far_at_the_same_interval() {
    // Azure's own example: with 0.8 in the lead and a factor of 0.2, the bar is 0.667.
    assert_eq!(
        stopped(
            Policy::SlackFactor(0.2),
            false,
            (1, 0),
            &[&[0.8], &[0.67], &[0.66], &[f64::NAN]]
        ),
        "23"
    );
    assert_eq!(
        stopped(
            Policy::SlackFactor(0.2),
            true,
            (0, 0),
            &[&[1.0], &[1.19], &[1.21]]
        ),
        "2"
    );
    assert_eq!(
        stopped(
            Policy::SlackFactor(0.25),
            false,
            (1, 0),
            &[&[-1.0], &[-1.1], &[-1.3]]
        ),
        "2"
    );
    assert_eq!(
        stopped(
            Policy::SlackAmount(0.1),
            false,
            (1, 0),
            &[&[0.1, 0.9], &[0.1], &[0.85, 0.0], &[0.1, 0.7]]
        ),
        "13"
    );
    assert_eq!(
        stopped(
            Policy::SlackAmount(0.1),
            false,
            (1, 0),
            &[&[0.1, 0.9], &[0.1]]
        ),
        ""
    );
}

#[test]
fn a_policy_waits_for_its_delay_and_its_interval() {
    let histories: &[&[f64]] = &[&[9.0; 4], &[0.0; 4], &[0.0; 3], &[0.0]];
    assert_eq!(
        stopped(Policy::SlackAmount(1.0), false, (2, 0), histories),
        "12"
    );
    assert_eq!(
        stopped(Policy::SlackAmount(1.0), false, (2, 3), histories),
        "1"
    );
}

#[test]
fn the_median_is_of_running_means_and_truncation_takes_the_worst_at_the_interval() {
    assert_eq!(
        stopped(
            Policy::Median(true),
            false,
            (1, 0),
            &[&[4.0, 6.0], &[0.0, 4.0], &[3.0, 3.0], &[1.0, 2.0]]
        ),
        "3"
    );
    assert_eq!(
        stopped(Policy::Median(true), false, (1, 0), &[&[0.1; 3], &[0.1; 3]]),
        ""
    );
    let histories: &[&[f64]] = &[
        &[0.0, 5.0],
        &[9.0, 1.0],
        &[0.0, 3.0],
        &[0.0, 2.0],
        &[0.0, 4.0],
    ];
    assert_eq!(
        stopped(Policy::TruncationPercentage(40), false, (1, 0), histories),
        "13"
    );
    assert_eq!(
        stopped(Policy::TruncationPercentage(20), true, (1, 0), histories),
        "0"
    );
    assert_eq!(
        stopped(Policy::TruncationPercentage(99), false, (1, 0), &[&[1.0]]),
        ""
    );
}

#[test]
fn a_sweep_keeps_to_its_limits_and_its_best_is_the_completed_trial_with_the_best_last_report() {
    let trials = [
        child(0, Completed, &[9.0, 1.0]),
        child(1, Failed, &[7.0]),
        child(2, Completed, &[2.0]),
        child(3, Running, &[8.0]),
    ];
    assert_eq!(
        decided(Type::Sweep(sweep(9, false)), 0, &trials).start,
        ["4", "5"]
    );
    let late = decided(Type::Sweep(sweep(9, false)), 100_000, &trials);
    assert!(late.start.is_empty());
    assert!(late.verdict.is_none());
    let (key, reason) = &late.stop[0];
    assert_eq!(key, "3");
    assert!(reason.contains("time limit"));

    let ended = [&trials[..3], &[child(3, Canceled, &[8.0])]].concat();
    let decision = decided(Type::Sweep(sweep(4, false)), 0, &ended);
    let verdict = decision.verdict.unwrap();
    assert_eq!(verdict.status, Completed);
    assert_eq!(
        verdict.reason,
        "Trials: 2 completed, 1 stopped, 1 failed. The best is p_2, with m 2."
    );

    let broken: Vec<_> = (0..10).map(|number| child(number, Failed, &[])).collect();
    let after_ten = decided(Type::Sweep(sweep(1000, false)), 0, &broken);
    assert_eq!(after_ten.verdict.unwrap().status, Failed);
    let after_nine = decided(Type::Sweep(sweep(1000, false)), 0, &broken[..9]);
    assert_eq!(after_nine.start.len(), 3);
}

#[test]
fn automl_stops_searching_at_its_exit_score_its_time_limit_or_when_nothing_improves() {
    let SweepJob {
        limits, objective, ..
    } = sweep(99, true);
    let job = |exit_score| {
        Type::Automl(AutoMlJob {
            limits,
            objective: objective.clone(),
            exit_score,
            early_termination: true,
            ..Default::default()
        })
    };
    let with = |trials: &[Child]| [&[child("prepare", Completed, &[])], trials].concat();
    assert_eq!(decided(job(None), 0, &[]).start, ["prepare"]);
    let children = with(&[
        child(0, Completed, &[0.2]),
        child(1, Running, &[]),
        child(2, Queued, &[]),
    ]);
    assert_eq!(decided(job(Some(0.1)), 0, &children).start, ["3"]);
    assert_eq!(decided(job(Some(0.2)), 0, &children).stop.len(), 2);
    let late = decided(job(None), 100_000, &children);
    assert_eq!(late.start.len(), 0);
    assert_eq!(late.stop.len(), 1);
    assert_eq!(late.stop[0].0, "2");

    let flat: Vec<_> = (0..21)
        .map(|number| child(number, Completed, &[0.2]))
        .collect();
    assert_eq!(decided(job(None), 0, &with(&flat[..20])).start.len(), 3);
    assert_eq!(decided(job(None), 0, &with(&flat)).start, ["finish"]);
}

#[test]
fn a_parallel_step_fails_above_a_threshold_and_not_at_it() {
    let workers = [child(0, Completed, &[])];
    let tally = Tally {
        total: 10,
        succeeded: 8,
        failed: 2,
        failed_items: 6,
        ..Default::default()
    };
    let parent = ParentState {
        children: &workers,
        batches: Some(&tally),
        ..Default::default()
    };
    let fails = |parallel| {
        let job = JobSpec {
            r#type: Some(Type::Parallel(parallel)),
            ..Default::default()
        };
        decide(&job, parent).verdict.is_some()
    };
    assert!(!fails(ParallelJob {
        error_threshold: Some(6),
        mini_batch_error_threshold: Some(2),
        allowed_failed_percent: Some(20.0),
        ..Default::default()
    }));
    assert!(fails(ParallelJob {
        error_threshold: Some(5),
        ..Default::default()
    }));
    assert!(fails(ParallelJob {
        mini_batch_error_threshold: Some(1),
        ..Default::default()
    }));
    assert!(fails(ParallelJob {
        allowed_failed_percent: Some(19.0),
        ..Default::default()
    }));
}
