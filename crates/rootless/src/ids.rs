//! The ids that `/etc/subuid` and `/etc/subgid` lend a user, and their places in the user namespace.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;

/// Images, and Coracle's own processes, use ids up to 65534.
pub(crate) const NEEDED: u64 = 65536;
/// The kernel takes a map of less than a page.
const MOST_RANGES: usize = 64;
/// The highest number is no id.
const END: u64 = u32::MAX as u64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub fn current() -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let name = name_of(uid).or_else(|| std::env::var("USER").ok()).unwrap_or_else(|| uid.to_string());
        Self { name, uid, gid }
    }
}

fn name_of(uid: u32) -> Option<String> {
    let (mut entry, mut text, mut found) =
        (MaybeUninit::<libc::passwd>::uninit(), vec![0; 1 << 16], std::ptr::null_mut());
    // SAFETY: every pointer is valid for the call, and `found` is either null or points at `entry`, whose name is a C
    // string in `text`.
    unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), text.as_mut_ptr(), text.len(), &mut found);
        found.as_ref().map(|entry| CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned())
    }
}

/// The machine's ids, in the order of those that they are inside, from 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Map(Vec<Range<u64>>);

impl Map {
    /// Of users, and of groups. A file that cannot be read lends nothing.
    pub fn both_of(user: &User) -> [Self; 2] {
        [("/etc/subuid", user.uid), ("/etc/subgid", user.gid)].map(|(path, own)| {
            Self::parse(&String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()), user, own)
        })
    }

    /// `own` becomes 0. The ranges follow in the file's order, so one that is added later moves no file's owner.
    pub fn parse(file: &str, user: &User, own: u32) -> Self {
        let (own, uid) = (u64::from(own)..u64::from(own) + 1, user.uid.to_string());
        let mut ranges = vec![own];
        let range_in = |line: &str| {
            let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
            let [first, count] = [first, count].map(|number| number.parse::<u32>().map(u64::from).ok());
            let range = first?..first? + count?;
            ((owner == user.name || owner == uid) && !range.is_empty() && range.end <= END).then_some(range)
        };
        for range in file.lines().filter_map(range_in) {
            // The kernel refuses a whole map for one id that is in it twice.
            let is_new = ranges.iter().all(|known| known.end <= range.start || range.end <= known.start);
            if is_new && ranges.len() < MOST_RANGES {
                ranges.push(range);
            }
        }
        Self(ranges)
    }

    /// Without the user's own.
    pub fn lent(&self) -> u64 {
        self.0.iter().skip(1).map(|range| range.end - range.start).sum()
    }

    /// The first id inside, the first outside, and their number.
    fn rows(&self) -> impl Iterator<Item = [u64; 3]> {
        self.0.iter().scan(0, |inside, range| {
            let row = [*inside, range.start, range.end - range.start];
            *inside += row[2];
            Some(row)
        })
    }

    /// `helper` is newuidmap or newgidmap.
    pub fn apply(&self, helper: &Path, process: Pid) -> Result<()> {
        let mut command = Command::new(helper);
        command.arg(process.as_raw_nonzero().to_string()).args(self.rows().flatten().map(|id| id.to_string()));
        let output = command.env_clear().stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}", helper.display()))?;
        ensure!(
            output.status.success(),
            "{} failed ({}); it must be setuid root, and be run with your primary group and without NoNewPrivileges",
            helper.display(),
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(file: &str) -> Vec<[u64; 3]> {
        Map::parse(file, &User { name: "ann".into(), uid: 1000, gid: 50 }, 1000).rows().collect()
    }

    #[test]
    fn a_users_ranges_follow_its_own_id_whether_it_is_named_or_numbered() {
        let file = "anna:1:9\n# ann:1:9\nann:100000:65536\r\n\nann:100000:65536\nann:999:2\nann:x:1\n1000:2000:10";
        assert_eq!(rows(file), [[0, 1000, 1], [1, 100_000, 65536], [65537, 2000, 10]]);
    }

    #[test]
    fn any_file_gives_a_map_that_the_kernel_would_take_of_ids_that_were_lent() {
        let (mut random, mut mapped) = (fastrand::Rng::with_seed(9), 0);
        for _ in 0..500 {
            let mut lent = Vec::new();
            let mut line = || {
                let owner = ["ann", "1000", "bob", "", "ann:1"][random.usize(..5)];
                let first = [0, END - 3000, u64::MAX - 3000][random.usize(..3)] + random.u64(..3000);
                let count = [0, 1, 1, 7, 900, END][random.usize(..6)];
                lent.extend(["ann", "1000"].contains(&owner).then_some([first, count]));
                format!("{owner}:{first}:{count}\n")
            };
            let file: String = (0..fastrand::Rng::with_seed(mapped).usize(..900)).map(|_| line()).collect();
            let map = rows(&file);
            assert!(map[0] == [0, 1000, 1] && map.len() <= MOST_RANGES, "{file}");
            for (place, &[inside, first, count]) in map.iter().enumerate().skip(1) {
                assert!(lent.contains(&[first, count]) && count > 0 && first + count <= END, "{file}");
                assert_eq!(inside, map[place - 1][0] + map[place - 1][2], "{file}");
                assert!(map[..place].iter().all(|&[_, other, size]| other + size <= first || first + count <= other));
            }
            let longer = rows(&format!("{file}ann:500000:10\n"));
            assert!(longer.starts_with(&map) && longer.len() == MOST_RANGES.min(map.len() + 1), "{file}");
            mapped += map.len() as u64;
        }
        assert!(mapped > 5000, "only {mapped} ranges were mapped");
    }
}
