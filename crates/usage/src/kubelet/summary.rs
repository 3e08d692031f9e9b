//! Reads the rates of CPU use in a kubelet's `/stats/summary`.

use serde::Deserialize;

use crate::figures::{Rates, Series};

#[derive(Deserialize)]
struct Summary {
    node: Member,
    pods: Option<Vec<Pod>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pod {
    pod_ref: Reference,
    containers: Option<Vec<Member>>,
}

#[derive(Deserialize)]
struct Reference {
    namespace: String,
    name: String,
}

#[derive(Deserialize)]
struct Member {
    #[serde(default)]
    name: String,
    cpu: Option<Cpu>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cpu {
    usage_nano_cores: Option<u64>,
}

/// Keeps only the series that are `wanted`.
pub(super) fn parse(text: &str, wanted: &[Series]) -> Result<Rates, String> {
    let summary: Summary = serde_json::from_str(text).or(Err("its summary is malformed"))?;
    let rate = |member: &Member| member.cpu.as_ref()?.usage_nano_cores;
    // A kubelet that has only one sample says 0, which no running node uses.
    let node = rate(&summary.node).filter(|rate| *rate > 0).map(|rate| (Series::NODE, rate));
    let containers = summary.pods.iter().flatten().flat_map(|Pod { pod_ref: pod, containers }| {
        let of = move |member: &Member| Some((Series::of(&pod.namespace, &pod.name, &member.name), rate(member)?));
        containers.iter().flatten().filter_map(of)
    });
    Ok(node.into_iter().chain(containers).filter(|(series, _)| wanted.binary_search(series).is_ok()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_rates_of_wanted_series_are_kept() {
        let text = r#"{"node": {"nodeName": "a", "cpu": {"usageNanoCores": 0}}, "pods": [
            {"podRef": {"namespace": "n", "name": "empty"}, "containers": null},
            {"podRef": {"namespace": "n", "name": "p"}, "containers": [
                {"name": "idle", "cpu": {"usageNanoCores": 0}}, {"name": "new", "cpu": {}},
                {"name": "other", "cpu": {"usageNanoCores": 5}}]}]}"#;
        let wanted = [Series::NODE, Series::of("n", "p", "idle"), Series::of("n", "p", "new")];
        assert_eq!(parse(text, &wanted), Ok(Rates::from([(wanted[1].clone(), 0)])));
        assert_eq!(parse(&text.replacen(": 0", ": 7", 1), &wanted).unwrap()[&Series::NODE], 7);
        assert!(parse(&text.replacen(": 0", ": -1", 1), &wanted).is_err());
    }
}
