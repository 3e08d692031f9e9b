use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::file::{self, Stamp};
use crate::limits::{LARGEST_FILE, MOST_FILES};
use crate::tree::{Treatment, Tree, scan};
use crate::{Settings, watcher};

fn write(path: PathBuf, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn stamp(path: &Path) -> Stamp {
    Stamp::from(&fs::metadata(path).unwrap())
}

#[test]
fn manifests_are_told_from_what_lies_beside_them() {
    let root = tempfile::tempdir().unwrap();
    let litter = ".a.yaml.swp a.yaml~ #a.yaml# ._a.yaml 4913 a.yaml.tmp a.yaml.dpkg-new .git/x.json README.md";
    let files =
        "a.yaml B.YML sub/c.json d.yaml d.yaml.skip off.v2.yaml off.yaml old/e.yaml older/f.yaml sub/old/g.yaml";
    litter.split(' ').chain(files.split(' ')).for_each(|name| write(root.path().join(name), ""));
    for (target, link) in
        [("me@host.1", ".#a.yaml"), ("nowhere", "lost.yaml"), ("loop.yaml", "loop.yaml"), ("..", "sub/up")]
    {
        symlink(target, root.path().join(link)).unwrap();
    }
    let tree = scan(root.path(), &["off".to_owned(), "old".to_owned()].into(), &mut |_, _| {});
    let with = |treatment| {
        let files = tree.files.iter().filter(|(_, entry)| entry.treatment == treatment);
        files.map(|(path, _)| path.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(with(Treatment::Apply), "B.YML a.yaml off.v2.yaml older/f.yaml sub/c.json sub/old/g.yaml");
    assert_eq!((with(Treatment::Skip), with(Treatment::Remove)), ("d.yaml".into(), "off.yaml old/e.yaml".into()));
    assert!(
        matches!(&tree.problems[..], [a, b] if a.starts_with("loop.yaml") && b.starts_with("lost.yaml")),
        "{tree:?}"
    );
}

#[test]
fn too_many_files_and_too_large_a_one_are_refused() {
    let root = tempfile::tempdir().unwrap();
    (0..=MOST_FILES).for_each(|index| write(root.path().join(format!("{index}.yaml")), ""));
    let tree = scan(root.path(), &[].into(), &mut |_, _| {});
    assert!(tree.files.is_empty() && tree.problems[0].contains("over 1000"));
    let path = root.path().join("0.yaml");
    File::create(&path).unwrap().set_len(LARGEST_FILE as u64 + 1).unwrap();
    assert_eq!(file::read(&path, stamp(&path)).err().unwrap().to_string(), "it is over 16 MiB");
}

#[test]
fn a_file_is_unfinished_while_it_is_open_for_writing() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("a.yaml");
    let writer = File::create(&path).unwrap();
    let (empty, _reader) = (stamp(&path), File::open(&path).unwrap());
    assert!(!file::read(&path, empty).unwrap().is_finished && file::is_written_by_a_process(&path));
    drop(writer);
    assert!(file::read(&path, empty).unwrap().is_finished && !file::is_written_by_a_process(&path));
    write(path.clone(), "more");
    assert!(!file::read(&path, empty).unwrap().is_finished);
}

/// No tree here has a problem, so only events lead to a scan.
#[tokio::test]
async fn every_way_to_change_a_file_is_heard() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |path: &str| scratch.path().join(path);
    let (sender, trees) = watch::channel(Arc::<Tree>::default());
    let settings = Settings { directory: at("server/manifests"), disabled: [].into() };
    let watcher = tokio::spawn(watcher::follow(Arc::new(settings), sender));
    let sees = async |names: &[&str]| {
        let expected: Vec<_> =
            names.iter().map(|name| (PathBuf::from(name), stamp(&at("server/manifests").join(name)))).collect();
        let is_current =
            |tree: &Arc<Tree>| tree.files.iter().map(|(path, entry)| (path.clone(), entry.stamp)).eq(expected.clone());
        let mut trees = trees.clone();
        assert!(tokio::time::timeout(Duration::from_secs(60), trees.wait_for(is_current)).await.is_ok(), "{names:?}");
    };
    let swap = |target: &str, link: &str| {
        symlink(target, at("new-link")).unwrap();
        fs::rename(at("new-link"), at(link)).unwrap();
    };
    trees.clone().changed().await.unwrap();

    write(at("server/manifests/a.yaml"), "1");
    sees(&["a.yaml"]).await;
    write(at("server/manifests/new/deep/b.yaml"), "1");
    sees(&["a.yaml", "new/deep/b.yaml"]).await;
    write(at("server/manifests/new/deep/b.yaml"), "22");
    sees(&["a.yaml", "new/deep/b.yaml"]).await;

    write(at("next/..1/c.yaml"), "1");
    swap("..1", "next/..data");
    swap("..data/c.yaml", "next/c.yaml");
    fs::rename(at("server/manifests"), at("old")).unwrap();
    sees(&[]).await;
    fs::rename(at("next"), at("server/manifests")).unwrap();
    sees(&["c.yaml"]).await;
    write(at("server/manifests/..2/c.yaml"), "22");
    swap("..2", "server/manifests/..data");
    sees(&["c.yaml"]).await;

    write(at("checkout/app/d.yaml"), "1");
    swap("../../checkout/app", "server/manifests/linked");
    sees(&["c.yaml", "linked/d.yaml"]).await;
    write(at("fresh/app/d.yaml"), "22");
    fs::rename(at("checkout"), at("stale")).unwrap();
    fs::rename(at("fresh"), at("checkout")).unwrap();
    sees(&["c.yaml", "linked/d.yaml"]).await;
    fs::hard_link(at("checkout/app/d.yaml"), at("elsewhere")).unwrap();
    sees(&["c.yaml", "linked/d.yaml"]).await;
    write(at("elsewhere"), "333");
    sees(&["c.yaml", "linked/d.yaml"]).await;
    watcher.abort();
}
