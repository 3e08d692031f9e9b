use proptest::prelude::*;
use serde_json::{Value, json};

use crate::api::Refusal;
use crate::object::owner_hash;
use crate::parse::{Fault, parse};

const HEAD: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: one\n";
const TWO: &str = "# A comment\n---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: one\ndata:\n  text: |\n    Grüße\n    \
                   again\n---\n---\n# Nothing\n--- # The next\napiVersion: v1\nkind: Namespace\nmetadata: {name: two}\n";

fn values(bytes: impl AsRef<[u8]>) -> Vec<Value> {
    let objects = parse(bytes.as_ref(), false).unwrap().objects;
    objects.iter().map(|object| serde_json::from_str(&object.json).unwrap()).collect()
}

fn fault(text: impl AsRef<[u8]>) -> Fault {
    parse(text.as_ref(), false).unwrap_err()
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(order).collect()
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let expected = values(TWO);
    assert_eq!((expected.len(), &expected[0]["data"]["text"]), (2, &json!("Grüße\nagain\n")));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": expected});
    for saved in [
        TWO.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{TWO}").into_bytes(),
        TWO.replace("--- #", "\u{feff}--- #").into_bytes(),
        utf16(&TWO.replace('\n', "\r\n"), u16::to_le_bytes),
        utf16(TWO, u16::to_be_bytes),
        TWO.trim_end().into(),
        format!("{TWO}...\n---\n\n").into_bytes(),
        format!("{list:#}").replace("  ", "\t").into_bytes(),
        utf16(&format!("{list:#}"), u16::to_le_bytes),
        format!("{:#}\n{}", expected[0], expected[1]).into_bytes(),
        format!("{}\n---\n{}", expected[0], expected[1]).into_bytes(),
    ] {
        assert_eq!(values(&saved), expected, "{}", String::from_utf8_lossy(&saved));
    }
}

/// The values are those that kubectl 1.34 gives.
#[test]
fn words_and_merges_mean_what_they_mean_to_kubectl() {
    let spec = "spec:\n  numbers: [0644, 0o17, 0x1F, -0b11, 1_000, 089, 1e3, 2.0, .5, +7]\n  \
                switches: [yes, No, on, OFF, y, n, ~, !!bool 'yes']\n  \
                text: ['0644', yEs, 1:30, 2001-12-14, 1.2.3, 100m, =, '-', -inf, 0x, !!str 5, !!binary aGk=]\n  \
                keys: {80: a, yes: b, k: 1, k: 2}\n  base: &base {a: 1, b: 1}\n  \
                merged: {a: 0, <<: [*base, {b: 2, c: 2}], c: 3}\n";
    let expected = json!({
        "numbers": [420, 15, 31, -3, 1000, 89, 1000, 2, 0.5, 7],
        "switches": [true, false, true, false, true, false, null, true],
        "text": ["0644", "yEs", "1:30", "2001-12-14", "1.2.3", "100m", "=", "-", "-inf", "0x", "5", "hi"],
        "keys": {"80": "a", "true": "b", "k": 2},
        "base": {"a": 1, "b": 1},
        "merged": {"a": 1, "b": 1, "c": 3},
    });
    assert_eq!(values(format!("{HEAD}{spec}"))[0]["spec"], expected);
}

#[test]
fn only_an_empty_list_says_that_there_are_no_objects() {
    for blank in ["", "\u{feff}", "# All gone\n", "---\n\n---\n"] {
        assert!(parse(blank.as_bytes(), false).unwrap().is_blank());
    }
    assert!(!parse(b"{apiVersion: v1, kind: List, items: []}", false).unwrap().is_blank());
    assert!(fault("apiVersion: v1\nkind: List\nitems:\n").message.contains("no items"));
}

#[test]
fn a_typed_list_gives_its_kind_and_a_named_one_is_an_object() {
    let typed = values("apiVersion: v1\nkind: ConfigMapList\nitems:\n- metadata: {name: a}\n");
    assert_eq!(typed, [json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}})]);
    assert_eq!(values("{apiVersion: a.test/v1, kind: AllowList, metadata: {name: a}, items: [1]}")[0]["items"][0], 1);
}

