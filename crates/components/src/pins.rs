//! The pin file, and the addresses that follow from it.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;

use crate::{
    Minor, Program,
    probe::{at_least, in_series},
};

/// That of the newest minor.
pub const KUBERNETES_VERSION: &str = "1.34.3";

pub(crate) static PINS: LazyLock<Pins> =
    LazyLock::new(|| toml::from_str(include_str!("../pins.toml")).expect("the compiled-in pin file is valid"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Pins {
    pub nft_minimum: String,
    #[serde(rename = "project")]
    projects: Vec<Project>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Project {
    pub name: String,
    pub version: String,
    release: Release,
    pub package: Package,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Release {
    url: String,
    checksums: String,
    member: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Package {
    pub from: Repository,
    pub series: String,
    pub minimum: Option<String>,
    pub folder: String,
    programs: BTreeMap<String, String>,
}

impl Package {
    pub fn accepts(&self, version: &str) -> bool {
        in_series(version, &self.series) && self.minimum.as_ref().is_none_or(|minimum| at_least(version, minimum))
    }

    /// The versions that it accepts, in words.
    pub fn range(&self) -> String {
        match &self.minimum {
            Some(minimum) => format!("{minimum} or a later {}.x", self.series),
            None => self.series.clone(),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Repository {
    CondaForge,
    Debian(String),
    Nowhere,
}

/// One program's row of the pin file.
#[derive(Clone, Copy)]
pub(crate) struct Pin {
    pub program: Program,
    pub project: &'static Project,
    pub package_name: &'static str,
}

impl Pin {
    /// `None` for nft, which has only a minimum.
    #[cfg(test)]
    pub fn of(program: Program) -> Option<Self> {
        Self::in_minor(program, Minor::NEWEST)
    }

    /// `None` also for a Kubernetes program of a minor that is not supported.
    pub fn in_minor(program: Program, minor: Minor) -> Option<Self> {
        let fits = |project: &&Project| !program.is_kubernetes() || project.version.parse().ok() == Some(minor);
        PINS.projects.iter().filter(fits).find_map(|project| {
            let package_name = project.package.programs.get(program.name())?;
            Some(Self { program, project, package_name })
        })
    }

    pub fn url(self, arch: &str) -> String {
        self.expand(&self.project.release.url, arch)
    }

    pub fn checksums_url(self, arch: &str) -> String {
        self.expand(&self.project.release.checksums, arch).replace("{url}", &self.url(arch))
    }

    /// Where `file` is in the archive, or `None` if the download is the program itself.
    pub fn member(self, arch: &str, file: &str) -> Option<String> {
        Some(self.expand(self.project.release.member.as_ref()?, arch).replace("{file}", file))
    }

    fn expand(self, template: &str, arch: &str) -> String {
        template
            .replace("{version}", &self.project.version)
            .replace("{arch}", arch)
            .replace("{program}", self.program.name())
    }
}

/// Each upstream project's name and pinned version, for `--version`.
pub fn pinned_versions() -> Vec<(&'static str, String)> {
    let describe = |Project { version, package, .. }: &Project| {
        if package.series == *version {
            version.clone()
        } else {
            format!("{version} (from packages: {})", package.range())
        }
    };
    let pinned = PINS.projects.iter().map(|project| (project.name.as_str(), describe(project)));
    pinned.chain([("nft", format!("{} or later", PINS.nft_minimum))]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_program_but_nft_is_pinned() {
        let unpinned: Vec<_> = Program::ALL.iter().filter(|program| Pin::of(**program).is_none()).collect();
        assert_eq!(unpinned, [&Program::Nft]);
    }

    #[test]
    fn the_kubernetes_constant_agrees_with_the_pin_file() {
        assert_eq!(pinned_versions()[0], ("kubernetes", KUBERNETES_VERSION.to_owned()));
    }

    #[test]
    fn both_sources_give_one_series() {
        for project in &PINS.projects {
            assert!(project.package.accepts(&project.version), "{}", project.name);
        }
    }

    #[test]
    fn cni_plugins_without_nftables_are_refused() {
        let package = &Pin::of(Program::Cni).unwrap().project.package;
        assert_eq!(["1.3.0", "1.6.0", "1.12.1", "2.0.0"].map(|v| package.accepts(v)), [false, true, true, false]);
    }

    #[test]
    fn arm64_addresses_are_the_makers_own() {
        let github = |path: &str| format!("https://github.com/{}", path.replace('@', "/releases/download/"));
        let cases = [
            (
                Program::Kubelet,
                "https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/".into(),
                "kubelet",
                "kubelet.sha256",
            ),
            (
                Program::Ctr,
                github("containerd/containerd@v1.7.36/"),
                "containerd-static-1.7.36-linux-arm64.tar.gz",
                "containerd-static-1.7.36-linux-arm64.tar.gz.sha256sum",
            ),
            (Program::Runc, github("opencontainers/runc@v1.4.1/"), "runc.arm64", "runc.sha256sum"),
            (
                Program::Cni,
                github("containernetworking/plugins@v1.9.1/"),
                "cni-plugins-linux-arm64-v1.9.1.tgz",
                "cni-plugins-linux-arm64-v1.9.1.tgz.sha256",
            ),
            (Program::Etcd, github("etcd-io/etcd@v3.5.26/"), "etcd-v3.5.26-linux-arm64.tar.gz", "SHA256SUMS"),
            (
                Program::Helm,
                "https://get.helm.sh/".into(),
                "helm-v4.2.0-linux-arm64.tar.gz",
                "helm-v4.2.0-linux-arm64.tar.gz.sha256sum",
            ),
        ];
        for (program, base, file, checksums) in cases {
            let pin = Pin::of(program).unwrap();
            assert_eq!(pin.url("arm64"), format!("{base}{file}"));
            assert_eq!(pin.checksums_url("arm64"), format!("{base}{checksums}"));
        }
    }
}
