//! The terms of all that a Coracle executable and its bundle hold.

use coracle_components::{Progress, bundle::Packed};

const APACHE: &str = include_str!("../../../LICENSE");
/// Written by scripts/release-licences.
const RUST: &str = include_str!("../licences/rust.txt");
const LIBRARIES: &str = include_str!("../licences/libraries.txt");
const GPL_2: &str = include_str!("../licences/GPL-2.0.txt");
const LGPL_2_1: &str = include_str!("../licences/LGPL-2.1.txt");

/// The start of a program's name, its authors, and where its source is. All but nft are under Apache-2.0.
const PROJECTS: [(&str, &str, &str); 8] = [
    ("crictl", "The Kubernetes Authors", "https://github.com/kubernetes-sigs/cri-tools"),
    ("kube", "The Kubernetes Authors", "https://github.com/kubernetes/kubernetes"),
    ("containerd", "The containerd Authors", "https://github.com/containerd/containerd"),
    ("ctr", "The containerd Authors", "https://github.com/containerd/containerd"),
    ("runc", "Docker, Inc. and the runc authors", "https://github.com/opencontainers/runc"),
    ("cni", "The CNI Authors", "https://github.com/containernetworking/plugins"),
    ("etcd", "CoreOS, Inc. and The etcd Authors", "https://github.com/etcd-io/etcd"),
    ("helm", "The Helm Authors", "https://github.com/helm/helm"),
];

fn section(title: &str, text: &str) -> String {
    format!("==== {title}\n\n{}\n\n", text.trim_matches('\n'))
}

/// Coracle's, and those of the libraries compiled into it.
pub fn own_licences() -> String {
    let glibc = "A static build of Coracle holds the GNU C Library, https://sourceware.org/glibc, under these terms.";
    [
        section("Coracle: Apache-2.0", APACHE),
        section("The Rust libraries in Coracle", RUST),
        section("LGPL-2.1", &format!("{glibc}\n\n{LGPL_2_1}")),
    ]
    .concat()
}

pub fn of_bundle(programs: &[Packed], progress: &dyn Progress) -> String {
    let mut list = String::from(
        "Each is a program of its own, as its makers or its distribution built it. The source of each has the terms\n\
         of the Go modules that it was built with. Images keep their own terms inside them.\n\n",
    );
    for Packed { name, version, origin, files, .. } in programs {
        let terms = match PROJECTS.iter().find(|(start, ..)| name.starts_with(start)) {
            Some((_, authors, source)) => format!("Apache-2.0, copyright {authors}, {source}"),
            None => "GPL-2.0, copyright the Netfilter project, https://git.netfilter.org/nftables".into(),
        };
        list += &format!("{name} {version}, from {origin}\n    {terms}\n");
        for library in files.iter().filter(|file| file.folder == "lib").map(|file| &file.name) {
            list += &format!("    with {library}\n");
            if !is_described(library) {
                progress.note(&format!("warning: the licence of {library} is not known; pass it on with the bundle"));
            }
        }
    }
    let libraries = section("The libraries that go with those programs", LIBRARIES);
    [section("The upstream programs", &list), libraries, section("GPL-2.0", GPL_2), own_licences()].concat()
}

fn is_described(library: &str) -> bool {
    let stem = library.split(".so").next().unwrap_or_default();
    let titles = LIBRARIES.lines().filter_map(|line| line.strip_prefix("---- ")?.split(':').next());
    titles.flat_map(|names| names.split(", ")).any(|name| name == stem)
}

#[cfg(test)]
mod tests {
    use coracle_components::Program;

    use super::*;

    #[test]
    fn every_program_but_nft_has_its_project() {
        let is_known = |program: &&Program| PROJECTS.iter().any(|(start, ..)| program.name().starts_with(start));
        assert_eq!(Vec::from_iter(Program::ALL.iter().filter(|program| !is_known(program))), [&Program::Nft]);
    }

    #[test]
    fn a_library_is_known_by_its_whole_name() {
        let libraries = ["libc.so.6", "ld-linux-aarch64.so.1", "libedit.so.2", "libcrypto.so.3"];
        assert_eq!(libraries.map(is_described), [true, true, true, false]);
    }
}
