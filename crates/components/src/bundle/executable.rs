//! What the ELF tables say of a build of Coracle.

use std::{fs::File, io};

use elf::{ElfStream, abi, endian::AnyEndian};

const PINS_SECTION: &str = ".coracle.pins";
const PINS_LENGTH: usize = include_bytes!("../../pins.toml").len();

/// Lets a build for another processor, which cannot be asked, show which programs it expects.
#[used]
// SAFETY: the section is ours alone, and holds only bytes.
#[unsafe(link_section = ".coracle.pins")]
static PINS: [u8; PINS_LENGTH] = *include_bytes!("../../pins.toml");

pub struct Executable {
    /// Without anything that was appended.
    pub length: u64,
    /// `None` for a processor that Coracle does not run on.
    pub arch: Option<&'static str>,
}

impl Executable {
    pub fn read(file: &File) -> io::Result<Self> {
        let elf = open(file)?;
        let header = &elf.ehdr;
        let table = |offset: u64, count: usize, size: u16| offset.saturating_add(count as u64 * u64::from(size));
        let tables = [
            header.e_ehsize.into(),
            table(header.e_phoff, elf.segments().len(), header.e_phentsize),
            table(header.e_shoff, elf.section_headers().len(), header.e_shentsize),
        ];
        let segments = elf.segments().iter().map(|segment| segment.p_offset.saturating_add(segment.p_filesz));
        let stored = elf.section_headers().iter().filter(|section| section.sh_type != abi::SHT_NOBITS);
        let sections = stored.map(|section| section.sh_offset.saturating_add(section.sh_size));
        let length = segments.chain(sections).chain(tables).max().unwrap_or_default();
        if length > file.metadata()?.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Self { length, arch: Self::arch_of(header.e_machine) })
    }

    /// Our name for an ELF header's machine.
    pub fn arch_of(machine: u16) -> Option<&'static str> {
        match machine {
            abi::EM_X86_64 => Some("amd64"),
            abi::EM_AARCH64 => Some("arm64"),
            _ => None,
        }
    }

    /// Whether `file` is a Coracle that reads bundles and expects the same programs as this one.
    pub fn has_our_pins(file: &File) -> io::Result<bool> {
        let mut elf = open(file)?;
        let Some(&section) = elf.section_header_by_name(PINS_SECTION).map_err(io::Error::other)? else {
            return Ok(false);
        };
        Ok(elf.section_data(&section).map_err(io::Error::other)?.0 == std::hint::black_box(&PINS))
    }
}

fn open(file: &File) -> io::Result<ElfStream<AnyEndian, &File>> {
    ElfStream::open_stream(file).map_err(io::Error::other)
}
