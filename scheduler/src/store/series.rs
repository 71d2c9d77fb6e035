//! Reading a metric's points for a chart, of which a reader may have most already.

use runyard_proto::{AttemptId, MetricPoint};

use super::{
    Store,
    results::{BAND, point},
};

const PAGE_POINTS: usize = 50_000;

/// How far a metric has been read: the last sequence of each band, since each rank's points rise within its own.
pub(crate) struct Marks(Vec<i64>);

fn band_start(sequence: i64) -> i64 {
    sequence - sequence % BAND as i64
}

impl Marks {
    pub fn new(given: impl IntoIterator<Item = i64>) -> Self {
        let mut given: Vec<_> = given.into_iter().filter(|mark| *mark >= 0).collect();
        given.sort_unstable();
        let mut marks = Self(Vec::new());
        given.into_iter().for_each(|mark| marks.pass(mark));
        marks
    }

    pub fn into_list(self) -> Vec<i64> {
        self.0
    }

    fn pass(&mut self, sequence: i64) {
        match self.0.binary_search_by_key(&band_start(sequence), |mark| band_start(*mark)) {
            Ok(index) => self.0[index] = sequence,
            Err(index) => self.0.insert(index, sequence),
        }
    }

    /// Neither end belongs to a gap.
    fn gaps(&self) -> Vec<(i64, i64)> {
        let ends = self.0.iter().map(|mark| band_start(*mark)).chain([i64::MAX]);
        [-1].into_iter().chain(self.0.iter().copied()).zip(ends).filter(|(after, before)| *after < before - 1).collect()
    }
}

impl Store {
    pub async fn metric_names(&self, id: AttemptId, system: bool) -> anyhow::Result<Vec<String>> {
        // From each name to the next, so that the number of points does not count.
        let sql = "WITH RECURSIVE names (name) AS (
                SELECT (SELECT name FROM metrics WHERE run = $1 AND attempt = $2 AND system = $3 ORDER BY name LIMIT 1)
                UNION ALL
                SELECT (SELECT m.name FROM metrics m WHERE run = $1 AND attempt = $2 AND system = $3 AND m.name > names.name
                        ORDER BY m.name LIMIT 1)
                FROM names WHERE name IS NOT NULL
            ) SELECT name FROM names WHERE name IS NOT NULL";
        let query = sqlx::query_scalar(sql).bind(id.run as i64).bind(i64::from(id.number)).bind(i64::from(system));
        let names: Vec<Vec<u8>> = query.fetch_all(&self.readers).await?;
        Ok(names.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect())
    }

    /// Those that `marks` has not passed, in the order logged.
    pub async fn each_new_point(
        &self,
        (id, system, name): (AttemptId, bool, &str),
        marks: &mut Marks,
        mut each: impl FnMut(MetricPoint),
    ) -> anyhow::Result<()> {
        // As one text, since fetching a row costs several times as much as finding it.
        let sql = "SELECT string_agg(sequence || ' ' || step || ' ' || value_bits || ' ' || logged_at, ' ' ORDER BY sequence) FROM (
                       SELECT sequence, step, value_bits, logged_at FROM metrics
                       WHERE run = $1 AND attempt = $2 AND system = $3 AND name = $4 AND sequence > $5 AND sequence < $6
                       ORDER BY sequence LIMIT $7
                   ) AS page";
        for (mut after, before) in marks.gaps() {
            loop {
                let query = sqlx::query_scalar(sql).bind(id.run as i64).bind(i64::from(id.number));
                let query = query.bind(i64::from(system)).bind(name.as_bytes()).bind(after).bind(before);
                let text: Option<String> = query.bind(PAGE_POINTS as i64).fetch_one(&self.readers).await?;
                let numbers: Vec<i64> =
                    text.unwrap_or_default().split_ascii_whitespace().map(str::parse).collect::<Result<_, _>>()?;
                let (page, _) = numbers.as_chunks();
                for &[sequence, step, bits, timestamp] in page {
                    after = sequence;
                    marks.pass(sequence);
                    each(point((step, bits, timestamp)));
                }
                if page.len() < PAGE_POINTS {
                    break;
                }
            }
        }
        Ok(())
    }
}
