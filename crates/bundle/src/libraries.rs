//! Which libraries a program needs, read from its ELF tables so that it need not be able to run here.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use coracle_components::bundle::{Executable, Span};
use elf::{ElfStream, abi, dynamic::DynamicTable, endian::AnyEndian};

/// For the path of a `lib` folder in a data directory. conda-forge leaves over 255 bytes.
pub const LEAST_ROOM: u64 = 128;

/// For a program that uses only the loader: the oldest version that both processors have.
const ANY_GLIBC: &str = "2.17";

#[derive(Default)]
pub struct Linkage {
    pub arch: Option<&'static str>,
    /// The file name of its dynamic loader.
    pub loader: Option<String>,
    pub needed: Vec<String>,
    /// The latest version of glibc that it names.
    pub glibc: Option<String>,
    /// Where its own search path is written, with the unused bytes after it.
    pub library_path: Option<Span>,
}

impl Linkage {
    pub fn open(path: &Path) -> Result<Self> {
        let read = File::open(path).map_err(Into::into).and_then(|file| Self::read(&file));
        read.with_context(|| format!("cannot read {} as a compiled program", path.display()))
    }

    pub fn read(file: &File) -> Result<Self> {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(file)?;
        let mut linkage = Self { arch: Executable::arch_of(elf.ehdr.e_machine), ..Self::default() };
        if let Some(&section) = elf.section_header_by_name(".interp")? {
            linkage.loader = text_at(elf.section_data(&section)?.0, 0).rsplit('/').next().map(str::to_owned);
        }
        let Some(&section) = elf.section_header_by_name(".dynstr")? else { return Ok(linkage) };
        let strings = elf.section_data(&section)?.0.to_vec();
        // By name: in conda-forge's Go programs the unused first section claims to be this one.
        let Some(&table) = elf.section_header_by_name(".dynamic")? else { return Ok(linkage) };
        for entry in DynamicTable::new(elf.ehdr.endianness, elf.ehdr.class, elf.section_data(&table)?.0) {
            let at = entry.d_val();
            match entry.d_tag {
                abi::DT_NEEDED => linkage.needed.push(text_at(&strings, at)),
                abi::DT_RPATH | abi::DT_RUNPATH => {
                    linkage.library_path = Some(Span { offset: section.sh_offset + at, length: room_at(&strings, at) });
                }
                _ => {}
            }
        }
        let versions = strings.split(|&byte| byte == 0).filter_map(|text| text.strip_prefix(b"GLIBC_"));
        let versions = versions.map(|version| String::from_utf8_lossy(version).into_owned());
        linkage.glibc = versions.filter(|version| numbers(version).is_some()).map(Some).fold(None, later);
        if linkage.loader.is_some() && linkage.glibc.is_none() {
            linkage.glibc = Some(ANY_GLIBC.into());
        }
        Ok(linkage)
    }
}

fn text_at(strings: &[u8], at: u64) -> String {
    let rest = strings.get(at as usize..).unwrap_or_default();
    String::from_utf8_lossy(rest.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// The text and the zeros after it, but for the last one, which ends it.
fn room_at(strings: &[u8], at: u64) -> u64 {
    let rest = strings.get(at as usize..).unwrap_or_default();
    let text = rest.iter().take_while(|&&byte| byte != 0).count();
    (text + rest[text..].iter().take_while(|&&byte| byte == 0).count()).saturating_sub(1) as u64
}

fn numbers(version: &str) -> Option<Vec<u32>> {
    version.split('.').map(|part| part.parse().ok()).collect()
}

pub fn later(one: Option<String>, other: Option<String>) -> Option<String> {
    one.into_iter().chain(other).max_by_key(|version| numbers(version))
}

pub fn is_glibc(library: &str) -> bool {
    ["ld-linux", "libc.so", "libm.so", "libdl.so", "librt.so", "libpthread.so", "libresolv.so", "libutil.so"]
        .iter()
        .any(|start| library.starts_with(start))
}

pub fn system_dirs(root: &Path, arch: &str) -> Vec<PathBuf> {
    let own = format!("lib/{}-linux-gnu", if arch == "arm64" { "aarch64" } else { "x86_64" });
    ["usr", ""].iter().flat_map(|base| [own.as_str(), "lib64", "lib"].map(|dir| root.join(base).join(dir))).collect()
}

/// All that `program` loads, its loader too, by name. What `skip` accepts is left to the host.
pub fn closure(
    program: &Linkage,
    dirs: &[PathBuf],
    arch: &str,
    skip: fn(&str) -> bool,
) -> Result<BTreeMap<String, PathBuf>> {
    let mut found = BTreeMap::new();
    let mut pending: Vec<_> = program.needed.iter().chain(&program.loader).cloned().collect();
    while let Some(name) = pending.pop() {
        if skip(&name) || found.contains_key(&name) {
            continue;
        }
        let mut candidates = dirs.iter().map(|dir| dir.join(&name));
        let (path, library) = candidates
            .find_map(|path| Linkage::open(&path).ok().filter(|library| library.arch == Some(arch)).map(|l| (path, l)))
            .with_context(|| {
                format!("there is no {name} for {arch}; put it in a lib directory beside the program's")
            })?;
        pending.extend(library.needed);
        found.insert(name, path);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_libraries_are_those_that_the_loader_lists() {
        let shell = Linkage::open(Path::new("/bin/bash")).unwrap();
        let arch = shell.arch.unwrap();
        let found = closure(&shell, &system_dirs(Path::new("/"), arch), arch, |_| false).unwrap();
        let listed =
            String::from_utf8(std::process::Command::new("ldd").arg("/bin/bash").output().unwrap().stdout).unwrap();
        let listed = listed.lines().filter_map(|line| line.split_whitespace().next()?.rsplit('/').next());
        let mut listed: Vec<_> = listed.filter(|name| !name.starts_with("linux-vdso")).collect();
        listed.sort_unstable();
        assert_eq!(Vec::from_iter(found.keys()), listed);
        assert!(shell.glibc.as_ref().unwrap().starts_with("2."));
        assert!(closure(&shell, &[], arch, is_glibc).unwrap_err().to_string().contains("libtinfo"));
    }

    #[test]
    fn a_search_path_may_grow_into_its_padding_but_keeps_an_end() {
        assert_eq!([&b"\0/ab\0c\0"[..], b"\0/ab\0\0\0c\0", b""].map(|strings| room_at(strings, 1)), [3, 5, 0]);
    }

    #[test]
    fn versions_of_glibc_compare_as_numbers() {
        assert_eq!(later(Some("2.34".into()), Some("2.4".into())).unwrap(), "2.34");
    }
}
