//! Timing things, and printing the rows.

use std::time::Instant;

pub const HEADER: &str =
    "| Work | Runyard | Beside it | Result | Target | Met |\n|---|---|---|---|---|---|";

pub enum Target<'a> {
    /// A ratio, and what it is to.
    AtMost(f64, &'a str),
    AtLeast(f64, &'a str),
}

pub fn row(work: &str, own: String, others: &[(&str, String)], result: f64, target: Target) {
    let others: Vec<_> = others
        .iter()
        .map(|(name, figure)| format!("{name} {figure}"))
        .collect();
    let (bound, limit, unit, is_met) = match target {
        Target::AtMost(limit, unit) => ("at most", limit, unit, result <= limit),
        Target::AtLeast(limit, unit) => ("at least", limit, unit, result >= limit),
    };
    let result = figure(result);
    let met = if is_met { "yes" } else { "no" };
    println!(
        "| {work} | {own} | {} | {result} {unit} | {bound} {limit} | {met} |",
        others.join("; ")
    );
}

/// With about three digits that matter.
pub fn figure(value: f64) -> String {
    let decimals = if value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

pub fn duration(seconds: f64) -> String {
    if seconds < 1.0 {
        format!("{} ms", figure(seconds * 1000.0))
    } else {
        format!("{} s", figure(seconds))
    }
}

pub fn rate(each_second: f64) -> String {
    format!("{}/s", figure(each_second))
}

pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

/// The median of what each returns. They take turns, so that all see the same machine.
pub fn medians<const N: usize>(
    rounds: u64,
    mut contenders: [&mut dyn FnMut() -> f64; N],
) -> [f64; N] {
    let mut results = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for (contender, results) in contenders.iter_mut().zip(&mut results) {
            results.push(contender());
        }
    }
    results.map(|mut results| {
        results.sort_by(f64::total_cmp);
        results[results.len() / 2]
    })
}
