//! Unpacks Debian packages with the machine's `apt-get` and its settings, but with package lists of
//! our own. Nothing is installed, root is not needed, and the machine's lists may be stale or absent.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use tokio::process::Command;

use super::Unpacked;
use crate::{
    machine::Machine,
    probe::{CLIENT_LIMIT, run},
};

pub(super) const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The machine's hooks and extra indexes serve its own lists, and some hooks delete files.
const SETTINGS: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::CNF;
#clear APT::Default-Release;
Acquire::Languages "none";
APT::Update::Error-Mode "any";
APT::Sandbox::User "root";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"#;

pub(crate) struct Apt {
    apt_get: PathBuf,
    dpkg_deb: PathBuf,
    dir: PathBuf,
    has_own_sources: bool,
    /// A failed update matters only if what follows fails: the fault may be in an unrelated source.
    update_fault: Option<String>,
}

impl Apt {
    /// The sources that the machine is set up with.
    pub async fn of_machine(machine: &Machine, dir: &Path) -> Result<Self, String> {
        Ok(Self::prepare(machine, dir)?.updated().await)
    }

    /// One Debian suite, from the mirror that the machine uses.
    pub async fn of_debian(machine: &Machine, dir: &Path, suite: &str) -> Result<Self, String> {
        let mut apt = Self::prepare(machine, dir)?;
        let mirror = match debian_mirror(Command::new(&apt.apt_get)).await {
            Ok(mirror) => mirror,
            // Only lists that have been fetched say which source is Debian's.
            Err(_) => {
                apt = apt.updated().await;
                debian_mirror(apt.command()).await.map_err(|cause| apt.explain(cause))?
            }
        };
        write(&dir.join("sources.list"), &format!("deb [signed-by={DEBIAN_KEYRING}] {mirror} {suite} main\n"))?;
        apt.has_own_sources = true;
        Ok(apt.updated().await)
    }

    fn prepare(machine: &Machine, dir: &Path) -> Result<Self, String> {
        let find = |name| machine.which(name).ok_or_else(|| format!("{name} is not on the PATH"));
        let (apt_get, dpkg_deb) = (find("apt-get")?, find("dpkg-deb")?);
        for folder in ["lists/partial", "cache/archives/partial", "debs", "no-sources"] {
            fs::create_dir_all(dir.join(folder))
                .map_err(|error| format!("cannot write in {}: {error}", dir.display()))?;
        }
        // A bundle may be for another processor than the machine's.
        let arch = format!("#clear APT::Architectures;\nAPT::Architecture \"{}\";\n", machine.arch);
        write(&dir.join("apt.conf"), &[SETTINGS, &arch].concat())?;
        write(&dir.join("status"), "")?;
        Ok(Self { apt_get, dpkg_deb, dir: dir.to_owned(), has_own_sources: false, update_fault: None })
    }

    async fn updated(mut self) -> Self {
        self.update_fault = run(self.command().args(["-q", "update"]), CLIENT_LIMIT).await.err();
        self
    }

    fn command(&self) -> Command {
        let mut places = vec![
            ("Dir::State::Lists=", "lists"),
            ("Dir::State::status=", "status"),
            ("Dir::State::extended_states=", "extended_states"),
            ("Dir::Cache=", "cache"),
            ("Dir::Log=", "cache"),
        ];
        if self.has_own_sources {
            places.extend([("Dir::Etc::SourceList=", "sources.list"), ("Dir::Etc::SourceParts=", "no-sources")]);
        }
        let mut command = Command::new(&self.apt_get);
        command.current_dir(self.dir.join("debs")).arg("-c").arg(self.dir.join("apt.conf"));
        for (key, name) in places {
            let mut option = OsString::from(key);
            option.push(self.dir.join(name));
            command.arg("-o").arg(option);
        }
        command
    }

    fn explain(&self, cause: String) -> String {
        match &self.update_fault {
            Some(earlier) => format!("{earlier}; then {cause}"),
            None => cause,
        }
    }

    /// `package` and all that it depends on.
    pub async fn closure(&self, package: &str) -> Result<Vec<String>, String> {
        let arguments = ["--simulate", "--no-install-recommends", "install", package];
        let plan = run(self.command().args(arguments), CLIENT_LIMIT).await.map_err(|cause| self.explain(cause))?;
        Ok(plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next()).map(str::to_owned).collect())
    }

    /// Downloads the packages, which apt checks against its signed lists, and unpacks them into one tree.
    pub async fn unpack(self, packages: &[String]) -> Result<Unpacked, String> {
        let downloaded = run(self.command().args(["-q", "download"]).args(packages), CLIENT_LIMIT).await;
        downloaded.map_err(|cause| self.explain(cause))?;
        let tree = self.dir.join("tree");
        let mut versions = BTreeMap::new();
        let unreadable = |error| format!("cannot read {}: {error}", self.dir.display());
        for deb in fs::read_dir(self.dir.join("debs")).map_err(unreadable)? {
            let deb = deb.map_err(unreadable)?.path();
            let identity = run(Command::new(&self.dpkg_deb).arg("--show").arg(&deb), CLIENT_LIMIT).await?;
            versions.extend(identity.trim().split_once('\t').map(|(name, version)| (name.into(), version.into())));
            run(Command::new(&self.dpkg_deb).arg("--extract").arg(deb).arg(&tree), CLIENT_LIMIT).await?;
        }
        Ok(Unpacked { tree, versions })
    }
}

async fn debian_mirror(mut apt_get: Command) -> Result<String, String> {
    apt_get.args(["indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]);
    let mirrors = run(&mut apt_get, CLIENT_LIMIT).await?;
    mirrors.split_whitespace().next().map(str::to_owned).ok_or_else(|| "apt has no Debian source".to_owned())
}

fn write(path: &Path, text: &str) -> Result<(), String> {
    fs::write(path, text).map_err(|error| format!("cannot write {}: {error}", path.display()))
}
