use std::{collections::BTreeSet, f64::consts::PI};

use runyard_proto::{distribution::Kind, *};

use crate::sampling::{Observation, Outcome, Values, propose, trial_count};

fn drawn(kind: Kind, log: bool, q: f64) -> Distribution {
    Distribution {
        kind: Some(kind),
        log,
        q,
    }
}

fn uniform(min: f64, max: f64) -> Kind {
    Kind::Uniform(Uniform { min, max })
}

fn choice(values: &[&str]) -> Distribution {
    let values = values
        .iter()
        .map(|text| Alternative {
            text: (*text).into(),
            ..Default::default()
        })
        .collect();
    drawn(Kind::Choice(Choice { values }), false, 0.0)
}

fn sweep(
    algorithm: SamplingAlgorithm,
    seed: u64,
    space: impl IntoIterator<Item = Distribution>,
) -> SweepJob {
    SweepJob {
        search_space: ('a'..).map(String::from).zip(space).collect(),
        sampling: Some(Sampling {
            algorithm: algorithm.into(),
            seed: Some(seed),
            log_base: 0.0,
        }),
        objective: Some(Objective {
            primary_metric: "loss".into(),
            minimize: true,
        }),
        limits: Some(TrialLimits {
            max_total: 1000,
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn samples(sweep: &SweepJob, count: u64) -> Vec<Values> {
    (0..count)
        .map(|number| propose(sweep, number, &[]).1)
        .collect()
}

#[test]
fn each_distribution_has_its_quantiles() {
    let normal = || {
        Kind::Normal(Normal {
            mu: 1.0,
            sigma: 2.0,
        })
    };
    let cases = [
        (drawn(uniform(2.0, 6.0), false, 0.0), [3.0, 4.0, 5.0]),
        (
            drawn(uniform(0.0, 4.0), true, 0.0),
            [1f64.exp(), 2f64.exp(), 3f64.exp()],
        ),
        (drawn(uniform(0.0, 4.0), true, 5.0), [5.0, 5.0, 20.0]),
        (drawn(normal(), false, 0.0), [-0.349, 1.0, 2.349]),
        (drawn(normal(), false, 1.0), [0.0, 1.0, 2.0]),
        (drawn(normal(), true, 0.0), [0.705, 1f64.exp(), 10.475]),
        (drawn(Kind::RandintUpper(5), false, 0.0), [1.0, 2.0, 3.0]),
    ];
    for (distribution, quartiles) in cases {
        for algorithm in [SamplingAlgorithm::Random, SamplingAlgorithm::Sobol] {
            let sweep = sweep(algorithm, 1, [distribution.clone()]);
            let mut all: Vec<f64> = samples(&sweep, 20_000)
                .iter()
                .map(|values| values["a"].parse().unwrap())
                .collect();
            all.sort_by(f64::total_cmp);
            let measured = [all[5000], all[10_000], all[15_000]];
            for (found, wanted) in measured.into_iter().zip(quartiles) {
                assert!(
                    (found - wanted).abs() < 0.06 * wanted.abs().max(1.0),
                    "{found} for {wanted} in {distribution:?}"
                );
            }
        }
    }
}

#[test]
fn rounded_values_print_as_a_person_would_write_them() {
    let space = [
        drawn(uniform(-0.1, 0.3), false, 0.1),
        drawn(uniform(16.0, 48.0), false, 16.0),
    ];
    let all = samples(&sweep(SamplingAlgorithm::Random, 0, space), 300);
    let seen = |name: &str| {
        all.iter()
            .map(|values| values[name].as_str())
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(seen("a"), ["-0.1", "0", "0.1", "0.2", "0.3"].into());
    assert_eq!(seen("b"), ["16", "32", "48"].into());
}

#[test]
fn a_seed_repeats_its_trials_and_sobol_leaves_no_gap() {
    let of = |algorithm, seed| {
        samples(
            &sweep(algorithm, seed, [drawn(uniform(0.0, 16.0), false, 0.0)]),
            16,
        )
    };
    assert_eq!(
        of(SamplingAlgorithm::Random, 2),
        of(SamplingAlgorithm::Random, 2)
    );
    assert!(
        of(SamplingAlgorithm::Random, 2)
            .iter()
            .all(|values| !of(SamplingAlgorithm::Random, 3).contains(values))
    );
    let cells: BTreeSet<_> = of(SamplingAlgorithm::Sobol, 5)
        .iter()
        .map(|values| values["a"].parse::<f64>().unwrap() as u32)
        .collect();
    assert!(cells.into_iter().eq(0..16));
}

#[test]
fn a_grid_has_each_combination_once_with_nested_choices_too() {
    let model = |fields: Vec<(&str, Distribution)>| Alternative {
        fields: fields
            .into_iter()
            .map(|(name, distribution)| (name.into(), distribution))
            .collect(),
        ..Default::default()
    };
    let models = vec![
        model(vec![
            ("kind", choice(&["tree"])),
            ("depth", choice(&["2", "3"])),
        ]),
        model(vec![("kind", choice(&["linear"]))]),
    ];
    let grid = sweep(
        SamplingAlgorithm::Grid,
        0,
        [
            drawn(Kind::Choice(Choice { values: models }), false, 0.0),
            choice(&["x", "007"]),
        ],
    );
    let all = samples(&grid, trial_count(&grid));
    let shown: BTreeSet<_> = all
        .iter()
        .map(|values| format!("{} {} {}", values["a.kind"], values["a.depth"], values["b"]))
        .collect();
    assert_eq!(all.len(), 6);
    assert!(shown.iter().eq([
        "linear  007",
        "linear  x",
        "tree 2 007",
        "tree 2 x",
        "tree 3 007",
        "tree 3 x"
    ]));
    assert_eq!(all[0]["a"], r#"{"depth":2,"kind":"tree"}"#);
}

/// The best loss of 50 trials, of which `at_once` are proposed before any of them has a result.
fn search(sweep: &SweepJob, at_once: usize, loss: fn(&[f64]) -> f64) -> f64 {
    let mut tried: Vec<Observation> = Vec::new();
    let mut losses = Vec::new();
    for number in 0..50 {
        let (point, values) = propose(sweep, number, &tried);
        let numbers: Vec<_> = values
            .values()
            .map(|value| value.parse().unwrap())
            .collect();
        losses.push(loss(&numbers));
        tried.push(Observation {
            point,
            result: Outcome::Pending,
        });
        if let Some(ended) = tried.len().checked_sub(at_once) {
            tried[ended].result = Outcome::Score(losses[ended]);
        }
    }
    losses.into_iter().fold(f64::INFINITY, f64::min)
}

/// Each test function is shifted so that its minimum is 0.
fn branin(x: &[f64]) -> f64 {
    (x[1] - 5.1 / (4.0 * PI * PI) * x[0] * x[0] + 5.0 / PI * x[0] - 6.0).powi(2)
        + 10.0 * (1.0 - 1.0 / (8.0 * PI)) * x[0].cos()
        + 10.0
        - 0.397_887
}

fn hartmann(x: &[f64]) -> f64 {
    let wells = [
        (1.0, [3.0, 10.0, 30.0], [0.3689, 0.1170, 0.2673]),
        (1.2, [0.1, 10.0, 35.0], [0.4699, 0.4387, 0.7470]),
        (3.0, [3.0, 10.0, 30.0], [0.1091, 0.8732, 0.5547]),
        (3.2, [0.1, 10.0, 35.0], [0.0381, 0.5743, 0.8828]),
    ];
    let depth = |(weight, steep, at): (f64, [f64; 3], [f64; 3])| {
        let distance: f64 = (0..3).map(|i| steep[i] * (x[i] - at[i]).powi(2)).sum();
        weight * (-distance).exp()
    };
    3.86278 - wells.into_iter().map(depth).sum::<f64>()
}

fn rosenbrock(x: &[f64]) -> f64 {
    x.windows(2)
        .map(|pair| 100.0 * (pair[1] - pair[0] * pair[0]).powi(2) + (1.0 - pair[0]).powi(2))
        .sum()
}

/// `cargo test bayesian -- --nocapture` prints the figures.
#[test]
fn bayesian_sampling_beats_random_on_three_standard_functions() {
    type Case = (&'static str, fn(&[f64]) -> f64, &'static [(f64, f64)]);
    let cases: [Case; 3] = [
        ("Branin", branin, &[(-5.0, 10.0), (0.0, 15.0)]),
        ("Hartmann 3", hartmann, &[(0.0, 1.0); 3]),
        ("Rosenbrock 4", rosenbrock, &[(-2.048, 2.048); 4]),
    ];
    for (name, loss, bounds) in cases {
        let space = || {
            bounds
                .iter()
                .map(|(min, max)| drawn(uniform(*min, *max), false, 0.0))
        };
        let bests = |algorithm, at_once| {
            (0..20)
                .map(|seed| search(&sweep(algorithm, seed, space()), at_once, loss))
                .collect::<Vec<_>>()
        };
        let median = |bests: &[f64]| {
            let mut sorted = bests.to_vec();
            sorted.sort_by(f64::total_cmp);
            sorted[9].midpoint(sorted[10])
        };
        let random = bests(SamplingAlgorithm::Random, 1);
        for at_once in [1, 4] {
            let bayesian = bests(SamplingAlgorithm::Bayesian, at_once);
            let wins = bayesian
                .iter()
                .zip(&random)
                .filter(|(ours, theirs)| ours < theirs)
                .count();
            eprintln!(
                "{name}, {at_once} at once: median {:.2e} against {:.2e}, better for {wins} of 20 seeds",
                median(&bayesian),
                median(&random)
            );
            assert!(median(&bayesian) < median(&random) / 2.0);
            assert!(wins >= 15);
        }
    }
}

#[test]
fn bayesian_sampling_repeats_no_trial_while_others_are_left() {
    let sweep = sweep(
        SamplingAlgorithm::Bayesian,
        0,
        [
            choice(&["x", "y", "z"]),
            drawn(uniform(1.0, 4.0), false, 1.0),
        ],
    );
    let outcomes = [
        Outcome::Score(1.0),
        Outcome::Failed,
        Outcome::Score(1.0),
        Outcome::Score(f64::INFINITY),
    ];
    let mut tried = Vec::new();
    let mut seen = BTreeSet::new();
    for number in 0..14 {
        let (point, values) = propose(&sweep, number, &tried);
        assert_eq!(seen.insert(values), number < 12);
        tried.push(Observation {
            point,
            result: outcomes[number as usize % 4],
        });
    }
}
