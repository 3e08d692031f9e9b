//! Checks an image archive while it goes into the bundle: nobody can mend it on a machine with no network.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Read, Write},
};

use anyhow::{Result, anyhow, ensure};
use coracle_components::bundle::{BundleWriter, Image};
use serde_json::Value;

use crate::Reference;

/// Manifests and configurations have a few KiB. Anything over this is a layer.
const MAX_JSON_BYTES: u64 = 4 << 20;
/// As a node allows in its images directory.
const MAX_ZSTD_WINDOW_LOG: u32 = 30;

pub fn add(writer: &mut BundleWriter, archive: impl Read, arch: &str) -> Result<Image> {
    let (blob, names) = writer.add(|to| Ok(copy_checked(archive, to, arch)))?;
    Ok(Image { names: names?, blob })
}

/// Writes the plain tar, and returns the names of its images.
fn copy_checked(archive: impl Read, to: &mut dyn Write, arch: &str) -> Result<Vec<String>> {
    let Contents { names, architectures } =
        decompressed(archive).and_then(|from| read(Tee { from, to })).map_err(|cause| {
            // tar quotes the bytes that it cannot read.
            let cause: String =
                cause.to_string().chars().take_while(|&c| c == ' ' || c.is_ascii_graphic()).take(80).collect();
            anyhow!(
                "it is not a whole image archive ({cause}); use a .tar, .tar.gz or .tar.zst as `docker save` writes"
            )
        })?;
    ensure!(!names.is_empty(), "it holds no named image; save the image by its name and tag, not by its id");
    ensure!(
        architectures.is_empty() || architectures.contains(arch),
        "its images are for {}, and the bundle is for {arch}; save them with --platform linux/{arch}",
        Vec::from_iter(architectures).join(", ")
    );
    Ok(Vec::from_iter(names))
}

fn decompressed<'a>(archive: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut archive = BufReader::with_capacity(1 << 16, archive);
    Ok(match archive.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(archive)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(archive)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
        _ => Box::new(archive),
    })
}

#[derive(Default)]
struct Contents {
    names: BTreeSet<String>,
    architectures: BTreeSet<String>,
}

fn read(from: impl Read) -> io::Result<Contents> {
    let mut archive = tar::Archive::new(from);
    let mut contents = Contents::default();
    for entry in archive.entries()? {
        let mut entry = entry?;
        if entry.size() <= MAX_JSON_BYTES {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            if let Ok(json) = serde_json::from_slice(&bytes) {
                contents.note(entry.path()?.to_string_lossy().trim_start_matches("./"), &json);
            }
        }
    }
    // tar stops after the first of the two blocks that end an archive, and also at a cut between two files.
    if io::copy(&mut archive.into_inner(), &mut io::sink())? == 0 {
        return Err(io::Error::other("it is cut short"));
    }
    Ok(contents)
}

impl Contents {
    fn note(&mut self, path: &str, json: &Value) {
        fn items(list: &Value) -> impl Iterator<Item = &Value> {
            list.as_array().into_iter().flatten()
        }
        let names: Vec<&str> = match path {
            "manifest.json" => {
                items(json).flat_map(|image| items(&image["RepoTags"])).filter_map(Value::as_str).collect()
            }
            "index.json" => items(&json["manifests"]).filter_map(|image| name_in(&image["annotations"])).collect(),
            _ => Vec::new(),
        };
        let in_full = |name: &str| name.parse::<Reference>().map_or(name.to_owned(), |name| name.to_string());
        self.names.extend(names.into_iter().map(in_full));
        // An attestation's is "unknown".
        let architecture =
            json["architecture"].as_str().filter(|&name| json["rootfs"].is_object() && name != "unknown");
        self.architectures.extend(architecture.map(str::to_owned));
    }
}

/// OCI's own annotation may hold a bare tag.
fn name_in(annotations: &Value) -> Option<&str> {
    let oci = annotations["org.opencontainers.image.ref.name"].as_str().filter(|name| name.contains(['/', ':']));
    annotations["io.containerd.image.name"].as_str().or(oci)
}

struct Tee<'a, R> {
    from: R,
    to: &'a mut dyn Write,
}

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        self.to.write_all(&buffer[..length])?;
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: (&str, &str) = ("config.json", r#"{"architecture": "arm64", "rootfs": {}}"#);
    const DOCKER: (&str, &str) = ("./manifest.json", r#"[{"RepoTags": ["app:1"]}]"#);

    fn tar(files: &[(&str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, content.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn complaint(archive: &[u8], arch: &str) -> String {
        copy_checked(archive, &mut io::sink(), arch).unwrap_err().to_string()
    }

    #[test]
    fn an_archive_of_either_kind_and_any_compression_is_copied_plain_and_named_in_full() {
        let oci = (
            "index.json",
            r#"{"manifests": [{"annotations": {"io.containerd.image.name": "docker.io/library/app:1"}}]}"#,
        );
        for plain in [tar(&[CONFIG, DOCKER]), tar(&[oci, CONFIG]), tar(&[oci, DOCKER])] {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            gzip.write_all(&plain).unwrap();
            for archive in [gzip.finish().unwrap(), zstd::encode_all(&plain[..], 1).unwrap(), plain.clone()] {
                let mut copy = Vec::new();
                assert_eq!(copy_checked(&archive[..], &mut copy, "arm64").unwrap(), ["docker.io/library/app:1"]);
                assert!(copy == plain);
            }
        }
    }

    #[test]
    fn an_archive_that_a_node_could_not_use_is_refused() {
        let whole = tar(&[DOCKER, CONFIG]);
        assert!(complaint(&whole, "amd64").contains("are for arm64"));
        assert!(complaint(&tar(&[CONFIG]), "arm64").contains("no named image"));
        for length in [0, 100, 1024, 1540, 2048] {
            assert!(complaint(&whole[..length], "arm64").contains("not a whole image archive"), "{length}");
        }
    }
}