#[test]
fn a_fault_has_its_line_and_its_cause() {
    for (text, line, cause) in [
        (format!("{HEAD}data:\n\ta: b\n"), 6, "tab"),
        (HEAD.replace(": ", ":\u{a0}"), 1, "no-break space"),
        ("// The shop\n{\n  \"kind\": \"Pod\"\n}".into(), 1, "`//` comment"),
        (format!("{HEAD}{HEAD}"), 5, "`---`"),
        (format!("{HEAD}---\n\napiVersion: v1\nkind: Pod\n"), 7, "metadata.name"),
        (format!("{HEAD}data:\n  a: {{{{ .Values.a }}}}\n"), 6, "template"),
        (format!("{HEAD}data:\n  a: *nowhere\n"), 6, "anchor"),
        (format!("{HEAD}data:\n  a: .inf\n"), 6, "finite"),
        (format!("{HEAD}  namespace: ../kube-system\n"), 1, "namespace"),
        (HEAD.replace("one", "../secrets/one"), 1, "'/'"),
        (HEAD.replace("v1", "v1/../x"), 1, "apiVersion"),
        ("kind: List\nitems:\n- {apiVersion: v1, kind: Pod, metadata: {name: a}}\n- kind: Pod\n".into(), 4, "lacks"),
        ("{\"kind\": \"List\", \"items\": [\n\n{\"kind\": \"Pod\"}]}".into(), 3, "lacks"),
        ("<html>Not Found</html>".into(), 1, "no Kubernetes object"),
        (format!("{HEAD}\0\0"), 5, "UTF-8"),
    ] {
        let fault = fault(&text);
        assert!(fault.line == line && fault.message.contains(cause), "{fault:?} for\n{text}");
    }
    assert_eq!(fault(b"a: b\nc: caf\xe9\n").line, 2);
    let fault = parse(b"{\n\"kind\": \"Pod\"\n\"metadata\": {}}", true).unwrap_err();
    assert!(fault.line == 3 && fault.message.contains("JSON"), "{fault:?}");
}

#[test]
fn what_is_over_a_limit_is_refused() {
    let level = |at: usize| format!("a{}: &a{0} [{}]\n", at + 1, format!("*a{at},").repeat(10));
    let bomb = format!("a0: &a0 {}\n{}", "x".repeat(1000), (0..12).map(level).collect::<String>());
    assert!(fault(bomb).message.contains("aliases"));
    assert!(fault(format!("a: {}{}", "[".repeat(130), "]".repeat(130))).message.contains("nest"));
    for endless in [format!("a: {}", "[".repeat(100_000)), "- ".repeat(100_000)] {
        assert!(fault(endless).message.contains("nest over 120"));
    }
    assert!(parse(format!("{{\"a\": {}", "[".repeat(100_000)).as_bytes(), true).is_err());
    assert!(fault(format!("{HEAD}---\n").repeat(2001)).message.contains("over 2000 objects"));
    let copied_into_each_item = json!({"apiVersion": "v".repeat(1000), "kind": "ListList", "items": [{"items": []}]});
    assert!(fault(copied_into_each_item.to_string()).message.contains("lacks apiVersion"));
}

#[test]
fn no_fault_quotes_a_secret() {
    let head = "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\n";
    for value in
        ["!hunter2", "*hunter2", "@hunter2", "'hunter2", "hunter2: x", "hunter2!", "[hunter2]", "!!int hunter2"]
    {
        let Fault { message, .. } = fault(format!("{head}data:\n  a: {value}\n"));
        assert!(!message.contains("hunter") && !message.contains('@'), "{message}");
    }
    let refusal = Refusal { code: 422, message: "Invalid value: hunter2".into(), fields: vec!["data[a]".into()] };
    let message = refusal.without_values();
    assert!(message.contains("data[a]") && !message.contains("hunter2"), "{message}");
}

