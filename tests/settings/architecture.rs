//! Holds the crates to their rows in the table of docs/architecture.md.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

/// The rows whose crates may import one another.
const OPEN_ROWS: [&str; 2] = ["plumbing", "base"];

/// By its directory's name, each crate with those of ours that it imports.
type Imports = BTreeMap<String, Vec<String>>;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

/// Each crate of the table with its row, from the top.
fn rows(page: &str) -> Vec<(&str, &str)> {
    let section = page.lines().skip_while(|line| *line != "## Crates");
    let table = section.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let (mut rows, mut row) = (Vec::new(), "");
    for line in table.skip(2) {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        if !cells[1].is_empty() {
            row = cells[1];
        }
        rows.extend(cells[2].split(',').map(|name| (name.trim_matches([' ', '`']), row)));
    }
    rows
}

/// Normal and build dependencies, for any target. Ours are known by their paths, which no renaming hides.
fn imports_of(manifest: &Table, workspace: &Value) -> Vec<String> {
    let targets = manifest.get("target").and_then(Value::as_table).into_iter().flat_map(Table::values);
    let sections = targets.filter_map(Value::as_table).chain([manifest]);
    let lists = sections.flat_map(|section| [section.get("dependencies"), section.get("build-dependencies")]);
    let ours = |(name, entry): (&String, &Value)| {
        let entry = if entry.get("workspace").is_some() { &workspace["dependencies"][name] } else { entry };
        Some(Path::new(entry.get("path")?.as_str()?).file_name()?.to_str()?.to_owned())
    };
    lists.flatten().filter_map(Value::as_table).flatten().filter_map(ours).collect()
}

fn imports() -> Imports {
    let top: Table = read("Cargo.toml").parse().unwrap();
    let entries = fs::read_dir(root().join("crates")).unwrap().map(Result::unwrap);
    let of_crate = |entry: fs::DirEntry| {
        let manifest = read(entry.path().join("Cargo.toml")).parse().unwrap();
        (entry.file_name().into_string().unwrap(), imports_of(&manifest, &top["workspace"]))
    };
    entries.filter(|entry| entry.path().is_dir()).map(of_crate).collect()
}

fn faults(rows: &[(&str, &str)], imports: &Imports) -> Vec<String> {
    let row_of = |name: &str| rows.iter().find(|(listed, _)| *listed == name).map(|(_, row)| *row);
    let depth = |row: &str| rows.iter().position(|(_, listed)| *listed == row);
    let mut faults = Vec::new();
    for (index, (name, _)) in rows.iter().enumerate() {
        if !imports.contains_key(*name) {
            faults.push(format!("{name} has a row, and is no crate"));
        }
        if rows[..index].iter().any(|(earlier, _)| earlier == name) {
            faults.push(format!("{name} is listed twice"));
        }
    }
    for (name, imported) in imports {
        let Some(row) = row_of(name) else {
            faults.push(format!("{name} has no row"));
            continue;
        };
        for (other, theirs) in imported.iter().filter_map(|other| Some((other, row_of(other)?))) {
            let is_allowed = if theirs == row { OPEN_ROWS.contains(&row) } else { depth(theirs) > depth(row) };
            if !is_allowed {
                faults.push(format!("{name} ({row}) imports {other} ({theirs})"));
            }
        }
    }
    faults
}

#[test]
fn every_crate_has_a_row_and_keeps_to_it() {
    let imports = imports();
    assert!(imports["coracle"].iter().any(|name| name == "server"), "the manifests were misread: {imports:?}");
    let faults = faults(&rows(&read("docs/architecture.md")), &imports);
    assert!(faults.is_empty(), "mend the imports, or the table in docs/architecture.md:\n{}", faults.join("\n"));
}

#[test]
fn each_kind_of_fault_is_named() {
    let page =
        "## Crates\n\n| Row | Crate |\n|---|---|\n| services | `a`, `b` |\n| base | `c` |\n| | `d`, `gone`, `a` |";
    let top: Table = "workspace.dependencies.renamed.path = 'crates/b'".parse().unwrap();
    let manifests = [
        ("a", "dependencies = { renamed.workspace = true, c.path = '../c', serde = '1' }"),
        ("b", "dev-dependencies.a.path = '../a'"),
        ("c", "dependencies.d.path = '../d'\nbuild-dependencies.a.path = '../a'"),
        ("d", "target.'cfg(unix)'.dependencies.b.path = '../b'"),
        ("new", ""),
    ];
    let imports = manifests.map(|(name, text)| (name.into(), imports_of(&text.parse().unwrap(), &top["workspace"])));
    let expected = [
        "gone has a row, and is no crate",
        "a is listed twice",
        "a (services) imports b (services)",
        "c (base) imports a (services)",
        "d (base) imports b (services)",
        "new has no row",
    ];
    assert_eq!(faults(&rows(page), &imports.into()), expected);
}
