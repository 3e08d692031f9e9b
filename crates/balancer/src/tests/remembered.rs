//! The file of remembered servers.

use std::os::unix::fs::MetadataExt;

use crate::Remembered;

const STORED: &str = r#"{
  "ServerURL": "https://192.0.2.1:6443",
  "ServerAddresses": [
    "192.0.2.2:6443",
    "[2001:db8::3]:6443"
  ]
}
"#;

fn example() -> Remembered {
    let addresses = vec!["192.0.2.2:6443".into(), "[2001:db8::3]:6443".into()];
    Remembered { server_url: "https://192.0.2.1:6443".into(), addresses }
}

#[test]
fn it_is_written_in_k3s_format_and_only_on_change() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("servers.json");
    assert_eq!(Remembered::load(&path), Remembered::default());
    example().save(&path).unwrap();
    assert_eq!(std::fs::read_to_string(&path).unwrap(), STORED);
    let inode = path.metadata().unwrap().ino();
    example().save(&path).unwrap();
    assert_eq!(path.metadata().unwrap().ino(), inode);
}

#[test]
fn edited_and_older_files_load_and_damaged_ones_count_as_empty() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |text: &str| {
        std::fs::write(&file, text).unwrap();
        Remembered::load(file.path())
    };
    assert_eq!(load(&format!("\u{feff}{}", STORED.replace('\n', "\r\n"))), example());
    assert_eq!(load(r#"{"ServerURL":"u","ServerAddresses":null,"Listener":null}"#).server_url, "u");
    for length in 0..STORED.trim_end().len() {
        assert_eq!(load(&STORED[..length]), Remembered::default());
    }
}
