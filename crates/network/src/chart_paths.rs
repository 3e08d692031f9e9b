//! The CNI directories by the names that charts are given for k3s, wherever the data directory is.

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use coracle_config::Layout;
use coracle_host::fs::{context, remove, replace_symlink};

/// Where k3s kept its plugins before they got a lasting directory. Many charts still name it.
const CURRENT_BIN: &str = "data/current/bin";
const CURRENT_TARGET: &str = "../cni";
const CONFIGURATION: &str = "agent/etc/cni/net.d";
const PLACES: [&str; 3] = ["data/cni", CURRENT_BIN, CONFIGURATION];

/// `k3s` is k3s's usual data directory. It is left alone if a k3s, or another node, keeps its data there.
pub fn link(layout: &Layout, k3s: &Path) -> io::Result<()> {
    let is_k3s = k3s.canonicalize().is_ok_and(|real| layout.root().canonicalize().is_ok_and(|root| root == real));
    if is_k3s {
        // From a node that had its data elsewhere.
        for link in PLACES.map(|place| k3s.join(place)).iter().filter(|link| leads_to_a_node(link)) {
            remove(link)?;
        }
    }
    // After a take-over this is k3s's own link, which going back needs.
    if !layout.root().join("data/current").is_symlink() {
        place(Path::new(CURRENT_TARGET), &layout.root().join(CURRENT_BIN))?;
    }
    if is_k3s || holds_a_node(k3s) {
        return Ok(());
    }
    let targets = [layout.cni_bin(), layout.cni_bin(), layout.agent_etc_cni()];
    for (name, target) in PLACES.into_iter().zip(targets) {
        let link = k3s.join(name);
        if link.ancestors().skip(1).take_while(|dir| *dir != k3s).any(Path::is_symlink) {
            continue;
        }
        if leads_to_a_node(&link) {
            replace_symlink(&target, &link)?;
        } else {
            place(&target, &link)?;
        }
    }
    Ok(())
}

/// For a take-over: if charts have put plugins in k3s's directories, those are set aside for links to the node's copies.
/// Otherwise the charts would go on writing where nothing reads. Safe to repeat, as is [`give_back`].
pub fn borrow(layout: &Layout, k3s: &Layout) -> io::Result<()> {
    let mut plugins = fs::read_dir(layout.cni_bin()).into_iter().flatten().flatten();
    if !plugins.any(|entry| entry.file_type().is_ok_and(|kind| kind.is_file())) {
        return Ok(());
    }
    for (theirs, ours) in [(k3s.cni_bin(), layout.cni_bin()), (k3s.agent_etc_cni(), layout.agent_etc_cni())] {
        if theirs.exists() && !leads_to_a_node(&theirs) {
            fs::rename(&theirs, aside(&theirs)).map_err(|error| context("move", &theirs, error))?;
        }
        place(&ours, &theirs)?;
    }
    Ok(())
}

pub fn give_back(k3s: &Layout) -> io::Result<()> {
    for dir in [k3s.cni_bin(), k3s.agent_etc_cni()] {
        if leads_to_a_node(&dir) {
            remove(&dir)?;
        }
        if aside(&dir).exists() {
            fs::rename(aside(&dir), &dir).map_err(|error| context("put back", &dir, error))?;
        }
    }
    Ok(())
}

fn aside(dir: &Path) -> PathBuf {
    PathBuf::from(format!("{}.of-k3s", dir.display()))
}

/// The links in `k3s` that lead into this data directory.
pub fn links(layout: &Layout, k3s: &Path) -> Vec<PathBuf> {
    let is_ours = |link: &PathBuf| {
        fs::read_link(link).is_ok_and(|target| [layout.cni_bin(), layout.agent_etc_cni()].contains(&target))
    };
    PLACES.into_iter().map(|place| k3s.join(place)).filter(is_ours).collect()
}

/// Whether `k3s` has an `agent` directory only for the sake of a link.
pub fn is_stand_in(k3s: &Path) -> bool {
    !holds_a_node(k3s) && leads_to_a_node(&k3s.join(CONFIGURATION))
}

