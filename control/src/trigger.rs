//! The times that a cron expression or a recurrence stands for.

use croner::Cron;
use jiff::{
    Timestamp, ToSpan, ZonedDateTime,
    civil::{Date, DateTime},
    tz::TimeZone,
};
use runyard_proto::{Frequency, Recurrence, Trigger, trigger::Kind};
use windows_timezones::WindowsTimezone;

use crate::cron;

/// A century, after which a recurrence is taken never to come.
const MAX_DAYS: usize = 36_525;
const MINUTE: i64 = 60_000;

pub struct Times {
    rule: Rule,
    start: ZonedDateTime,
    end: Option<Timestamp>,
}

enum Rule {
    Cron(Box<Cron>),
    Recurrence(Recurrence),
}

/// The key that is at fault, and what is wrong with it.
pub type Fault = (&'static str, String);

impl Rule {
    fn of(trigger: &Trigger) -> Result<Self, Fault> {
        match &trigger.kind {
            Some(Kind::Cron(text)) if text.split_whitespace().count() == 5 => {
                let cron = cron::parse(text).map_err(|cause| {
                    let message = format!("`{text}` is not a cron expression: {cause}");
                    ("expression", message)
                })?;
                Ok(Self::Cron(Box::new(cron)))
            }
            Some(Kind::Recurrence(rule)) if is_valid(rule) => Ok(Self::Recurrence(rule.clone())),
            _ => {
                let message = "a trigger is a cron expression of five fields, or a recurrence with its times in range";
                Err(("type", message.into()))
            }
        }
    }
}

impl Times {
    pub fn new(trigger: &Trigger, created_at: i64) -> Result<Self, Fault> {
        let zone = zone(trigger.time_zone.trim()).ok_or_else(|| {
            let known = "use a name such as `UTC`, `Europe/Berlin` or `Pacific Standard Time`";
            (
                "time_zone",
                format!("there is no time zone `{}`; {known}", trigger.time_zone),
            )
        })?;
        let rule = Rule::of(trigger)?;
        let start = parse_time("start_time", trigger.start_time.trim(), &zone)?;
        let end = parse_time("end_time", trigger.end_time.trim(), &zone)?;
        if let (Some(start), Some(end)) = (start, end)
            && end < start
        {
            return Err(("end_time", "`end_time` is before `start_time`".into()));
        }
        let created = Timestamp::from_second(created_at / 1000).unwrap_or_default();
        Ok(Self {
            rule,
            start: start.unwrap_or(created).to_zoned_datetime(zone),
            end,
        })
    }

    /// The first time after `time`. Both are Unix milliseconds.
    pub fn next_after(&self, time: i64) -> Option<i64> {
        let time = time.max(self.start.timestamp().as_millisecond() - 1);
        let from = Timestamp::from_second(time.div_euclid(1000))
            .ok()?
            .to_zoned_datetime(self.start.time_zone().clone());
        let next = match &self.rule {
            Rule::Cron(cron) => cron
                .find_next_occurrence(&from, false)
                .ok()?
                .timestamp()
                .as_millisecond(),
            Rule::Recurrence(rule)
                if matches!(rule.frequency(), Frequency::Minute | Frequency::Hour) =>
            {
                self.by_clock(rule, time)?
            }
            Rule::Recurrence(rule) => {
                let days = from
                    .date()
                    .series(1.day())
                    .take(MAX_DAYS)
                    .filter(|day| self.is_due(rule, *day));
                days.filter_map(|day| self.times_on(rule, day).filter(|at| *at > time).min())
                    .next()?
            }
        };
        let has_ended = self.end.is_some_and(|end| next > end.as_millisecond());
        (next > time && !has_ended).then_some(next)
    }

    /// The times that are later than `after`, and no later than `until`.
    pub(crate) fn between(&self, after: i64, until: i64) -> impl Iterator<Item = i64> {
        std::iter::successors(self.next_after(after), |last| self.next_after(*last))
            .take_while(move |time| *time <= until)
    }

    /// Minutes and hours are elapsed time, so a change of the clocks neither adds nor drops one.
    fn by_clock(&self, rule: &Recurrence, time: i64) -> Option<i64> {
        let is_hourly = rule.frequency() == Frequency::Hour;
        let period = i64::from(rule.interval.max(1)) * if is_hourly { 60 * MINUTE } else { MINUTE };
        let start = self.start.timestamp().as_millisecond();
        let hour =
            start - i64::from(self.start.minute()) * MINUTE - i64::from(self.start.second()) * 1000;
        let firsts = if is_hourly && !rule.minutes.is_empty() {
            rule.minutes
                .iter()
                .map(|minute| hour + i64::from(*minute) * MINUTE)
                .collect()
        } else {
            vec![start]
        };
        firsts
            .into_iter()
            .map(|first| first + ((time - first).div_euclid(period) + 1).max(0) * period)
            .min()
    }

    fn is_due(&self, rule: &Recurrence, day: Date) -> bool {
        let start = self.start.date();
        let days = (day.duration_since(start).as_hours() / 24) as i32;
        let weekday = |day: Date| i32::from(day.weekday().to_monday_one_offset());
        let is_weekday = rule.week_days.contains(&weekday(day));
        let from_end = i32::from(day.day() - day.days_in_month() - 1);
        let is_month_day =
            rule.month_days.contains(&day.day().into()) || rule.month_days.contains(&from_end);
        let names_no_day = rule.week_days.is_empty() && rule.month_days.is_empty();
        let (period, is_usual) = match rule.frequency() {
            Frequency::Week => (
                (days + weekday(start) - 1).div_euclid(7),
                weekday(day) == weekday(start),
            ),
            Frequency::Month => {
                let months = i32::from(day.year() - start.year()) * 12
                    + i32::from(day.month() - start.month());
                (months, day.day() == start.day().min(day.days_in_month()))
            }
            _ => (days, true),
        };
        i64::from(period) % i64::from(rule.interval.max(1)) == 0
            && (is_weekday || is_month_day || (names_no_day && is_usual))
    }

    /// A time that the clocks skip comes once they have moved on, and one that they repeat comes
    /// only once.
    fn times_on(&self, rule: &Recurrence, day: Date) -> impl Iterator<Item = i64> {
        let or_start = |given: &[i32], own: i8| {
            if given.is_empty() {
                vec![own]
            } else {
                given.iter().map(|number| *number as i8).collect()
            }
        };
        let hours = or_start(&rule.hours, self.start.hour());
        let minutes = or_start(&rule.minutes, self.start.minute());
        let second = if rule.minutes.is_empty() {
            self.start.second()
        } else {
            0
        };
        let times = hours.into_iter().flat_map(move |hour| {
            minutes
                .clone()
                .into_iter()
                .map(move |minute| day.at(hour, minute, second, 0))
        });
        times.filter_map(|time| {
            let timestamp = self.start.time_zone().to_timestamp(time).ok()?;
            Some(timestamp.as_millisecond())
        })
    }
}

/// `None` if the text is empty. A time with no offset is in `zone`.
fn parse_time(key: &'static str, text: &str, zone: &TimeZone) -> Result<Option<Timestamp>, Fault> {
    if text.is_empty() {
        return Ok(None);
    }
    let in_zone = || zone.to_timestamp(text.parse::<DateTime>()?);
    let time = text.parse().or_else(|_| in_zone()).map_err(|_| {
        let message = format!("`{text}` is not a time; write it as `2030-01-31T04:30:00`");
        (key, message)
    })?;
    Ok(Some(time))
}

fn is_valid(rule: &Recurrence) -> bool {
    let ranges = [
        (&rule.hours, 0..=23),
        (&rule.minutes, 0..=59),
        (&rule.week_days, 1..=7),
        (&rule.month_days, -31..=31),
    ];
    rule.frequency() != Frequency::Unspecified
        && ranges.iter().all(|(given, range)| {
            given.len() <= 64 && given.iter().all(|number| range.contains(number))
        })
}

fn zone(name: &str) -> Option<TimeZone> {
    if name.is_empty() {
        return Some(TimeZone::UTC);
    }
    match name.parse::<WindowsTimezone>() {
        Ok(zone) => TimeZone::get(zone.tzdb_id()).ok(),
        Err(_) => TimeZone::get(name).ok(),
    }
}
