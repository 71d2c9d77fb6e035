//! Cron expressions, in zones whose clocks change.

use arbitrary::{Result, Unstructured};
use jiff::{Timestamp, tz::TimeZone};
use runyard_control::trigger::Times;
use runyard_proto::{Trigger, trigger::Kind};

use crate::random_text;

const SYNTAX: &str = "*¦*¦*¦0¦1¦2¦7¦30¦31¦59¦-¦,¦/¦L¦W¦#¦?¦+¦MON¦FEB";
const MINUTE: i64 = 60_000;

/// Each zone with a day on which its clocks change. Lord Howe's move by half an hour, and Santiago's at midnight.
const ZONES: [(&str, &str); 7] = [
    ("UTC", "2030-12-31"),
    ("Europe/Berlin", "2030-03-31"),
    ("Europe/Berlin", "2030-10-27"),
    ("Australia/Lord_Howe", "2030-04-07"),
    ("Australia/Lord_Howe", "2030-10-06"),
    ("America/Santiago", "2030-04-07"),
    ("America/Santiago", "2030-09-08"),
];

fn times(expression: &str, zone: &str) -> Option<Times> {
    let trigger = Trigger {
        kind: Some(Kind::Cron(expression.into())),
        time_zone: zone.into(),
        ..Trigger::default()
    };
    Times::new(&trigger, 0).ok()
}

/// A field as written, and the numbers that it stands for.
fn field(random: &mut Unstructured, last: i8) -> Result<(String, Vec<i8>)> {
    let from = random.int_in_range(0..=last)?;
    let step = random.int_in_range(1..=last)?;
    let to = random.int_in_range(from..=last)?;
    Ok(match random.int_in_range(0..=4)? {
        0 => ("*".into(), (0..=last).collect()),
        1 => (
            format!("*/{step}"),
            (0..=last).step_by(step as usize).collect(),
        ),
        2 => (
            format!("{from}-{to}/{step}"),
            (from..=to).step_by(step as usize).collect(),
        ),
        3 => (format!("{},{to}", from % 4), vec![from % 4, to]),
        _ => (from.to_string(), vec![from]),
    })
}

pub fn holds(random: &mut Unstructured) -> Result<()> {
    let (zone, day) = *random.choose(&ZONES)?;
    let midnight = format!("{day}T00:00Z")
        .parse::<Timestamp>()
        .unwrap()
        .as_millisecond();
    let now = midnight + random.int_in_range(-12 * 60 * MINUTE..=6 * 60 * MINUTE)?;
    if random.ratio(1, 4)? {
        any_expression_gives_a_later_minute(random, zone, now)
    } else {
        no_due_minute_is_missed(random, zone, now)
    }
}

fn any_expression_gives_a_later_minute(
    random: &mut Unstructured,
    zone: &str,
    now: i64,
) -> Result<()> {
    let mut fields = Vec::new();
    for _ in 0..5 {
        let field = random_text(random, SYNTAX, 3)?;
        fields.push(if field.is_empty() { "*".into() } else { field });
    }
    let expression = fields.join(" ");
    let next = times(&expression, zone).and_then(|times| times.next_after(now));
    assert!(
        next.is_none_or(|next| next > now && next % MINUTE == 0),
        "{expression}"
    );
    Ok(())
}

fn no_due_minute_is_missed(random: &mut Unstructured, zone: &str, now: i64) -> Result<()> {
    let (minute, minutes) = field(random, 59)?;
    let (hour, hours) = field(random, 23)?;
    let expression = format!("{minute} {hour} * * *");
    let clocks = TimeZone::get(zone).unwrap();
    let case = format!(
        "`{expression}` in {zone} after {}",
        Timestamp::from_millisecond(now).unwrap()
    );
    let next = times(&expression, zone)
        .unwrap()
        .next_after(now)
        .unwrap_or_else(|| panic!("{case} never comes"));
    let shown = |time| clocks.to_datetime(Timestamp::from_millisecond(time).unwrap());
    let is_due =
        |time| hours.contains(&shown(time).hour()) && minutes.contains(&shown(time).minute());
    // A time that the clocks skip comes once they have moved on.
    let follows_a_jump = shown(next)
        .duration_since(shown(next - 60 * MINUTE - 1))
        .as_mins()
        > 60;
    assert!(
        next > now && next % MINUTE == 0 && (is_due(next) || follows_a_jump),
        "{case} comes at {}",
        shown(next)
    );
    // A time that the clocks repeat need come only the first time.
    let is_first = |time| clocks.to_timestamp(shown(time)).unwrap().as_millisecond() == time;
    let missed = (now / MINUTE + 1..next / MINUTE)
        .map(|minute| minute * MINUTE)
        .find(|at| is_due(*at) && is_first(*at));
    assert_eq!(
        missed.map(shown),
        None,
        "{case} comes only at {}",
        shown(next)
    );
    Ok(())
}
