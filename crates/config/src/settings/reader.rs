//! Parses resolved text into types, noting each mistake and carrying on.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::flags::{self, Role};
use crate::resolve::{about, label};
use crate::{ExtraArgs, Invalid, Problems, Resolved, Secret, Setting, Source, file};

pub(super) struct Reader<'a> {
    pub resolved: &'a Resolved,
    pub problems: Problems,
}

impl<'a> Reader<'a> {
    pub fn new(resolved: &'a Resolved) -> Self {
        let mut problems = resolved.problems().clone();
        resolved.refusals().for_each(|refusal| problems.push(refusal));
        Self { resolved, problems }
    }

    /// `None` for a flag of the other role.
    fn setting(&self, name: &str) -> Option<&'a Setting> {
        debug_assert!(flags::find(Role::Server, name).or(flags::find(Role::Agent, name)).is_some(), "no flag {name}");
        self.resolved.get(name)
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.setting(name).is_some_and(Setting::is_set)
    }

    pub fn on(&self, name: &str) -> bool {
        self.text(name) == Some("true")
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.setting(name)?.text()
    }

    pub fn texts(&self, name: &str) -> Vec<&'a str> {
        self.setting(name).map(Setting::texts).unwrap_or_default()
    }

    /// The flag's name and where it was set.
    pub fn label(&self, name: &str) -> String {
        let item = self.setting(name).and_then(|setting| setting.items.last());
        label(name, item.map_or(&Source::Default, |item| &item.source))
    }

    pub fn complain(&mut self, name: &str, message: impl Display) {
        self.problems.push(format!("{}: {message}", self.label(name)));
    }

    /// The values that parse.
    pub fn all<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, Invalid>) -> Vec<T> {
        let Some(setting) = self.setting(name) else { return Vec::new() };
        let mut values = Vec::new();
        for item in &setting.items {
            match parse(&item.text) {
                Ok(value) => values.push(value),
                Err(_) if setting.flag.availability.refusal(&item.text).is_some() => {} // Said once already.
                Err(error) => self.problems.push(about(name, &item.source, error)),
            }
        }
        values
    }

    /// As `all`, for values that reach their program joined by commas, so that one may hold several.
    pub fn all_split<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, Invalid>) -> Vec<T> {
        let split = |text: &str| text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(&parse).collect();
        self.all::<Vec<T>>(name, split).into_iter().flatten().collect()
    }

    pub fn one<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, Invalid>) -> Option<T> {
        self.all(name, parse).pop()
    }

    pub fn parsed<T: FromStr<Err = Invalid>>(&mut self, name: &str) -> Option<T> {
        self.one(name, str::parse)
    }

    pub fn extra_args(&mut self, name: &str) -> ExtraArgs {
        self.all(name, str::parse).into_iter().collect()
    }

    /// Absolute, since children run in other directories.
    pub fn path(&mut self, name: &str) -> Option<PathBuf> {
        self.one(name, |text| {
            if text == "~" || text.starts_with("~/") {
                return Err(Invalid::new(text, "starts with '~', which only a shell expands; write the full path"));
            }
            if text.contains(char::is_control) {
                return Err(Invalid::new(text, "holds a control character; remove it"));
            }
            std::path::absolute(text)
                .map_err(|error| Invalid::new(text, format_args!("({error}); write the full path")))
        })
    }

    /// A file that will be written.
    pub fn output_file(&mut self, name: &str) -> Option<PathBuf> {
        let path = self.path(name)?;
        if path.is_dir() || self.text(name).is_some_and(|text| text.ends_with('/')) {
            self.complain(name, format_args!("{} is a directory; name a file in it", path.display()));
        }
        Some(path)
    }

    pub fn existing_file(&mut self, name: &str) -> Option<PathBuf> {
        self.path(name).filter(|path| self.exists(name, path, false))
    }

    pub fn existing_dir(&mut self, name: &str) -> Option<PathBuf> {
        self.path(name).filter(|path| self.exists(name, path, true))
    }

    fn exists(&mut self, name: &str, path: &Path, as_directory: bool) -> bool {
        let fault = match path.metadata() {
            Ok(found) if found.is_dir() == as_directory => return true,
            Ok(_) if as_directory => "is a file; name a directory".to_owned(),
            Ok(_) => "is a directory; name a file".to_owned(),
            Err(error) if file::is_missing(&error) => "does not exist; create it or correct the path".to_owned(),
            Err(error) => format!("cannot be read ({error}); check its permissions"),
        };
        self.complain(name, format_args!("{} {fault}", path.display()));
        false
    }

    /// The text of the file that `file_flag` names, or else the value of `flag`.
    pub fn token(&mut self, flag: &str, file_flag: &str) -> Option<Secret> {
        if !self.is_set(file_flag) {
            return self.text(flag).map(Secret::new);
        }
        let path = self.existing_file(file_flag)?;
        let fault = match file::read_text(&path).as_deref().map(str::trim) {
            Ok("") => "it is empty; put the token in it".to_owned(),
            Ok(text) if text.contains(['\n', '\r']) => "it has several lines; leave only the token in it".to_owned(),
            Ok(text) => return Some(Secret::new(text)),
            Err(error) => error.to_string(),
        };
        self.complain(file_flag, format_args!("cannot use {}: {fault}", path.display()));
        None
    }
}
