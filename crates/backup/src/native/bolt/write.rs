use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::*;

const PAGE: usize = 4096;
/// So many of etcd's keys, of 17 bytes each, fit in a page.
const CHILDREN: usize = 120;
const FREE_LIST_PAGE: u64 = 2;

type Pair = (Vec<u8>, Vec<u8>);

pub struct Writer<'a> {
    file: &'a File,
    next_page: u64,
    roots: BTreeMap<&'static str, u64>,
}

fn header(id: u64, kind: u64, elements: usize, further: usize) -> Vec<u8> {
    let (kind, elements, further) = (kind as u16, elements as u16, further as u32);
    [&id.to_le_bytes()[..], &kind.to_le_bytes(), &elements.to_le_bytes(), &further.to_le_bytes()].concat()
}

impl<'a> Writer<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, next_page: FREE_LIST_PAGE + 1, roots: BTreeMap::new() }
    }

    /// The keys must ascend.
    pub fn bucket(&mut self, name: &'static str, pairs: impl Iterator<Item = io::Result<Pair>>) -> io::Result<()> {
        let (mut level, mut waiting, mut size) = (Vec::new(), Vec::new(), HEAD);
        for pair in pairs {
            let pair = pair?;
            let more = HEAD + pair.0.len() + pair.1.len();
            if !waiting.is_empty() && size + more > size.next_multiple_of(PAGE) {
                level.push(self.leaf(&std::mem::take(&mut waiting), false)?);
                size = HEAD;
            }
            size += more;
            waiting.push(pair);
        }
        level.push(self.leaf(&waiting, false)?);
        while level.len() > 1 {
            // In equal shares, since bbolt cannot delete from a branch with one child.
            let (all, shares) = (level.len(), level.len().div_ceil(CHILDREN));
            let branches =
                (0..shares).map(|share| self.branch(&level[all * share / shares..all * (share + 1) / shares]));
            level = branches.collect::<io::Result<_>>()?;
        }
        self.roots.insert(name, level[0].1);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        let bucket = |root: u64| [root.to_le_bytes(), [0; 8]].concat();
        let buckets: Vec<Pair> =
            self.roots.iter().map(|(name, root)| (name.as_bytes().into(), bucket(*root))).collect();
        let (_, root) = self.leaf(&buckets, true)?;
        self.file.write_all_at(&header(FREE_LIST_PAGE, FREE_LIST, 0, 0), FREE_LIST_PAGE * PAGE as u64)?;
        for id in [0, 1] {
            let mut meta = [MAGIC, (VERSION as u32).to_le_bytes(), (PAGE as u32).to_le_bytes(), [0; 4]].concat();
            meta.extend([root, 0, FREE_LIST_PAGE, self.next_page, id].into_iter().flat_map(u64::to_le_bytes));
            meta.extend(checksum(&meta).to_le_bytes());
            self.file.write_all_at(&[header(id, META, 0, 0), meta].concat(), id * PAGE as u64)?;
        }
        self.file.sync_all()
    }

    /// Returns its first key and its page, as does [`branch`](Self::branch).
    fn leaf(&mut self, pairs: &[Pair], of_buckets: bool) -> io::Result<(Vec<u8>, u64)> {
        let (mut elements, mut data) = (Vec::new(), Vec::new());
        for (index, (key, value)) in pairs.iter().enumerate() {
            let offset = (pairs.len() - index) * HEAD + data.len();
            let fields = [usize::from(of_buckets), offset, key.len(), value.len()];
            elements.extend(fields.into_iter().flat_map(|field| (field as u32).to_le_bytes()));
            data.extend_from_slice(key);
            data.extend_from_slice(value);
        }
        Ok((pairs.first().map(|(key, _)| key.clone()).unwrap_or_default(), self.page(LEAF, elements, data)?))
    }

    fn branch(&mut self, children: &[(Vec<u8>, u64)]) -> io::Result<(Vec<u8>, u64)> {
        let (mut elements, mut data) = (Vec::new(), Vec::new());
        for (index, (key, page)) in children.iter().enumerate() {
            let offset = (children.len() - index) * HEAD + data.len();
            elements.extend([offset, key.len()].into_iter().flat_map(|field| (field as u32).to_le_bytes()));
            elements.extend(page.to_le_bytes());
            data.extend_from_slice(key);
        }
        Ok((children[0].0.clone(), self.page(BRANCH, elements, data)?))
    }

    fn page(&mut self, kind: u64, elements: Vec<u8>, data: Vec<u8>) -> io::Result<u64> {
        let (id, pages) = (self.next_page, (HEAD + elements.len() + data.len()).div_ceil(PAGE));
        let mut bytes = [header(id, kind, elements.len() / HEAD, pages - 1), elements, data].concat();
        bytes.resize(pages * PAGE, 0);
        self.file.write_all_at(&bytes, id * PAGE as u64)?;
        self.next_page += pages as u64;
        Ok(id)
    }
}
