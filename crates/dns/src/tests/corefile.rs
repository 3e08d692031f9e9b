//! Reading `coredns-custom`.

use proptest::prelude::*;
use proptest::sample::select;

use super::seeded;
use crate::custom::corefile::{Line, parse};
use crate::custom::{self, Custom};

fn read(key: &str, text: &str) -> (Custom, Vec<String>) {
    let (custom, problems) = custom::read(&[(key.to_owned(), text.to_owned())].into(), &[]);
    (custom, problems.iter().map(ToString::to_string).collect())
}

#[test]
fn each_thing_without_effect_is_named_with_its_line() {
    for (key, text, problem) in [
        ("a.override", "# first\n\ntemplate IN A {\n answer x\n}", "line 3: the directive `template`"),
        ("a.override", "forward . tls://192.0.2.1", "line 1: cannot forward to `tls://192.0.2.1`"),
        ("a.override", "forward . 192.0.2.1 {\n max_fails 3\n}", "line 2: the option `max_fails 3` of forward"),
        ("a.override", "forward . /etc/resolv.conf {\n force_tcp\n}", "line 2: the option `force_tcp`"),
        ("a.override", "forward .", "needs a zone and at least one address"),
        ("a.override", "cache 30 {\n prefetch 2\n}", "line 2: the option `prefetch 2` of cache"),
        ("a.override", "cache 30 example.org", "arguments of cache"),
        ("a.override", "hosts /srv/hosts", "the file `/srv/hosts` is not read"),
        ("a.override", "hosts {\n 192.0.2.1 a\n 192.0.2.300 b\n}", "line 3: `192.0.2.300` is neither"),
        ("a.override", "rewrite type ANY HINFO", "only `name"),
        ("a.override", "rewrite name regex ( b", "no regular expression"),
        ("a.override", "rewrite name regex (((a{99}){99}){99}) b", "no regular expression"),
        ("a.override", "rewrite name regex (a) {2}", "has no group {2}"),
        ("a.override", "rewrite name suffix a b answer", "after a rewrite comes"),
        ("a.override", "loop\r\n}\r\n", "line 2: this `}` closes nothing"),
        ("a.override", "loop \"\n", "line 1: this quotation mark"),
        ("a.override", &"a { ".repeat(100_000), "nested too deeply"),
        ("a.override", &"forward . 192.0.2.1\n".repeat(1001), "line 1001: there may be at most 1000"),
        ("a.override", &format!("rewrite name exact a b {}", "answer name a b ".repeat(1002)), "at most 1000"),
        ("a.override", &format!("hosts /dev/null {}", "0.0.0.0/1 ".repeat(100_000)), "at most 30000 zones"),
        (
            "a.override",
            &format!("hosts {{\n 192.0.2.1 {}\n}}", "a ".repeat(30_001)),
            "line 2: there may be at most 30000",
        ),
        ("a.server", ".:53 {\n loop\n}", "ends in .override"),
        ("a.server", "a:5353 {\n loop\n}", "`a:5353` is no zone"),
        ("a.server", "a {\n loop\n}\nA. {\n loop\n}", "line 4: the zone `A.` has a block already"),
        ("a.server", "forward . 192.0.2.1", "is not followed by a block"),
        ("Corefile", "", "only keys that end in"),
    ] {
        let (_, problems) = read(key, text);
        assert!(
            problems.len() == 1 && problems[0].starts_with(key) && problems[0].contains(problem),
            "{problem}: {problems:?}"
        );
    }
}

#[test]
fn zones_are_listed_as_people_write_them() {
    let (custom, problems) =
        read("a.server", "A.example:53,\n dns://b.example, 10.1.0.0/16 fd00::/7\n{\n loop\n reload\n loadbalance\n}");
    assert_eq!(problems, [""; 0]);
    assert_eq!(
        custom.servers[0].zones,
        ["a.example.", "b.example.", "1.10.in-addr.arpa.", "c.f.ip6.arpa.", "d.f.ip6.arpa."]
    );
}

fn tree() -> impl Strategy<Value = Vec<Line>> {
    let words = || prop::collection::vec(r##"[a-z.{}#" é]{0,6}"##, 1..4);
    let leaf = words().prop_map(|words| Line { words, ..Line::default() });
    let line = leaf.prop_recursive(3, 20, 4, move |inner| {
        (words(), prop::collection::vec(inner, 0..4)).prop_map(|(words, block)| Line { number: 0, words, block })
    });
    prop::collection::vec(line, 0..5)
}

/// Also gives each line its number.
fn write(lines: &mut [Line], end: &str, text: &mut String) {
    for line in lines {
        line.number = 1 + text.matches(end).count();
        for word in &line.words {
            let plain = !matches!(word.as_str(), "" | "{" | "}") && !word.contains(['#', '"', ' ']);
            *text += &if plain { format!("\t{word}") } else { format!(" \"{}\"", word.replace('"', "\\\"")) };
        }
        if !line.block.is_empty() {
            *text += &format!(" {{{end}");
            write(&mut line.block, end, text);
            *text += "}";
        }
        *text += end;
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn what_is_written_is_read_however_it_was_saved(
        mut lines in tree(),
        start in select(vec!["", "\u{feff}"]),
        end in select(vec!["\n", "\r\n", "\r", " # a { \"comment\n"]),
    ) {
        let mut text = start.to_owned();
        write(&mut lines, end, &mut text);
        prop_assert_eq!(parse(&text), Ok(lines));
    }

    #[test]
    fn no_text_is_a_panic_and_each_problem_has_a_line_of_the_text(
        words in prop::collection::vec(prop_oneof![
            9 => select(vec![
                "hosts", "forward", "rewrite", "name", "regex", "suffix", "answer", "auto", "cache", "ttl", "except", "policy",
                "fallthrough", ".", "a.b", "192.0.2.1", "::/0", "0.0.0.0/32", "(a)", "{1}", "30", "{\n", "\n}\n", "\n", "\n", "\"\"",
            ]).prop_map(str::to_owned),
            1 => "\\PC{0,4}",
        ], 0..16),
    ) {
        let text = words.join(" ");
        let data = [("a.override".to_owned(), text.clone()), ("b.server".to_owned(), format!("z {{ {text} }}"))].into();
        for problem in custom::read(&data, &[]).1 {
            prop_assert!((1..=1 + text.matches('\n').count()).contains(&problem.line));
        }
    }
}
