use proptest::prelude::*;

use super::*;

const RELEASE: Supported = Supported { oldest: Minor(40), newest: Minor(43) };

fn survey(cluster: u16, server: u16, kubelet: u16) -> Survey {
    let member = |name: &str, minor| Some(Member { name: name.into(), minor: Minor(minor) });
    Survey { cluster: Minor(cluster), oldest_server: member("s2", server), oldest_kubelet: member("a1", kubelet) }
}

fn server(asked: Option<u16>, own: Option<u16>, survey: &Survey) -> Result<u16, Refusal> {
    for_server(asked.map(Minor), own.map(Minor), survey).map(|minor| minor.0)
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, Refusal>, phrases: &[&str]) {
    let text = outcome.unwrap_err().to_string();
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{text}");
}

#[test]
fn a_server_is_not_moved_unasked_and_a_new_one_follows_the_cluster() {
    assert_eq!(server(None, Some(40), &survey(40, 40, 40)), Ok(40));
    assert_eq!(server(None, Some(40), &survey(41, 40, 40)), Ok(40));
    assert_eq!(server(None, None, &survey(41, 40, 40)), Ok(41));
}

#[test]
fn skipping_a_minor_is_refused_with_the_next_step() {
    assert_eq!(server(Some(41), Some(40), &survey(40, 40, 40)), Ok(41));
    refused(server(Some(42), Some(40), &survey(40, 40, 40)), &["skip", "--kubernetes-version 1.41 first"]);
    refused(server(Some(42), None, &survey(40, 40, 40)), &["skip"]);
    refused(check_step(Minor(40), Minor(43)), &["--kubernetes-version 1.41 first"]);
    refused(check_step(Minor(43), Minor(40)), &["--kubernetes-version 1.42 first"]);
    assert_eq!(check_step(Minor(41), Minor(40)), Ok(()));
}

#[test]
fn a_server_goes_back_only_with_its_datastore() {
    refused(server(Some(40), Some(41), &survey(41, 40, 40)), &["coracle snapshot restore", "version 1.41"]);
    refused(server(Some(40), None, &survey(41, 41, 40)), &["coracle snapshot restore"]);
    assert_eq!([Some(40), None].map(|asked| server(asked, Some(41), &survey(40, 40, 40))), [Ok(40), Ok(40)]);
}

#[test]
fn servers_stay_within_one_minor_and_kubelets_within_three() {
    refused(server(Some(42), Some(41), &survey(41, 40, 41)), &["server s2 is on Kubernetes 1.40", "delete node s2"]);
    refused(server(None, Some(40), &survey(42, 42, 42)), &["give it --kubernetes-version 1.42"]);
    assert_eq!(server(Some(42), Some(40), &survey(42, 42, 42)), Ok(42));
    assert_eq!(server(Some(43), Some(42), &survey(42, 42, 40)), Ok(43));
    refused(server(Some(43), Some(42), &survey(42, 42, 39)), &["node a1 is on Kubernetes 1.39"]);
    // What a kubelet says of itself cannot keep a server from restarting.
    assert_eq!(server(Some(42), Some(42), &survey(42, 42, 1)), Ok(42));
}

#[test]
fn an_agent_is_never_ahead_of_the_oldest_server() {
    refused(check_agent(Minor(41), &survey(41, 40, 40)), &["the server s2 is on 1.40", "--kubernetes-version 1.40"]);
    refused(check_agent(Minor(41), &Survey::level(Minor(40))), &["its cluster is on 1.40"]);
    refused(check_agent(Minor(39), &survey(43, 43, 43)), &["--kubernetes-version 1.40 or later"]);
    assert_eq!(check_agent(Minor(40), &survey(43, 42, 40)), Ok(()));
}

#[test]
fn a_minor_that_the_release_lacks_is_refused_with_the_way_forward() {
    let take_over = |on, asked: Option<u16>| RELEASE.take_over(Minor(on), asked.map(Minor));
    assert_eq!([take_over(41, None), take_over(39, Some(40))], [Ok(Minor(41)), Ok(Minor(40))]);
    refused(take_over(39, None), &["no longer runs Kubernetes 1.39", "--kubernetes-version 1.40"]);
    refused(take_over(38, Some(40)), &["earlier releases, to 1.39 at least"]);
    refused(take_over(44, None), &["install a release that has 1.44"]);
    refused(take_over(43, Some(44)), &["runs 1.40 to 1.43"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(8),
        failure_persistence: None,
        ..Default::default()
    })]

    /// Machines 0 to 2 are servers, each with a kubelet.
    #[test]
    fn no_order_of_requests_breaks_the_skew_policy(requests in prop::collection::vec((0..5usize, -2..=2i16), 0..200)) {
        let mut minors = [1000u16; 5];
        let (oldest, newest) = (|of: &[u16]| *of.iter().min().unwrap(), |of: &[u16]| *of.iter().max().unwrap());
        for (machine, change) in requests {
            let (own, asked) = (minors[machine], minors[machine].saturating_add_signed(change));
            let now = survey(newest(&minors[..3]), oldest(&minors[..3]), oldest(&minors));
            minors[machine] = match machine {
                0..3 => server(Some(asked), Some(own), &now).unwrap_or(own),
                _ => check_step(Minor(own), Minor(asked)).and(check_agent(Minor(asked), &now)).map_or(own, |()| asked),
            };
            let (servers, agents) = minors.split_at(3);
            prop_assert!(minors[machine].abs_diff(own) <= 1 && (machine >= 3 || minors[machine] >= own));
            prop_assert!(newest(servers) - oldest(servers) <= 1 && newest(servers) - oldest(&minors) <= 3);
            prop_assert!(newest(agents) <= oldest(servers));
        }
    }
}
