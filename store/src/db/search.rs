//! Filtering and sorting runs, and the columns that serve it.

use std::cmp::Ordering;

use runyard_planner::{Run, RunId};
use runyard_proto::{JobSpec, RunField, RunType, SearchRunsRequest, unix_millis};
use runyard_text as text;
use sqlx::{Row, any::AnyRow};

use super::{
    Store,
    rows::{self, SqlValue},
};
use crate::Result;

const MAX_TITLE_LENGTH: usize = 200;
const MAX_WORDS_LENGTH: usize = 2000;

/// A float's bits, as a number that sorts as the float does.
const METRIC_ORDER: &str =
    "CASE WHEN value_bits < 0 THEN (-9223372036854775807 - 1) - value_bits ELSE value_bits END";
const IS_NOT_NAN: &str = "(value_bits & 9223372036854775807) <= 9218868437227405312";

/// `operator` goes into the SQL as it is, so it must not be user input.
pub enum Condition {
    Metric {
        key: String,
        operator: &'static str,
        value: f64,
    },
    Parameter {
        key: String,
        operator: &'static str,
        value: String,
    },
}

pub struct ExperimentCounts {
    pub id: String,
    pub runs: u64,
    pub live_runs: u64,
    pub last_run_at: i64,
}

/// `status` and `last_attempt`.
pub(super) fn state_cells(run: &Run) -> [SqlValue; 2] {
    [
        (run.status() as i64).into(),
        (run.attempts.len().max(1) as i64).into(),
    ]
}

/// `title` and `words`.
pub(super) fn text_cells(name: &str, owner: &str, compute: &str, job: &JobSpec) -> [SqlValue; 2] {
    let tags = job.tags.iter().map(|(key, value)| format!("{key}={value}"));
    let words: Vec<_> = [name, owner, compute, &job.experiment_name]
        .map(String::from)
        .into_iter()
        .chain(tags)
        .collect();
    let display_name = if job.display_name.is_empty() {
        name
    } else {
        &job.display_name
    };
    [
        SqlValue::Text(Some(title(display_name))),
        SqlValue::Text(Some(folded(&words.join(" "), MAX_WORDS_LENGTH))),
    ]
}

pub(super) fn title(display_name: &str) -> String {
    folded(display_name, MAX_TITLE_LENGTH)
}

/// Shortened and in lower case. NULs become spaces, since PostgreSQL's text cannot hold them.
fn folded(text: &str, max_length: usize) -> String {
    text::shorten(text, max_length)
        .to_lowercase()
        .replace('\0', " ")
}

/// A query's bound values. User input goes only here, never into the SQL. Each method returns the
/// SQL that refers to what it bound.
#[derive(Default)]
struct Values(Vec<SqlValue>);

impl Values {
    fn add(&mut self, value: impl Into<SqlValue>) -> String {
        self.0.push(value.into());
        format!("${}", self.0.len())
    }

    fn text(&mut self, text: &str) -> String {
        self.add(text.replace('\0', " ").as_str())
    }

    fn metric(&mut self, key: &str) -> String {
        format!(
            "(SELECT {METRIC_ORDER} FROM latest_metrics m
              WHERE run = id AND attempt = last_attempt AND m.name = {} AND {IS_NOT_NAN})",
            self.add(key.as_bytes())
        )
    }

    fn parameter(&mut self, key: &str) -> String {
        format!(
            "(SELECT value FROM labels l
              WHERE run = id AND attempt = last_attempt AND kind = 'parameter' AND l.name = {})",
            self.add(key.as_bytes())
        )
    }

    fn filter(&mut self, request: &SearchRunsRequest, conditions: &[Condition]) -> String {
        let mut all = vec![
            format!("workspace = {}", self.text(&request.workspace)),
            format!("archived = {}", i64::from(request.archived)),
            match request.r#type() {
                RunType::Unspecified => is_users_run!().into(),
                only => format!("type = {}", self.text(only.name())),
            },
        ];
        if !request.parent.is_empty() {
            let parent = self.text(&request.parent);
            all.push(format!("parent <> '' AND parent = {parent}"));
        } else if !request.include_children {
            all.push("parent = ''".into());
        }
        if let Some(name) = &request.experiment {
            let experiment = self.text(&runyard_mlflow::experiment_id(name));
            all.push(format!("experiment = {experiment}"));
        }
        if !request.owner.is_empty() {
            all.push(format!("owner = {}", self.text(&request.owner)));
        }
        if !request.statuses.is_empty() {
            let statuses: Vec<_> = request.statuses.iter().map(i32::to_string).collect();
            all.push(format!("status IN ({})", statuses.join(", ")));
        }
        for word in &request.words {
            all.push(self.contains_word(word));
        }
        for condition in conditions {
            all.push(self.condition(condition));
        }
        all.join(" AND ")
    }

    fn contains_word(&mut self, word: &str) -> String {
        let escaped = folded(word, MAX_WORDS_LENGTH)
            .replace('!', "!!")
            .replace('%', "!%")
            .replace('_', "!_");
        let pattern = self.text(&format!("%{escaped}%"));
        format!("(title LIKE {pattern} ESCAPE '!' OR words LIKE {pattern} ESCAPE '!')")
    }

    fn condition(&mut self, condition: &Condition) -> String {
        match condition {
            Condition::Metric {
                key,
                operator,
                value,
            } => {
                let metric = self.metric(key);
                let value = self.add(metric_order(*value));
                format!("{metric} {operator} {value}")
            }
            Condition::Parameter {
                key,
                operator,
                value,
            } => {
                let parameter = self.parameter(key);
                let value = self.add(value.as_bytes());
                format!("{parameter} {operator} {value}")
            }
        }
    }
}

