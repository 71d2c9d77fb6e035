//! Filtering and sorting runs, and the columns that serve it.

use std::cmp::Ordering;

use runyard_planner::{Run, RunId};
use runyard_proto::{JobSpec, RunField, RunType, SearchRunsRequest, text, unix_millis};
use sqlx::{Row, any::AnyRow};

use super::{
    Store,
    rows::{self, SqlValue},
};

const MAX_TITLE_LENGTH: usize = 200;
const MAX_WORDS_LENGTH: usize = 2000;

/// A float's bits, as a number that sorts as the float does.
const METRIC_ORDER: &str =
    "CASE WHEN value_bits < 0 THEN (-9223372036854775807 - 1) - value_bits ELSE value_bits END";
const IS_NOT_NAN: &str = "(value_bits & 9223372036854775807) <= 9218868437227405312";

/// `operator` is this program's own.
pub(crate) enum Condition {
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

pub(crate) struct ExperimentCounts {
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
    let title = title(if job.display_name.is_empty() {
        name
    } else {
        &job.display_name
    });
    [title, folded(&words.join(" "), MAX_WORDS_LENGTH)].map(|text| SqlValue::Text(Some(text)))
}

pub(super) fn title(display_name: &str) -> String {
    folded(display_name, MAX_TITLE_LENGTH)
}

/// PostgreSQL's text cannot hold a NUL.
fn folded(text: &str, longest: usize) -> String {
    text::shorten(text, longest)
        .to_lowercase()
        .replace('\0', " ")
}

/// What users typed is only ever among the values.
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
            "(SELECT value FROM labels l WHERE run = id AND attempt = last_attempt AND kind = 'parameter' AND l.name = {})",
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
            all.push(format!(
                "parent <> '' AND parent = {}",
                self.text(&request.parent)
            ));
        } else if !request.include_children {
            all.push("parent = ''".into());
        }
        if let Some(name) = &request.experiment {
            all.push(format!(
                "experiment = {}",
                self.text(&runyard_mlflow::experiment_id(name))
            ));
        }
        if !request.owner.is_empty() {
            all.push(format!("owner = {}", self.text(&request.owner)));
        }
        if !request.statuses.is_empty() {
            let statuses: Vec<_> = request.statuses.iter().map(i32::to_string).collect();
            all.push(format!("status IN ({})", statuses.join(", ")));
        }
        for word in &request.words {
            let escaped = folded(word, MAX_WORDS_LENGTH)
                .replace('!', "!!")
                .replace('%', "!%")
                .replace('_', "!_");
            let pattern = self.text(&format!("%{escaped}%"));
            all.push(format!(
                "(title LIKE {pattern} ESCAPE '!' OR words LIKE {pattern} ESCAPE '!')"
            ));
        }
        for condition in conditions {
            all.push(match condition {
                Condition::Metric {
                    key,
                    operator,
                    value,
                } => {
                    format!(
                        "{} {operator} {}",
                        self.metric(key),
                        self.add(metric_order(*value))
                    )
                }
                Condition::Parameter {
                    key,
                    operator,
                    value,
                } => {
                    format!(
                        "{} {operator} {}",
                        self.parameter(key),
                        self.add(value.as_bytes())
                    )
                }
            });
        }
        all.join(" AND ")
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
    ) -> anyhow::Result<(Vec<RunId>, u64)> {
        let mut values = Values::default();
        let matching = format!("FROM runs WHERE {}", values.filter(request, conditions));
        let (key, direction) = (
            &request.order_key,
            if request.ascending { "ASC" } else { "DESC" },
        );
        if request.order_by() == RunField::Parameter {
            let sql = format!(
                "SELECT id, {} {matching} ORDER BY id DESC",
                values.parameter(key)
            );
            return by_parameter(&self.select(sql, &values).await?, request);
        }
        let total: i64 = self
            .select(format!("SELECT COUNT(*) {matching}"), &values)
            .await?[0]
            .try_get(0)?;
        let by = |value: &str| format!("{value} {direction} NULLS LAST, id DESC");
        let order = match request.order_by() {
            RunField::Unspecified | RunField::Parameter => format!("id {direction}"),
            RunField::DisplayName => by("title"),
            RunField::Status => by("status"),
            RunField::Owner => by("owner"),
            RunField::Duration => by(&format!(
                "COALESCE(ended_at, {}) - created_at",
                values.add(unix_millis())
            )),
            RunField::Metric => by(&values.metric(key)),
        };
        let (limit, offset) = (
            values.add(i64::from(request.page_size)),
            values.add(request.offset.min(total as u64) as i64),
        );
        let page = self.select(
            format!("SELECT id {matching} ORDER BY {order} LIMIT {limit} OFFSET {offset}"),
            &values,
        );
        Ok((
            page.await?.iter().map(run_id).collect::<Result<_, _>>()?,
            total as u64,
        ))
    }

    async fn select(&self, sql: String, values: &Values) -> sqlx::Result<Vec<AnyRow>> {
        rows::bound(sql, values.0.iter().cloned())
            .fetch_all(&self.readers)
            .await
    }

    pub async fn experiment_counts(
        &self,
        workspace: &str,
    ) -> anyhow::Result<Vec<ExperimentCounts>> {
        let sql = concat!(
            "SELECT experiment, COUNT(*), COUNT(*) - COUNT(ended_at), MAX(created_at) FROM runs WHERE ",
            is_users_run!(),
            " AND workspace = $1 AND parent = '' AND archived = 0 GROUP BY experiment ORDER BY 4 DESC LIMIT 1000"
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

/// Here, since the two databases do not agree on which texts are numbers.
fn by_parameter(rows: &[AnyRow], request: &SearchRunsRequest) -> anyhow::Result<(Vec<RunId>, u64)> {
    let mut runs = Vec::with_capacity(rows.len());
    for row in rows {
        let text: Option<&[u8]> = row.try_get(1)?;
        let number = text
            .and_then(|text| str::from_utf8(text).ok()?.parse::<f64>().ok())
            .filter(|it| !it.is_nan());
        runs.push((run_id(row)?, number.map(metric_order), text));
    }
    let directed = |order: Ordering| {
        if request.ascending {
            order
        } else {
            order.reverse()
        }
    };
    runs.sort_by(|(_, a, a_text), (_, b, b_text)| {
        let kinds = (a_text.is_none(), a.is_none()).cmp(&(b_text.is_none(), b.is_none()));
        kinds.then_with(|| {
            directed(if a.is_some() {
                a.cmp(b)
            } else {
                a_text.cmp(b_text)
            })
        })
    });
    let page = runs
        .iter()
        .skip(request.offset as usize)
        .take(request.page_size as usize);
    Ok((page.map(|(id, ..)| *id).collect(), runs.len() as u64))
}
