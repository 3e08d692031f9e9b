//! The parsers of single values.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use proptest::prelude::*;

use super::*;

fn merged(extra: &[&str]) -> String {
    let defaults = Args::from_iter([("a", "1"), ("b-c", "2")]);
    ExtraArgs::parse(extra).unwrap().merge(defaults).to_command_line().join(" ")
}

#[test]
fn extra_arguments_replace_precede_or_follow_the_default() {
    assert_eq!(merged(&["--a=x=y", "new"]), "--b-c=2 --a=x=y --new=true");
    assert_eq!(merged(&["a+=3", "a-=-1", "a-=0"]), "--a=-1 --a=0 --a=1 --a=3 --b-c=2");
    assert_eq!(merged(&["b_c=x", "b-c=", "b-c=x"]), "--a=1 --b-c=x --b-c= --b-c=x");
}

#[test]
fn setting_an_argument_leaves_one_value_in_its_place() {
    let mut args = Args::from_iter([("a", "1"), ("b", "2"), ("a", "3")]);
    assert_eq!((args.get("a"), args.get_all("a")), (Some("3"), vec!["1", "3"]));
    assert_eq!(args.set("a", 4).to_command_line(), ["--a=4", "--b=2"]);
}

#[test]
fn durations_are_read_as_go_reads_them() {
    assert_eq!(parse_duration("1.5h"), Ok(Duration::from_mins(90)));
    assert_eq!(parse_duration(".5s500ms"), Ok(Duration::from_secs(1)));
    for text in ["", "5", "h", "1d", "-1h", "1h 2m", "1.2.3s", "2562048h", "999999999999999999999999999999999999999h"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn datastore_endpoints_take_the_forms_of_k3s() {
    let endpoint = |arguments: &str| server(&format!("--datastore-endpoint {arguments}")).unwrap().datastore.endpoint;
    assert_eq!(endpoint("sqlite://./db/state.db?_journal=WAL"), server("").unwrap().datastore.endpoint);
    assert_eq!(endpoint("sqlite:///srv/k.db"), DatastoreEndpoint::Sqlite("/srv/k.db".into()));
    assert_eq!(
        endpoint("http://a:2379,b:2380"),
        DatastoreEndpoint::Etcd(vec!["http://a:2379".into(), "http://b:2380".into()])
    );
    assert!("http://a,https://b".parse::<DatastoreEndpoint>().is_err());
}

/// What a parser accepts, it prints in a form that reads back the same.
fn reads_back<T: std::str::FromStr<Err = Invalid> + ToString + PartialEq + std::fmt::Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse(), Ok(value));
    }
}

proptest! {
    #![proptest_config(Config { cases: 2000, ..fixed_seed() })]

    #[test]
    fn no_parser_panics_and_each_reads_its_own_output(
        text in r"(https://|10\.0\.0\.0|::|:NoExecute|65535|[a-cA-C0-9]{1,3}|[-+=.,:/*_\[\] hsµ]){0,6}"
    ) {
        reads_back::<NodeName>(&text);
        reads_back::<DnsName>(&text);
        reads_back::<San>(&text);
        reads_back::<Label>(&text);
        reads_back::<Taint>(&text);
        reads_back::<Ranges>(&text);
        reads_back::<PortRange>(&text);
        reads_back::<ServerUrl>(&text);
        let _ = (parse_duration(&text), text.parse::<ExtraArg>(), text.parse::<DatastoreEndpoint>());
    }

    #[test]
    fn a_duration_is_the_sum_of_its_parts(hours in 0..100_000u64, minutes in 0..1000u64, millis in 0..5000u64) {
        let sum = Duration::from_hours(hours) + Duration::from_mins(minutes) + Duration::from_millis(millis);
        prop_assert_eq!(parse_duration(&format!("{hours}h{minutes}m{millis}ms")), Ok(sum));
    }

    #[test]
    fn a_range_has_a_tenth_address_exactly_when_it_has_room(v4: u32, v6: u128, bits in 0..=32u8) {
        let v4 = IpNet::from(Ipv4Net::new_assert(Ipv4Addr::from(v4), 32 - bits)).trunc();
        let v6 = IpNet::from(Ipv6Net::new_assert(Ipv6Addr::from(v6), 128 - bits)).trunc();
        let ranges: Ranges = format!("{v6}, {v4}").parse().unwrap();
        prop_assert_eq!(ranges.nth_addresses(10).len(), if bits >= 4 { 2 } else { 0 });
    }

    #[test]
    fn merging_keeps_all_that_the_user_gave(extra in prop::collection::vec(("[ab]", "[+-]?", "[0-9]"), 0..6)) {
        let given = ExtraArgs::parse(extra.iter().map(|(key, how, value)| format!("{key}{how}={value}"))).unwrap();
        let args = given.merge(Args::from_iter([("a", "default")]));
        let of = |wanted: &str| -> Vec<&str> {
            extra.iter().filter(|(key, how, _)| key == "a" && how == wanted).map(|(.., value)| value.as_str()).collect()
        };
        let middle = if of("").is_empty() { vec!["default"] } else { of("") };
        prop_assert_eq!(args.get_all("a"), [of("-"), middle, of("+")].concat());
    }
}