fn metric_order(value: f64) -> i64 {
    let bits = value.to_bits() as i64;
    if bits < 0 { i64::MIN - bits } else { bits }
}

impl Store {
    /// One page, and how many match.
    pub async fn search_runs(
        &self,
        request: &SearchRunsRequest,
        conditions: &[Condition],
    ) -> Result<(Vec<RunId>, u64)> {
        let mut values = Values::default();
        let matching = format!("FROM runs WHERE {}", values.filter(request, conditions));
        let key = &request.order_key;
        if request.order_by() == RunField::Parameter {
            let parameter = values.parameter(key);
            let sql = format!("SELECT id, {parameter} {matching} ORDER BY id DESC");
            return by_parameter(&self.select(sql, &values).await?, request);
        }

        let sql = format!("SELECT COUNT(*) {matching}");
        let total: i64 = self.select(sql, &values).await?[0].try_get(0)?;

        let direction = if request.ascending { "ASC" } else { "DESC" };
        let by = |value: &str| format!("{value} {direction} NULLS LAST, id DESC");
        let order = match request.order_by() {
            RunField::Unspecified | RunField::Parameter => format!("id {direction}"),
            RunField::DisplayName => by("title"),
            RunField::Status => by("status"),
            RunField::Owner => by("owner"),
            RunField::Duration => {
                let now = values.add(unix_millis());
                by(&format!("COALESCE(ended_at, {now}) - created_at"))
            }
            RunField::Metric => by(&values.metric(key)),
        };
        let limit = values.add(i64::from(request.page_size));
        let offset = values.add(request.offset.min(total as u64) as i64);
        let sql = format!("SELECT id {matching} ORDER BY {order} LIMIT {limit} OFFSET {offset}");
        let page = self.select(sql, &values).await?;
        let ids = page.iter().map(run_id).collect::<Result<_, _>>()?;
        Ok((ids, total as u64))
    }

    async fn select(&self, sql: String, values: &Values) -> sqlx::Result<Vec<AnyRow>> {
        rows::bound(sql, values.0.iter().cloned())
            .fetch_all(&self.readers)
            .await
    }

    pub async fn experiment_counts(&self, workspace: &str) -> Result<Vec<ExperimentCounts>> {
        let sql = concat!(
            "SELECT experiment, COUNT(*), COUNT(*) - COUNT(ended_at), MAX(created_at) FROM runs
             WHERE ",
            is_users_run!(),
            " AND workspace = $1 AND parent = '' AND archived = 0
             GROUP BY experiment ORDER BY 4 DESC LIMIT 1000"
        );
        let rows: Vec<(String, i64, i64, i64)> = sqlx::query_as(sql)
            .bind(workspace)
            .fetch_all(&self.readers)
            .await?;
        let counts = |(id, runs, live, last_run_at)| ExperimentCounts {
            id,
            runs: runs as u64,
            live_runs: live as u64,
            last_run_at,
        };
        Ok(rows.into_iter().map(counts).collect())
    }
}

fn run_id(row: &AnyRow) -> sqlx::Result<RunId> {
    row.try_get(0).map(|id: i64| RunId(id as u64))
}

struct ParameterRow<'a> {
    id: RunId,
    /// From [`metric_order`], if the text is a number.
    number: Option<i64>,
    text: Option<&'a [u8]>,
}

/// Sorts by a parameter in memory, since the two databases do not agree on which texts are numbers.
fn by_parameter(rows: &[AnyRow], request: &SearchRunsRequest) -> Result<(Vec<RunId>, u64)> {
    let mut runs = Vec::with_capacity(rows.len());
    for row in rows {
        let text: Option<&[u8]> = row.try_get(1)?;
        let number = text
            .and_then(|text| str::from_utf8(text).ok()?.parse::<f64>().ok())
            .filter(|number| !number.is_nan());
        runs.push(ParameterRow {
            id: run_id(row)?,
            number: number.map(metric_order),
            text,
        });
    }

    let directed = |order: Ordering| {
        if request.ascending {
            order
        } else {
            order.reverse()
        }
    };
    // In either direction: numbers, then other texts, then the runs without the parameter.
    let group = |run: &ParameterRow<'_>| (run.text.is_none(), run.number.is_none());
    runs.sort_by(|a, b| {
        group(a).cmp(&group(b)).then_with(|| {
            if a.number.is_some() {
                directed(a.number.cmp(&b.number))
            } else {
                directed(a.text.cmp(&b.text))
            }
        })
    });

    let page = runs
        .iter()
        .skip(request.offset as usize)
        .take(request.page_size as usize);
    Ok((page.map(|run| run.id).collect(), runs.len() as u64))
}