#[test]
fn a_patch_has_k3s_marks_and_nothing_that_the_api_sets() {
    let text = "apiVersion: v1\nkind: Secret\nmetadata: {name: a, uid: b, resourceVersion: '1', labels: null}\n\
                data: {a: YQ==, b: YQ==}\nstringData: {b: b}\ntype: \"\\x85\"\n";
    let patch = parse(text.as_bytes(), false).unwrap().objects[0].patch("coredns").unwrap();
    let expected = json!({
        "apiVersion": "v1", "kind": "Secret", "data": {"a": "YQ==", "b": "Yg=="}, "type": "\u{85}",
        "metadata": {"name": "a", "labels": {"objectset.rio.cattle.io/hash": owner_hash("coredns")}, "annotations": {
            "objectset.rio.cattle.io/id": "",
            "objectset.rio.cattle.io/owner-gvk": "k3s.cattle.io/v1, Kind=Addon",
            "objectset.rio.cattle.io/owner-name": "coredns",
            "objectset.rio.cattle.io/owner-namespace": "kube-system",
        }},
    });
    assert_eq!((serde_json::from_str::<Value>(&patch).unwrap(), patch.is_ascii()), (expected, true));
    assert_eq!(owner_hash("coredns"), "bce283298811743a0386ab510f2f67ef74240c57");
}

fn any_value() -> impl Strategy<Value = Value> {
    let text = "[ -~äß\n]{0,12}";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text.prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 24, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(text, inner, 0..4).prop_map(|entries| entries.into_iter().collect::<Value>()),
        ]
    })
}

/// In block style, with JSON's quotes.
fn block(value: &Value, depth: usize) -> String {
    let line = |head: String, inner| format!("\n{}{head}{}", "  ".repeat(depth), block(inner, depth + 1));
    match value {
        Value::Array(items) if !items.is_empty() => items.iter().map(|item| line("-".into(), item)).collect(),
        Value::Object(map) if !map.is_empty() => {
            map.iter().map(|(key, v)| line(format!("{}:", json!(key)), v)).collect()
        }
        _ => format!(" {value}"),
    }
}

proptest! {
    #![proptest_config(super::quick())]

    #[test]
    fn objects_come_back_from_yaml_and_json(specs in prop::collection::vec(any_value(), 1..4), form in 0..4) {
        let object = |spec| json!({"apiVersion": "a.test/v1", "kind": "A", "metadata": {"name": "a"}, "spec": spec});
        let objects: Vec<_> = specs.into_iter().map(object).collect();
        let yaml: String = objects.iter().map(|object| format!("---{}\n", block(object, 0))).collect();
        let list = json!({"kind": "List", "items": objects});
        let saved = match form {
            0 => yaml.into_bytes(),
            1 => utf16(&yaml.replace('\n', "\r\n"), u16::to_le_bytes),
            2 => block(&list, 0).into_bytes(),
            _ => format!("{list:#}").into_bytes(),
        };
        prop_assert_eq!(values(saved), objects);
    }

    #[test]
    fn a_damaged_file_gives_objects_or_one_of_its_lines(
        at in 0..TWO.len(), is_cut in any::<bool>(), noise in "[-:&*!<>|{}\\[\\],'\"#%? \t\na1]{0,8}",
    ) {
        let rest = if is_cut { &[][..] } else { &TWO.as_bytes()[at..] };
        let bytes = [&TWO.as_bytes()[..at], noise.as_bytes(), rest].concat();
        match parse(&bytes, false) {
            Ok(manifest) => prop_assert!(manifest.objects.iter().all(|object| object.patch("a").is_ok())),
            Err(fault) => prop_assert!((1..=bytes.split(|byte| *byte == b'\n').count()).contains(&fault.line)),
        }
    }
}

#[test]
fn a_number_in_place_of_text_is_told_to_be_quoted() {
    let explained = |value: &str, is_secret| {
        let message = format!(".data.a: expected string, got &value.valueUnstructured{{Value:{value}}}");
        Refusal { code: 500, message, fields: Vec::new() }.explained(is_secret)
    };
    assert!(explained("1234", false).contains("1234") && explained("true", false).ends_with("in quotes"));
    assert!(!explained("1234", true).contains("1234") && explained("1234", true).ends_with("in quotes"));
    assert!(!explained("map[string]interface {}{}", false).contains("quotes"));
}
