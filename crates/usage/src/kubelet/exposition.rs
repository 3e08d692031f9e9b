//! Reads a kubelet's `/metrics/resource`, which is in Prometheus's text format.

use std::collections::BTreeMap;

use crate::figures::{Sample, Samples, Series};

/// A node runs 110 pods unless it is told otherwise.
const MOST_SERIES: usize = 5000;
const LONGEST_NAME: usize = 253;
/// The year 9000, in milliseconds.
const LATEST: i64 = 221_845_392_000_000;

#[derive(Clone, Copy)]
enum Field {
    Cpu,
    Memory,
    Started,
}

#[derive(Default)]
struct Parts {
    cpu: Option<(f64, i64)>,
    memory: u64,
    started: Option<i64>,
}

/// A sample without a time counts as taken `now`, in Unix milliseconds. Errors do not quote the node.
pub(crate) fn parse(text: &str, now: i64) -> Result<Samples, String> {
    let mut found = BTreeMap::<Series, Parts>::new();
    for (index, line) in text.lines().enumerate() {
        let line = line.trim_start();
        let (name, rest) = line.split_at(line.find(['{', ' ', '\t']).unwrap_or(line.len()));
        let field = match name {
            "node_cpu_usage_seconds_total" | "container_cpu_usage_seconds_total" => Field::Cpu,
            "node_memory_working_set_bytes" | "container_memory_working_set_bytes" => Field::Memory,
            "container_start_time_seconds" => Field::Started,
            _ => continue,
        };
        let (series, value, at) = sample(name.starts_with("node_"), rest.trim_start())
            .ok_or_else(|| format!("line {} of its answer is malformed", index + 1))?;
        let parts = found.entry(series).or_default();
        match field {
            Field::Cpu => parts.cpu = Some((value, at.unwrap_or(now))),
            Field::Memory => parts.memory = value as u64,
            Field::Started => parts.started = Some(((value * 1000.0) as i64).min(LATEST)),
        }
        if found.len() > MOST_SERIES {
            return Err(format!("it reports more than {MOST_SERIES} containers"));
        }
    }
    let whole = |Parts { cpu, memory, started }| {
        cpu.filter(|_| memory > 0).map(|(cpu_seconds, at)| Sample { at, cpu_seconds, memory, started })
    };
    Ok(found.into_iter().map(|(series, parts)| (series, whole(parts))).collect())
}

/// From what follows a metric's name.
fn sample(is_node: bool, mut rest: &str) -> Option<(Series, f64, Option<i64>)> {
    let (mut namespace, mut pod, mut container) = ("", "", "");
    if let Some(labels) = rest.strip_prefix('{') {
        rest = labels.trim_start();
        while !rest.starts_with('}') {
            let (name, after) = rest.split_once('=')?;
            let (value, after) = quoted(after.trim_start())?;
            match name.trim_end() {
                "namespace" => namespace = value,
                "pod" => pod = value,
                "container" => container = value,
                _ => {}
            }
            rest = after.trim_start();
            rest = rest.strip_prefix(',').unwrap_or(rest).trim_start();
        }
        rest = &rest[1..];
    }
    let is_name = |name: &&str| (1..=LONGEST_NAME).contains(&name.len()) && !name.contains(['/', '\\']);
    let series = match is_node {
        true => Series::NODE,
        false => [namespace, pod, container].iter().all(is_name).then(|| Series::of(namespace, pod, container))?,
    };
    let mut words = rest.split_ascii_whitespace();
    let value = words.next()?.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0)?;
    let at = match words.next() {
        Some(word) => Some(word.parse().ok().filter(|at| (0..=LATEST).contains(at))?),
        None => None,
    };
    words.next().is_none().then_some((series, value, at))
}

