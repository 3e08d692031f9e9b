//! Where each registry's images are asked for, and in what order.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::Path;

use coracle_config::{Problems, Runtime};
use serde::Serialize;

use crate::WILDCARD;
use crate::address::{Address, known_as, reached_at};
use crate::file::{self, Config, Credentials, File, Mirror, Tls};
use crate::rewrite::Rewrite;

#[derive(Clone, Debug, Default)]
pub struct Registries {
    /// By the name that images carry, or [`WILDCARD`].
    pub by_name: BTreeMap<String, Registry>,
    /// By the host that gets them.
    pub credentials: BTreeMap<String, Credentials>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Registry {
    /// Never empty.
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Endpoint {
    /// `None` for the wildcard's fallback, which is whatever registry the image names.
    pub url: Option<String>,
    /// The registry itself, as opposed to a mirror.
    pub is_origin: bool,
    pub rewrites: Vec<Rewrite>,
    pub tls: Tls,
    pub has_credentials: bool,
    #[serde(skip)]
    pub(crate) has_own_path: bool,
}

impl Registries {
    /// The file may be missing, as in k3s.
    pub fn load(runtime: &Runtime) -> Result<Self, Problems> {
        let Some(path) = &runtime.private_registry else { return Ok(Self::default()) };
        match coracle_config::read_text(path) {
            Ok(text) => Self::parse(path, &text, !runtime.disable_default_registry_endpoint),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let warning =
                    format!("{} does not exist, so no mirror is used; correct --private-registry", path.display());
                Ok(Self { warnings: vec![warning], ..Self::default() })
            }
            Err(error) => {
                let mut problems = Problems::new();
                problems.push(format_args!("cannot read {}: {error}", path.display()));
                Err(problems)
            }
        }
    }

    pub fn parse(path: &Path, text: &str, falls_back: bool) -> Result<Self, Problems> {
        let mut file = file::parse(path, text)?;
        let mut plan = Self { warnings: std::mem::take(&mut file.warnings), ..Self::default() };
        let mirrored = file.mirrors.iter().filter(|(_, mirror)| !mirror.endpoints.is_empty());
        let configured = file.configs.iter().filter(|(_, config)| **config != Config::default());
        let names: BTreeSet<&str> =
            mirrored.map(|(name, _)| name.as_str()).chain(configured.map(|(host, _)| known_as(host))).collect();
        for name in names {
            let endpoints = plan.endpoints(&file, name, falls_back);
            plan.by_name.insert(name.to_owned(), Registry { endpoints });
        }
        for (name, _) in file.mirrors.iter().filter(|(_, mirror)| !mirror.rewrites.is_empty()) {
            let mut endpoints = plan.by_name.get(name).into_iter().flat_map(|registry| &registry.endpoints);
            if endpoints.all(|endpoint| endpoint.rewrites.is_empty()) {
                plan.warnings.push(format!(
                    "{}: the rewrites of {name} have no effect, since the registry itself is asked for the original \
                     name; add an endpoint, which may be that registry with :443",
                    path.display()
                ));
            }
        }
        let mirrors_nothing = file.mirrors.values().all(|mirror| mirror.endpoints.is_empty());
        if mirrors_nothing && file.configs.get(WILDCARD).is_some_and(|config| config.credentials.is_some()) {
            let fix = "are for mirrors only, lest any registry get them; name the registry";
            plan.warnings.push(format!("{}: the credentials under \"*\" {fix}", path.display()));
        }
        Ok(plan)
    }

    fn endpoints(&mut self, file: &File, name: &str, falls_back: bool) -> Vec<Endpoint> {
        let none = Mirror::default();
        let Mirror { endpoints: listed, rewrites } = file.mirrors.get(name).unwrap_or(&none);
        let origin = Address::parse(name).ok();
        let mirrors = origin.as_ref().and_then(|origin| listed.strip_suffix(std::slice::from_ref(origin)));
        let (ends_at_origin, mirrors) = (mirrors.is_some() || listed.is_empty(), mirrors.unwrap_or(listed));
        let was_asked = rewrites.is_empty() && origin.as_ref().is_some_and(|origin| mirrors.contains(origin));

        let mut endpoints: Vec<Endpoint> =
            mirrors.iter().map(|mirror| self.endpoint(file, Some(mirror), rewrites.clone(), false)).collect();
        if ends_at_origin || (falls_back && !was_asked) {
            endpoints.push(self.endpoint(file, origin.as_ref(), Vec::new(), true));
        }
        endpoints
    }

    fn endpoint(
        &mut self,
        file: &File,
        address: Option<&Address>,
        rewrites: Vec<Rewrite>,
        is_origin: bool,
    ) -> Endpoint {
        let own = address.and_then(|Address { host, .. }| {
            file.configs.get(reached_at(host)).or_else(|| file.configs.get(known_as(host)))
        });
        let config = own.or_else(|| file.configs.get(WILDCARD));
        // The wildcard's password is for the mirrors, not for whichever registry a pod names.
        let credentials = if is_origin { own } else { config }.and_then(|config| config.credentials.clone());
        let has_credentials = credentials.is_some();
        self.credentials.extend(address.map(|address| address.host.clone()).zip(credentials));
        Endpoint {
            url: address.map(|address| address.url.clone()),
            is_origin,
            rewrites,
            tls: config.map(|config| config.tls.clone()).unwrap_or_default(),
            has_credentials,
            has_own_path: address.is_some_and(|address| !address.has_usual_path()),
        }
    }

    /// A missing file fails only the pulls that need it, so it must not keep the node down.
    pub fn missing_files(&self) -> Vec<String> {
        let endpoints = self.by_name.values().flat_map(|registry| &registry.endpoints);
        let files: BTreeSet<&Path> = endpoints.flat_map(|endpoint| endpoint.tls.files()).collect();
        let warning =
            |path: &Path| format!("{} does not exist, so pulls that need it fail; put it there", path.display());
        files.into_iter().filter(|path| !path.is_file()).map(warning).collect()
    }

    /// The `configs` table of containerd's CRI plugin.
    pub fn containerd_credentials(&self) -> toml::Table {
        let entry = |(host, Credentials { username, password, auth, identity_token }): (&String, &Credentials)| {
            let fields =
                [("username", username), ("password", password), ("auth", auth), ("identitytoken", identity_token)];
            let auth: toml::Table = fields
                .into_iter()
                .filter_map(|(key, value)| Some((key.to_owned(), value.as_ref()?.expose().into())))
                .collect();
            (host.clone(), toml::Table::from_iter([("auth".to_owned(), auth.into())]).into())
        };
        self.credentials.iter().map(entry).collect()
    }
}