/// Whether the directory's `data/current` is as [`link`] made it.
pub fn has_our_current(data_dir: &Path) -> bool {
    fs::read_link(data_dir.join(CURRENT_BIN)).is_ok_and(|target| target == Path::new(CURRENT_TARGET))
}

fn holds_a_node(dir: &Path) -> bool {
    let mut in_agent = fs::read_dir(dir.join("agent")).into_iter().flatten().flatten();
    dir.join("server/tls").exists() || in_agent.any(|entry| entry.file_name() != "etc")
}

fn leads_to_a_node(link: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target.is_absolute() && PLACES.iter().any(|place| target.ends_with(place)))
}

/// Takes the place only if it is free, or an empty directory such as a pod's `hostPath` makes.
fn place(target: &Path, link: &Path) -> io::Result<()> {
    if link.symlink_metadata().is_ok() && fs::remove_dir(link).is_err() {
        return Ok(());
    }
    let dir = link.parent().unwrap_or(link);
    let made = fs::DirBuilder::new().recursive(true).mode(0o755).create(dir).and_then(|()| symlink(target, link));
    made.map_err(|error| context("create", link, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(dir: &Path) -> Layout {
        let layout = Layout::new(dir).unwrap();
        for file in [layout.cni_bin().join("plugin"), layout.agent_etc_cni().join("list"), layout.agent().join("key")] {
            coracle_host::fs::write_atomic(&file, dir.to_str().unwrap(), 0o600).unwrap();
        }
        layout
    }

    #[test]
    fn the_links_follow_the_node_and_give_way_to_one_in_their_directory() {
        let root = tempfile::tempdir().unwrap();
        let k3s = root.path().join("k3s");
        fs::create_dir_all(k3s.join("data/cni")).unwrap();
        for dir in ["first", "second"].map(|name| root.path().join(name)) {
            link(&node(&dir), &k3s).unwrap();
            for file in ["data/cni/plugin", "data/current/bin/plugin", "agent/etc/cni/net.d/list"] {
                assert_eq!(fs::read_to_string(k3s.join(file)).unwrap(), dir.to_str().unwrap());
            }
            assert!(is_stand_in(&k3s) && has_our_current(&dir));
            assert_eq!(links(&node(&dir), &k3s).len(), 3);
        }
        link(&Layout::new(&k3s).unwrap(), &k3s).unwrap();
        assert!(has_our_current(&k3s) && !k3s.join("data/cni").is_symlink() && !is_stand_in(&k3s));
    }

    #[test]
    fn a_take_over_borrows_the_directories_only_for_charts_and_gives_them_back() {
        let root = tempfile::tempdir().unwrap();
        let k3s = node(&root.path().join("k3s"));
        let owners = || [k3s.cni_bin().join("plugin"), k3s.agent_etc_cni().join("list")].map(fs::read_to_string);
        let are_of = |node: &Layout| owners().into_iter().all(|owner| Path::new(&owner.unwrap()) == node.root());
        borrow(&Layout::new(root.path().join("ours")).unwrap(), &k3s).unwrap();
        assert!(are_of(&k3s));
        let ours = node(&root.path().join("ours"));
        (0..2).for_each(|_| borrow(&ours, &k3s).unwrap());
        assert!(are_of(&ours));
        (0..2).for_each(|_| give_back(&k3s).unwrap());
        assert!(are_of(&k3s));
    }

    #[test]
    fn nothing_of_a_k3s_is_touched() {
        let root = tempfile::tempdir().unwrap();
        let k3s = node(&root.path().join("k3s"));
        fs::create_dir_all(k3s.root().join("data/1234/bin")).unwrap();
        symlink("1234", k3s.root().join("data/current")).unwrap();
        let ours = node(&root.path().join("ours"));
        for layout in [&ours, &k3s] {
            link(layout, k3s.root()).unwrap();
        }
        assert!(links(&ours, k3s.root()).is_empty() && !k3s.root().join(CURRENT_BIN).is_symlink());
    }
}
