//! A node's name and password. They live outside the data directory, so that wiping it keeps the name usable.

use std::io;
use std::path::Path;

use coracle_config::{Layout, Node, NodeName};
use coracle_host::fs;

const DIR: &str = "/etc/rancher/node";

#[derive(Clone)]
pub struct NodeIdentity {
    pub name: NodeName,
    pub(crate) password: String,
}

impl NodeIdentity {
    pub const PASSWORD_FILE: &str = "/etc/rancher/node/password";

    /// Makes what is missing.
    pub fn load(node: &Node, layout: &Layout) -> io::Result<Self> {
        Self::load_from(Path::new(DIR), &node.name, node.with_node_id, &layout.agent())
    }

    fn load_from(dir: &Path, name: &NodeName, with_id: bool, agent_dir: &Path) -> io::Result<Self> {
        let older = agent_dir.join("node-password.txt");
        let inherited = read_word(&older)?;
        let password = keep(&dir.join("password"), || inherited.clone().unwrap_or_else(coracle_pki::random_hex::<16>))?;
        if inherited.as_ref() == Some(&password) {
            fs::remove(&older)?;
        }
        if !with_id {
            return Ok(Self { name: name.clone(), password });
        }
        let id = keep(&dir.join("id"), coracle_pki::random_hex::<4>)?;
        Ok(Self { name: name.with_id(&id).map_err(io::Error::other)?, password })
    }
}

fn keep(path: &Path, make: impl FnOnce() -> String) -> io::Result<String> {
    if let Some(word) = read_word(path)? {
        return Ok(word);
    }
    let word = make();
    fs::write_atomic(path, format!("{word}\n"), 0o600)?;
    Ok(word)
}

fn read_word(path: &Path) -> io::Result<Option<String>> {
    let Some(bytes) = fs::read_optional(path)? else { return Ok(None) };
    let word = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().to_owned();
    if !word.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
        return Err(io::Error::other(format!(
            "{} must hold one line of ASCII; restore it, or delete it",
            path.display()
        )));
    }
    Ok(Some(word).filter(|word| !word.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_password_is_moved_and_the_identity_then_stays() {
        let dir = tempfile::tempdir().unwrap();
        let (node, name) = (dir.path().join("node"), "Box".parse().unwrap());
        std::fs::write(dir.path().join("node-password.txt"), "old\r\n").unwrap();
        let first = NodeIdentity::load_from(&node, &name, true, dir.path()).unwrap();
        assert!(!dir.path().join("node-password.txt").exists());
        let second = NodeIdentity::load_from(&node, &name, true, dir.path()).unwrap();
        assert_eq!((second.password.as_str(), &second.name), ("old", &first.name));
        assert_eq!(first.name.as_str().strip_prefix("box-").unwrap().len(), 8);
    }
}
