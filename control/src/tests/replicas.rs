use runyard_proto::OnlineSettings;

use crate::replicas::{Replica, Scaler, Step, next_step};

const OLD: Replica = Replica {
    is_current: false,
    is_running: true,
    is_ready: true,
    is_crowded_out: false,
};
const READY: Replica = Replica {
    is_current: true,
    ..OLD
};
const WAITING: Replica = Replica {
    is_current: true,
    is_running: false,
    is_ready: false,
    is_crowded_out: true,
};

/// Returns the fewest that were ready and the most that there were, or `None` if it got stuck.
fn roll(wanted: usize, room: usize) -> Option<(usize, usize)> {
    let mut replicas = vec![OLD; wanted];
    let mut fewest = wanted;
    let mut most = wanted;
    for _ in 0..200 {
        let Step { start, mut retire } = next_step(wanted, &replicas, false);
        retire.sort();
        for at in retire.into_iter().rev() {
            replicas.remove(at);
        }
        replicas.extend(vec![WAITING; start]);
        let ready = replicas.iter().filter(|replica| replica.is_ready).count();
        fewest = fewest.min(ready);
        most = most.max(replicas.len());

        let waiting = replicas
            .iter_mut()
            .filter(|replica| !replica.is_ready)
            .take(room - ready);
        for (place, replica) in waiting.enumerate() {
            *replica = if place == 0 {
                READY
            } else {
                Replica {
                    is_crowded_out: false,
                    ..WAITING
                }
            };
        }
        if replicas.len() == wanted
            && replicas
                .iter()
                .all(|replica| replica.is_current && replica.is_ready)
        {
            return Some((fewest, most));
        }
    }
    None
}

#[test]
fn an_update_keeps_every_replicas_place_filled_and_adds_at_most_a_quarter() {
    for wanted in 1..=12 {
        assert_eq!(
            roll(wanted, 100),
            Some((wanted, wanted + wanted.div_ceil(4)))
        );
    }
}

#[test]
fn on_a_full_compute_it_goes_one_short_but_never_takes_the_last() {
    assert_eq!(
        [2, 3].map(|wanted| roll(wanted, wanted).map(|(fewest, _)| fewest)),
        [Some(1), Some(2)]
    );
    assert_eq!(roll(1, 1), None);
}

#[test]
fn those_that_do_not_answer_go_first() {
    assert_eq!(
        next_step(1, &[WAITING, READY], false),
        Step {
            start: 0,
            retire: vec![0]
        }
    );
    let silent = Replica {
        is_ready: false,
        ..OLD
    };
    assert_eq!(
        next_step(1, &[silent, WAITING], false),
        Step {
            start: 0,
            retire: vec![0]
        }
    );
    assert_eq!(
        next_step(0, &[OLD, READY], false),
        Step {
            start: 0,
            retire: vec![1, 0]
        }
    );
}

#[test]
fn it_scales_up_at_once_and_down_after_the_delay() {
    let settings = OnlineSettings {
        max_instances: 5,
        max_concurrent_requests: 2,
        target_utilization_percent: 50,
        scale_down_seconds: 10,
        ..OnlineSettings::default()
    };
    let mut scaler = Scaler::default();
    let loads = [
        (0, 0.01),
        (1, 2.5),
        (2, 40.0),
        (8, 1.5),
        (11, 0.0),
        (12, 0.0),
        (18, 0.0),
    ];
    let counts = loads.map(|(second, load)| {
        scaler.observe(&settings, second * 1000, load);
        scaler.wanted(&settings)
    });
    assert_eq!(counts, [1, 3, 5, 5, 5, 2, 0]);
}
