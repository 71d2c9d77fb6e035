//! What a job's `conf` says of its cluster.

use runyard_proto::Spark;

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
    /// The most that it may have.
    pub executors: u32,
    pub executor_cores: u32,
    pub executor_memory: u64,
    pub driver_memory: u64,
    pub is_dynamic: bool,
}

impl Shape {
    pub fn of(spark: &Spark) -> Result<Self, String> {
        spark.conf.keys().try_for_each(|key| check_key(key))?;
        let value = |key: &str| spark.conf.get(key).map(|value| value.trim());
        let count = |key: &str, least: u32, most: u32| {
            let parse = |text: &str| {
                let number = text
                    .parse()
                    .ok()
                    .filter(|number| (least..=most).contains(number));
                number.ok_or_else(|| {
                    format!("{key} is `{text}`, but must be a whole number from {least} to {most}")
                })
            };
            value(key).map(parse).transpose()
        };
        let memory = |key: &str| {
            value(key).map_or(Ok(DEFAULT_MEMORY), |text| {
                let bytes = parse_memory(text).filter(|bytes| *bytes >= MIN_MEMORY);
                bytes.ok_or_else(|| {
                    format!(
                        "{key} is `{text}`, but must be at least 450m, written as in `512m` or `2g`"
                    )
                })
            })
        };
        let is_dynamic = match value(DYNAMIC).map(str::to_lowercase).as_deref() {
            None | Some("false") => false,
            Some("true") => true,
            Some(other) => {
                return Err(format!("{DYNAMIC} is `{other}`, but must be true or false"));
            }
        };
        count("spark.driver.cores", 1, MAX_CORES)?;
        let executors = if is_dynamic {
            let most = count("spark.dynamicAllocation.maxExecutors", 1, MAX_EXECUTORS)?
                .ok_or("dynamic allocation needs spark.dynamicAllocation.maxExecutors; add it under `conf`")?;
            count("spark.dynamicAllocation.minExecutors", 0, most)?;
            count("spark.executor.instances", 0, most)?;
            most
        } else {
            count("spark.executor.instances", 1, MAX_EXECUTORS)?.unwrap_or(1)
        };
        Ok(Self {
            executors,
            executor_cores: count("spark.executor.cores", 1, MAX_CORES)?.unwrap_or(1),
            executor_memory: memory("spark.executor.memory")?,
            driver_memory: memory("spark.driver.memory")?,
            is_dynamic,
        })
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
    let power = ["k", "m", "g", "t"]
        .iter()
        .position(|it| unit.strip_suffix('b').unwrap_or(unit) == *it)?;
    number
        .parse::<u64>()
        .ok()?
        .checked_mul(1024 << (10 * power))
}
