use jiff::Timestamp;
use runyard_proto::{Frequency, Recurrence, Trigger, trigger::Kind};

use crate::trigger::Times;

/// The first `count` times, in UTC, without the year.
fn firings(kind: Kind, start: &str, zone: &str, count: usize) -> Vec<String> {
    let trigger = Trigger {
        kind: Some(kind),
        start_time: start.into(),
        end_time: "2031-01-01".into(),
        time_zone: zone.into(),
    };
    let times = Times::new(&trigger, 0).unwrap();
    let all = std::iter::successors(times.next_after(0), |last| times.next_after(*last));
    all.take(count)
        .map(|time| Timestamp::from_millisecond(time).unwrap().to_string()[5..16].into())
        .collect()
}

fn every(interval: u32, frequency: Frequency) -> Recurrence {
    Recurrence {
        frequency: frequency.into(),
        interval,
        ..Recurrence::default()
    }
}

#[test]
fn a_daily_time_comes_once_on_the_days_when_the_clocks_change() {
    let daily = Recurrence {
        hours: vec![2],
        minutes: vec![30],
        ..every(1, Frequency::Day)
    };
    for (kind, zone) in [
        (Kind::Cron("30 2 * * *".into()), "W. Europe Standard Time"),
        (Kind::Recurrence(daily), "Europe/Berlin"),
    ] {
        let spring = firings(kind.clone(), "2030-03-30", zone, 3);
        assert_eq!(spring[0], "03-30T01:30");
        assert!(spring[1].starts_with("03-31T01:"), "{spring:?}");
        assert_eq!(spring[2], "04-01T00:30");
        assert_eq!(
            firings(kind, "2030-10-26T00:00:00", zone, 3),
            ["10-26T00:30", "10-27T00:30", "10-28T01:30"]
        );
    }
}

#[test]
fn an_hourly_cron_goes_on_through_the_repeated_hour() {
    let hours = firings(
        Kind::Cron("0 * * * *".into()),
        "2030-10-27T01:00:00",
        "Europe/Berlin",
        4,
    );
    assert_eq!(
        hours,
        ["10-26T23:00", "10-27T00:00", "10-27T01:00", "10-27T02:00"]
    );
}

#[test]
fn recurrences_count_their_periods_from_the_start_and_stop_at_the_end() {
    let of = |rule, start, count| firings(Kind::Recurrence(rule), start, "", count);
    assert_eq!(
        of(every(90, Frequency::Minute), "2030-01-01T10:00:00+02:00", 2),
        ["01-01T08:00", "01-01T09:30"]
    );
    let quarters = Recurrence {
        minutes: vec![45, 15],
        ..every(2, Frequency::Hour)
    };
    assert_eq!(
        of(quarters, "2030-01-01T10:20:00", 3),
        ["01-01T10:45", "01-01T12:15", "01-01T12:45"]
    );
    // The first of January 2030 is a Tuesday.
    let fortnightly = Recurrence {
        week_days: vec![1, 5],
        hours: vec![6],
        minutes: vec![0],
        ..every(2, Frequency::Week)
    };
    assert_eq!(
        of(fortnightly, "2030-01-01", 3),
        ["01-04T06:00", "01-14T06:00", "01-18T06:00"]
    );
    assert_eq!(
        of(every(1, Frequency::Month), "2030-01-31T04:00:00", 3),
        ["01-31T04:00", "02-28T04:00", "03-31T04:00"]
    );
    let last_day = Recurrence {
        month_days: vec![-1],
        ..every(6, Frequency::Month)
    };
    assert_eq!(
        of(last_day, "2030-02-01", 9),
        ["02-28T00:00", "08-31T00:00"]
    );
}

#[test]
fn a_step_with_only_a_start_runs_to_the_end_of_its_field() {
    // The first of January 2030 is a Tuesday.
    let of = |cron: &str| firings(Kind::Cron(cron.into()), "2030-01-01", "UTC", 4);
    assert_eq!(
        of("1,5/30 * * * *"),
        ["01-01T00:01", "01-01T00:05", "01-01T00:35", "01-01T01:01"]
    );
    for days in ["1/2", "MON/2"] {
        assert_eq!(
            of(&format!("0 9 * * {days}")),
            ["01-02T09:00", "01-04T09:00", "01-07T09:00", "01-09T09:00"]
        );
    }
}

#[test]
fn a_wrong_cron_expression_names_its_field() {
    for (cron, cause) in [
        ("61 2 1 6 *", "its minute is `61`; use 0 to 59"),
        ("0 2 1 JUNE *", "its month is `JUNE`; use 1 to 12"),
        ("0 2 * * 1-9", "its day of the week is `1-9`; use 0 to 7"),
        ("0 */0 * * *", "its hour is `*/0`; use 0 to 23"),
        ("/10 * * * *", "steps of 1 or more (`*/2`)"),
        ("60/5 * * * *", "its minute is `60/5`"),
    ] {
        let trigger = Trigger {
            kind: Some(Kind::Cron(cron.into())),
            ..Default::default()
        };
        let (_, message) = Times::new(&trigger, 0).err().unwrap();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_date_that_never_comes_gives_no_time_and_a_fault_names_its_key() {
    assert!(firings(Kind::Cron("0 0 30 2 *".into()), "2030-01-01", "UTC", 1).is_empty());
    let fault = |cron: &str, start: &str, zone: &str| {
        let trigger = Trigger {
            kind: Some(Kind::Cron(cron.into())),
            start_time: start.into(),
            time_zone: zone.into(),
            ..Default::default()
        };
        Times::new(&trigger, 0).err().map(|(key, _)| key)
    };
    assert_eq!(fault("61 * * * *", "", ""), Some("expression"));
    assert_eq!(fault("1 * * * *", "tomorrow", ""), Some("start_time"));
    assert_eq!(
        fault("1 * * * *", "2030-01-01 04:00:00", "Mars"),
        Some("time_zone")
    );
    assert_eq!(
        fault(
            "1 * * * MON-FRI",
            "2030-01-01 04:00:00",
            "Pacific Standard Time"
        ),
        None
    );
}
