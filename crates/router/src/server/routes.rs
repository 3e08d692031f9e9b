//! Finds the route of a request.
//!
//! A backend gets the path as the caller wrote it, and may read it more loosely than we do. So a path with a dot
//! segment in any reading has no route, and a refusal also covers every other spelling of its path.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use percent_encoding::percent_decode;

use crate::table::{ANY_HOST, Action, Path, PathKind, Route};

/// How often a path may be encoded over.
const DECODINGS: usize = 4;

/// Values by exact name, by wildcard, and for any name.
#[derive(Clone, Debug)]
pub struct ByHost<T> {
    exact: HashMap<String, T>,
    /// By what follows `*.`.
    wildcards: HashMap<String, T>,
    pub any: Option<T>,
}

impl<T> Default for ByHost<T> {
    fn default() -> Self {
        Self { exact: HashMap::new(), wildcards: HashMap::new(), any: None }
    }
}

impl<T> ByHost<T> {
    pub fn set(&mut self, host: String, value: Option<T>) {
        let (map, key) = match host.strip_prefix("*.") {
            Some(parent) => (&mut self.wildcards, parent.to_owned()),
            None if host == ANY_HOST => return self.any = value,
            None => (&mut self.exact, host),
        };
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }

    /// The exact one, and then the wildcard's.
    pub fn named(&self, name: &str) -> impl Iterator<Item = &T> {
        let parent = name.split_once('.').filter(|(label, _)| !label.is_empty());
        self.exact.get(name).into_iter().chain(parent.into_iter().filter_map(|(_, parent)| self.wildcards.get(parent)))
    }
}

#[derive(Default)]
pub struct Table {
    /// The best rule of each host comes first.
    hosts: ByHost<Vec<Rule>>,
    default: Option<Rc<Route>>,
}

struct Rule {
    kind: PathKind,
    /// Of a prefix, without its last slash.
    path: Vec<u8>,
    /// Only of a refusal.
    loosely: Option<Vec<u8>>,
    route: Rc<Route>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Miss {
    NoRoute,
    AmbiguousPath,
}

impl Table {
    pub fn set_host(&mut self, host: String, paths: Option<Vec<Path>>) {
        let rules = paths.map(|paths| {
            let mut rules: Vec<Rule> = paths.into_iter().map(Rule::new).collect();
            rules.sort_by_key(|rule| (Reverse(rule.path.len()), rule.kind != PathKind::Exact));
            rules
        });
        self.hosts.set(host, rules);
    }

    pub fn set_default(&mut self, route: Option<Route>) {
        self.default = route.map(Rc::new);
    }

    /// `name` is in lower case and has no port.
    pub fn find(&self, name: &str, path: &str) -> Result<Rc<Route>, Miss> {
        let loose = LazyCell::new(|| loosely(path));
        let may_hide_dots = path.contains("/.") || path.bytes().any(|byte| matches!(byte, b'%' | b'\\'));
        if !path.starts_with('/') || (may_hide_dots && loose.is_none()) {
            return Err(Miss::AmbiguousPath);
        }
        let strict = strictly(path);
        let matches = |rule: &&Rule| {
            covers(rule.kind, &rule.path, &strict)
                || rule
                    .loosely
                    .as_ref()
                    .is_some_and(|own| loose.as_ref().is_none_or(|path| covers(rule.kind, own, path)))
        };
        let rule = self.hosts.named(name).chain(&self.hosts.any).flatten().find(matches);
        rule.map(|rule| &rule.route).or(self.default.as_ref()).cloned().ok_or(Miss::NoRoute)
    }
}

impl Rule {
    fn new(Path { path, kind, route }: Path) -> Self {
        let loosely = matches!(route.action, Action::Refuse { .. }).then(|| loosely(&path)).flatten();
        let path = if kind == PathKind::Prefix { path.trim_end_matches('/') } else { &path };
        Self { kind, path: strictly(path).into_owned(), loosely, route: Rc::new(route) }
    }
}

fn covers(kind: PathKind, rule: &[u8], path: &[u8]) -> bool {
    path.strip_prefix(rule).is_some_and(|rest| rest.is_empty() || (kind == PathKind::Prefix && rest[0] == b'/'))
}

/// Decoded once. An encoded slash parts no segments.
fn strictly(path: &str) -> Cow<'_, [u8]> {
    if !path.contains('%') {
        return path.as_bytes().into();
    }
    percent_decode(path.replace("%2f", "%252F").replace("%2F", "%252F").as_bytes()).collect::<Vec<u8>>().into()
}

/// As the most lenient of servers reads it: decoded through and through, in any case, with backslashes for slashes,
/// and without empty segments, parameters or what trails a name. `None` if it has a dot segment.
fn loosely(path: &str) -> Option<Vec<u8>> {
    let decode = |path: &Vec<u8>| Some(percent_decode(path).collect::<Vec<u8>>()).filter(|decoded| decoded != path);
    let readings = std::iter::successors(Some(path.as_bytes().to_vec()), decode).take(DECODINGS + 2);
    let (_, decoded) = readings.enumerate().last().filter(|(decodings, _)| *decodings <= DECODINGS)?;
    let mut loose = Vec::with_capacity(decoded.len());
    for segment in decoded.split(|byte| matches!(byte, b'/' | b'\\')) {
        let name = segment.split(|byte| matches!(byte, b';' | b'?' | b'#' | 0)).next().unwrap_or_default().trim_ascii();
        if matches!(name, b"." | b"..") {
            return None;
        }
        if let Some(last) = name.iter().rposition(|&byte| byte != b'.') {
            loose.push(b'/');
            loose.extend(name[..=last].iter().map(u8::to_ascii_lowercase));
        }
    }
    Some(loose)
}
