//! Compute instances' files.

use runyard_proto::{ComputeSpec, ComputeType, DataType, Instance, PowerSchedule, SetupScript};

use super::{compute, data, environment, fields::Fields, schedule};
use crate::{diagnostic::Result, grammar::Context, yaml::Node};

/// For a file that the grammar has accepted.
pub(crate) fn read(context: &mut Context, root: &Node) -> Result<Instance> {
    let fields = Fields::checked(root, "a compute instance");
    let compute = ComputeSpec {
        size: fields
            .read("size", |node| compute::read_size(context, node))?
            .unwrap_or_default(),
        provider: fields.text("provider")?.trim().into(),
        assigned_user: fields.text("user")?.trim().into(),
        ..compute::read_common(&fields, ComputeType::Instance)?
    };
    let mut script = |key| {
        root.get_nested("setup_scripts", key)
            .map(|node| read_script(context, node))
            .transpose()
    };
    let creation_script = script("creation_script")?;
    let startup_script = script("startup_script")?;
    let idle_minutes = fields.read("idle_time_before_shutdown_minutes", read_minutes)?;
    let idle_duration = fields.read("idle_time_before_shutdown", read_duration)?;
    let environment = fields.read("environment", |node| {
        environment::read_for_job(context, node)
    })?;
    let schedules = fields.read("schedules", |node| {
        Fields::checked(node, "").list("compute_start_stop", read_schedule)
    })?;
    Ok(Instance {
        compute: Some(compute),
        environment,
        idle_seconds: idle_minutes.or(idle_duration).unwrap_or(0),
        schedules: schedules.unwrap_or_default(),
        creation_script,
        startup_script,
        ..Instance::default()
    })
}

fn read_script(context: &mut Context, node: &Node) -> Result<SetupScript> {
    let fields = Fields::checked(node, "a set-up script");
    Ok(SetupScript {
        file: fields.read("path", |path| {
            data::local_data(context, path, path.text()?, DataType::UriFile)
        })?,
        command: fields.text("command")?,
        timeout_seconds: fields.read("timeout_minutes", read_minutes)?.unwrap_or(0),
    })
}

fn read_schedule(node: &Node) -> Result<PowerSchedule> {
    let fields = Fields::checked(node, "a start or a stop");
    let equals = |key, word: &str| Ok(fields.text(key)?.trim().eq_ignore_ascii_case(word));
    Ok(PowerSchedule {
        stops: equals("action", "stop")?,
        disabled: equals("state", "disabled")?,
        trigger: Some(schedule::read_trigger(
            fields.require("trigger", "{type: cron, expression: \"0 19 * * *\"}")?,
        )?),
    })
}

/// Returns seconds.
fn read_minutes(node: &Node) -> Result<u64> {
    Ok(u64::from(node.whole_number::<u32>()?) * 60)
}

/// An ISO 8601 duration with no unit above days. Returns seconds.
fn read_duration(node: &Node) -> Result<u64> {
    let parse = |text: String| {
        let rest = text.strip_prefix('P')?;
        let (days, time) = rest.split_once('T').unwrap_or((rest, ""));
        let seconds = |part: &str, units: &[(char, u64)]| {
            let (unit, factor) = units.iter().find(|(unit, _)| part.ends_with(*unit))?;
            Some(u64::from(part.strip_suffix(*unit)?.parse::<u32>().ok()?) * factor)
        };
        let days = days
            .split_inclusive(char::is_alphabetic)
            .map(|part| seconds(part, &[('D', 86_400)]));
        let time = time
            .split_inclusive(char::is_alphabetic)
            .map(|part| seconds(part, &[('H', 3600), ('M', 60), ('S', 1)]));
        days.chain(time).sum::<Option<u64>>()
    };
    parse(node.text()?.trim().to_uppercase()).ok_or_else(|| {
        node.mismatch("a duration")
            .with_hint("write it as `PT30M` or `PT1H30M`")
    })
}