/// The text between the quotes, still escaped, and what follows.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let (inner, mut is_escaped) = (text.strip_prefix('"')?, false);
    let end = inner.bytes().position(|byte| {
        let is_end = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_end
    })?;
    Some((&inner[..end], &inner[end + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KUBELETS: &str = r#"# HELP container_cpu_usage_seconds_total [STABLE] Cumulative cpu time
# TYPE container_cpu_usage_seconds_total counter
container_cpu_usage_seconds_total{container="web",namespace="shop",pod="web-1"} 4.5 1700000020000
container_cpu_usage_seconds_total{container="new",namespace="shop",pod="web-2"} 0.1 1700000020000
container_memory_working_set_bytes{container="web",namespace="shop",pod="web-1"} 1.2288e+07 1700000020000
container_start_time_seconds{container="web",namespace="shop",pod="web-1"} 1.7e+09
node_cpu_usage_seconds_total 357.25
node_cpu_usage_seconds_total_of_another_kind NaN
node_memory_working_set_bytes 1.616273408e+09 1700000021000
pod_cpu_usage_seconds_total{namespace="shop",pod="web-1"} 4.6 1700000020000
"#;

    #[test]
    fn a_kubelets_answer_is_read_and_half_a_sample_is_none() {
        let web =
            Sample { at: 1_700_000_020_000, cpu_seconds: 4.5, memory: 12_288_000, started: Some(1_700_000_000_000) };
        let node = Sample { at: 5, cpu_seconds: 357.25, memory: 1_616_273_408, started: None };
        let wanted = Samples::from([
            (Series::NODE, Some(node)),
            (Series::of("shop", "web-1", "web"), Some(web)),
            (Series::of("shop", "web-2", "new"), None),
        ]);
        assert_eq!(parse(KUBELETS, 5), Ok(wanted));
    }

    #[test]
    fn nonsense_and_excess_are_refused() {
        for rest in ["NaN", "+Inf", "-1", "1 -5", "1 9223372036854775807", "1 2 3", "{a=\"b} 1", ""] {
            let text = format!("\nnode_cpu_usage_seconds_total {rest}");
            assert_eq!(parse(&text, 0), Err("line 2 of its answer is malformed".into()), "{rest}");
        }
        let line =
            |pod: &str| format!("container_start_time_seconds{{container=\"c\",namespace=\"n\",pod=\"{pod}\"}} 1\n");
        for pod in ["", "a/b", &"a".repeat(254)] {
            assert!(parse(&line(pod), 0).is_err(), "{pod}");
        }
        let many = |count| (0..count).map(|number: usize| line(&number.to_string())).collect::<String>();
        assert!(parse(&many(MOST_SERIES), 0).is_ok() && parse(&many(MOST_SERIES + 1), 0).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_the_labels_order_and_company_the_sample_comes_back(
            names in prop::array::uniform3("[a-z0-9.-]{1,20}"),
            noise in r#"[a-z=,{} "\\é]{0,12}"#,
            turn in 0..4_usize,
            cpu_seconds in 0.0..1e9_f64,
            memory in 1..1_u64 << 50,
            at in 0..LATEST,
        ) {
            let [namespace, pod, container] = &names;
            let noise = format!("{noise} pod=\"other\"").replace('\\', "\\\\").replace('"', "\\\"");
            let mut labels = [("namespace", namespace), ("pod", pod), ("container", container), ("old_pod", &noise)];
            labels.rotate_left(turn);
            let labels = labels.map(|(name, value)| format!("{name}=\"{value}\"")).join(",");
            let text = format!(
                "container_memory_working_set_bytes{{{labels},}} {memory} {at}\r\n\
                 container_cpu_usage_seconds_total{{{labels}}} {cpu_seconds:e} {at}"
            );
            let sample = Sample { at, cpu_seconds, memory, started: None };
            prop_assert_eq!(parse(&text, 0), Ok(Samples::from([(Series::of(namespace, pod, container), Some(sample))])));
        }

        #[test]
        fn a_damaged_answer_gives_an_error_or_sane_samples(
            from in 0..KUBELETS.len(),
            length in 0..40_usize,
            filler in r#"[-e0-9{}=,"\\ \né]{0,8}"#,
        ) {
            let text = format!("{}{filler}{}", &KUBELETS[..from], &KUBELETS[(from + length).min(KUBELETS.len())..]);
            for sample in parse(&text, 0).unwrap_or_default().into_values().flatten() {
                prop_assert!(sample.cpu_seconds.is_finite() && sample.cpu_seconds >= 0.0 && sample.memory > 0);
                prop_assert!((0..=LATEST).contains(&sample.at));
            }
        }
    }
}
