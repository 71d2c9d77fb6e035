//! Schedule files.

use runyard_control::trigger::Times;
use runyard_proto::{Frequency, Recurrence, Schedule, Trigger, trigger};

use super::{
    fields::Fields,
    job,
    slips::{self, Direction},
};
use crate::{
    Definition,
    diagnostic::Result,
    grammar::{
        self, Context,
        reference::{self, Reference},
    },
    names::WEEK_DAYS,
    yaml::Node,
};

/// For a file that the grammar has accepted.
pub(crate) fn read(context: &mut Context, root: &Node) -> Result<Schedule> {
    let fields = Fields::checked(root, "a schedule");
    let created = fields.require("create_job", "./job.yml")?;
    let (named, changes) = match created.get("job") {
        Some(job) => (job, created.without(&["job"])),
        None => (created, created.only(&[])),
    };
    let mut schedule = Schedule {
        name: fields.text("name")?.trim().into(),
        display_name: fields.text("display_name")?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        trigger: Some(read_trigger(
            fields.require("trigger", "{type: cron, expression: \"0 4 * * *\"}")?,
        )?),
        disabled: fields.read("is_enabled", Node::boolean)? == Some(false),
        ..Schedule::default()
    };

    if let Some(run) = reference::run_name(named) {
        if let Some(change) = changes.entries()?.iter().find(|entry| entry.key != "type") {
            return Err(change
                .span
                .error("an earlier run's job cannot be changed")
                .with_hint("name its file under `job`"));
        }
        schedule.job_of_run = run.into();
        return Ok(schedule);
    }

    let job = if named.is_mapping() {
        named.clone()
    } else if let Reference::Local(_) = reference::read(context, named, "")? {
        context.referenced_file(named)?
    } else {
        return Err(named.error("this job cannot be read"));
    };
    let changed = job.overlaid(&changes);
    let own_inputs = job.entries_of("inputs").unwrap_or_default();
    slips::check_added_ports(context, &changed, Direction::Input, |input| {
        own_inputs.iter().all(|own| own.key != input.key)
    });
    match job::read_any(context, &changed)? {
        Definition::Job(job) => schedule.job = Some(*job),
        _ => return Err(named.error("this job cannot be run")),
    }
    Ok(schedule)
}

pub(crate) fn read_trigger(node: &Node) -> Result<Trigger> {
    let fields = Fields::checked(node, "a trigger");
    let kind = match fields.get("frequency") {
        Some(frequency) => trigger::Kind::Recurrence(read_recurrence(node, frequency)?),
        None => trigger::Kind::Cron(fields.text("expression")?.trim().into()),
    };
    let trigger = Trigger {
        kind: Some(kind),
        start_time: fields.text("start_time")?,
        end_time: fields.text("end_time")?,
        time_zone: fields.text("time_zone")?,
    };
    Times::new(&trigger, 0).map_err(|(key, why)| node.get(key).unwrap_or(node).error(why))?;
    Ok(trigger)
}

fn read_recurrence(node: &Node, frequency: &Node) -> Result<Recurrence> {
    let listed = |key, read: fn(&Node) -> Result<i32>| {
        let given = node.get_nested("schedule", key).map(Node::one_or_more);
        given
            .unwrap_or_default()
            .iter()
            .map(read)
            .collect::<Result<_>>()
    };
    let week_day = |node: &Node| {
        let day = grammar::choose(node, WEEK_DAYS.into_iter())?;
        let days_before = WEEK_DAYS.iter().take_while(|other| **other != day).count();
        Ok(1 + days_before as i32)
    };
    let name = format!("FREQUENCY_{}", frequency.text()?.trim().to_uppercase());
    Ok(Recurrence {
        frequency: Frequency::from_str_name(&name).unwrap_or_default().into(),
        interval: node.get("interval").map_or(Ok(1), Node::whole_number)?,
        hours: listed("hours", Node::whole_number)?,
        minutes: listed("minutes", Node::whole_number)?,
        week_days: listed("week_days", week_day)?,
        month_days: listed("month_days", Node::whole_number)?,
    })
}
