//! What a job's `conf` says of its cluster.

use runyard_proto::Spark;

use super::Fault;

const DYNAMIC: &str = "spark.dynamicAllocation.enabled";
const MAX_EXECUTORS: u32 = 10_000;
const MAX_CORES: u32 = 1024;
const DEFAULT_MEMORY: u64 = 1 << 30;
/// Spark refuses less.
const MIN_MEMORY: u64 = 450 << 20;
/// The launcher sets these.
const RESERVED: [&str; 9] = [
    "spark.master",
    "spark.remote",
    "spark.submit.deployMode",
    "spark.authenticate",
    "spark.authenticate.secret",
    "spark.driver.host",
    "spark.driver.bindAddress",
    "spark.master.rest.enabled",
    "spark.ui.port",
];

pub struct Shape {
    /// With dynamic allocation, the maximum.
    pub executors: u32,
    pub executor_cores: u32,
    pub executor_memory: u64,
    pub driver_memory: u64,
    pub is_dynamic: bool,
}

impl Shape {
    pub fn of(spark: &Spark) -> Result<Self, String> {
        Self::from_conf(spark).map_err(|fault| fault.why)
    }

    pub(super) fn from_conf(spark: &Spark) -> Result<Self, Fault> {
        for key in spark.conf.keys() {
            check_key(key).map_err(|why| Fault::in_conf(key, why))?;
        }
        let is_dynamic = match value(spark, DYNAMIC).map(str::to_lowercase).as_deref() {
            None | Some("false") => false,
            Some("true") => true,
            Some(other) => {
                let why = format!("{DYNAMIC} is `{other}`, but must be true or false");
                return Err(Fault::in_conf(DYNAMIC, why));
            }
        };
        count(spark, "spark.driver.cores", 1, MAX_CORES)?;
        let executors = if is_dynamic {
            max_dynamic_executors(spark)?
        } else {
            count(spark, "spark.executor.instances", 1, MAX_EXECUTORS)?.unwrap_or(1)
        };
        Ok(Self {
            executors,
            executor_cores: count(spark, "spark.executor.cores", 1, MAX_CORES)?.unwrap_or(1),
            executor_memory: memory(spark, "spark.executor.memory")?,
            driver_memory: memory(spark, "spark.driver.memory")?,
            is_dynamic,
        })
    }
}

fn max_dynamic_executors(spark: &Spark) -> Result<u32, Fault> {
    let key = "spark.dynamicAllocation.maxExecutors";
    let Some(max) = count(spark, key, 1, MAX_EXECUTORS)? else {
        let why = format!("dynamic allocation needs {key}; add it under `conf`");
        return Err(Fault::in_conf(key, why));
    };
    count(spark, "spark.dynamicAllocation.minExecutors", 0, max)?;
    count(spark, "spark.executor.instances", 0, max)?;
    Ok(max)
}

fn value<'a>(spark: &'a Spark, key: &str) -> Option<&'a str> {
    spark.conf.get(key).map(|value| value.trim())
}

fn count(spark: &Spark, key: &str, min: u32, max: u32) -> Result<Option<u32>, Fault> {
    let Some(text) = value(spark, key) else {
        return Ok(None);
    };
    match text.parse() {
        Ok(number) if (min..=max).contains(&number) => Ok(Some(number)),
        _ => {
            let why = format!("{key} is `{text}`, but must be a whole number from {min} to {max}");
            Err(Fault::in_conf(key, why))
        }
    }
}

fn memory(spark: &Spark, key: &str) -> Result<u64, Fault> {
    let Some(text) = value(spark, key) else {
        return Ok(DEFAULT_MEMORY);
    };
    match parse_memory(text) {
        Some(bytes) if bytes >= MIN_MEMORY => Ok(bytes),
        _ => {
            let why = format!(
                "{key} is `{text}`, but must be at least 450m, written as in `512m` or `2g`"
            );
            Err(Fault::in_conf(key, why))
        }
    }
}

fn check_key(key: &str) -> Result<(), String> {
    if RESERVED.contains(&key) {
        return Err(format!(
            "{key} is set by Runyard, which starts the job's cluster; remove it from `conf`"
        ));
    }
    if !key.starts_with("spark.")
        || key.contains(|c: char| c.is_whitespace() || c.is_control() || "=$".contains(c))
    {
        return Err(format!(
            "`{}` is not a Spark property; write it as in `spark.executor.cores`",
            key.escape_debug()
        ));
    }
    Ok(())
}

/// As Spark does: units are powers of 1024, and there are no fractions.
fn parse_memory(text: &str) -> Option<u64> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let power = ["k", "m", "g", "t"]
        .iter()
        .position(|known| *known == unit)?;
    number
        .parse::<u64>()
        .ok()?
        .checked_mul(1024 << (10 * power))
}
