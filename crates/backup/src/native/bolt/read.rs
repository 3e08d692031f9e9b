use std::fs::File;
use std::os::unix::fs::FileExt;

use super::*;
use crate::Fault;

/// A real tree is a handful of levels deep.
const DEEPEST: usize = 32;
/// bbolt puts up to four values of any size in one page.
const LARGEST_PAGE: u64 = 256 << 20;
/// The machine's page size, on every machine that etcd runs on.
const PAGE_SIZES: [u64; 5] = [4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10];

/// Sees a key, its value, and where that lies in the file.
type Visit<'a> = dyn FnMut(&[u8], &[u8], u64) -> Result<(), Fault> + 'a;

pub struct Reader<'a> {
    file: &'a File,
    page_size: u64,
    pages: u64,
    root: u64,
}

fn broken() -> Fault {
    Fault::damaged("its pages do not fit together")
}

fn part(bytes: &[u8], at: usize, length: usize) -> Result<&[u8], Fault> {
    bytes.get(at..).and_then(|rest| rest.get(..length)).ok_or_else(broken)
}

fn number(bytes: &[u8], at: usize, width: usize) -> Result<u64, Fault> {
    Ok(part(bytes, at, width)?.iter().rev().fold(0, |sum, byte| (sum << 8) | u64::from(*byte)))
}

impl<'a> Reader<'a> {
    pub fn open(file: &'a File) -> Result<Self, Fault> {
        let metas = [0].into_iter().chain(PAGE_SIZES).filter_map(|at| Self::at_meta(file, at).ok());
        let (_, reader) = metas.max_by_key(|(transaction, _)| *transaction).ok_or_else(broken)?;
        if reader.pages.saturating_mul(reader.page_size) > file.metadata()?.len() {
            return Err(Fault::Truncated);
        }
        Ok(reader)
    }

    fn at_meta(file: &'a File, at: u64) -> Result<(u64, Self), Fault> {
        let mut meta = [0; META_BYTES + 8];
        file.read_exact_at(&mut meta, at + HEAD as u64)?;
        let page_size = number(&meta, 8, 4)?;
        let is_meta = meta.starts_with(&MAGIC)
            && number(&meta, 4, 4)? == VERSION
            && number(&meta, META_BYTES, 8)? == checksum(&meta[..META_BYTES])
            && PAGE_SIZES.contains(&page_size)
            && (at == 0 || at == page_size);
        let reader = Self { file, page_size, pages: number(&meta, 40, 8)?, root: number(&meta, 16, 8)? };
        if is_meta { Ok((number(&meta, 48, 8)?, reader)) } else { Err(broken()) }
    }

    /// In the order of the keys. A bucket that does not exist is empty.
    pub fn each(&self, bucket: &str, visit: &mut Visit<'_>) -> Result<(), Fault> {
        let mut budget = self.pages;
        let mut found = None;
        self.descend(self.root, 0, &mut budget, &mut |name, value, at| {
            if name == bucket.as_bytes() {
                found = Some((value.to_vec(), at));
            }
            Ok(())
        })?;
        let Some((value, at)) = found else { return Ok(()) };
        match number(&value, 0, 8)? {
            0 => self.walk(value.get(HEAD..).ok_or_else(broken)?, at + HEAD as u64, 0, &mut budget, visit),
            root => self.descend(root, 0, &mut budget, visit),
        }
    }

    /// No page is in a tree twice, so `budget` ends a walk in circles.
    fn descend(&self, id: u64, depth: usize, budget: &mut u64, visit: &mut Visit<'_>) -> Result<(), Fault> {
        if id >= self.pages || depth > DEEPEST {
            return Err(broken());
        }
        let (at, mut head) = (id * self.page_size, [0; HEAD]);
        self.file.read_exact_at(&mut head, at)?;
        let count = 1 + number(&head, 12, 4)?;
        *budget = budget.checked_sub(count).ok_or_else(broken)?;
        if number(&head, 0, 8)? != id || id + count > self.pages || count * self.page_size > LARGEST_PAGE {
            return Err(broken());
        }
        let mut page = vec![0; (count * self.page_size) as usize];
        self.file.read_exact_at(&mut page, at)?;
        self.walk(&page, at, depth, budget, visit)
    }

    fn walk(&self, page: &[u8], at: u64, depth: usize, budget: &mut u64, visit: &mut Visit<'_>) -> Result<(), Fault> {
        let (kind, mut unclaimed) = (number(page, 8, 2)?, page.len());
        for element in (1..=number(page, 10, 2)? as usize).map(|index| index * HEAD) {
            let field = |offset| number(page, element + offset, 4).map(|number| number as usize);
            match kind {
                BRANCH => self.descend(number(page, element + 8, 8)?, depth + 1, budget, visit)?,
                LEAF => {
                    let (key_at, key_length) = (element + field(4)?, field(8)?);
                    let (key, value_at) = (part(page, key_at, key_length)?, key_at + key_length);
                    let value = part(page, value_at, field(12)?)?;
                    // Elements that share their bytes would make a small file cost any amount of memory.
                    unclaimed = unclaimed.checked_sub(key.len() + value.len()).ok_or_else(broken)?;
                    visit(key, value, at + value_at as u64)?;
                }
                _ => return Err(broken()),
            }
        }
        Ok(())
    }
}
