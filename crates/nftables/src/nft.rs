//! Runs `nft`, for a bounded time.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};

use crate::{Error, TableId};

/// A hundred times what 50,000 elements take.
const TIME_LIMIT: Duration = Duration::from_secs(60);
const MAX_COMPLAINT: u64 = 1 << 10;
const MAX_OUTPUT: u64 = 64 << 20;

/// One transaction. The script is whole before nft starts: from a pipe, it would apply half if we were killed.
pub async fn apply(
    program: &Path,
    script: impl Display,
    spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
) -> Result<(), Error> {
    let input = file_with(script).map_err(cannot_run(program))?;
    run(program, &["-f", "-"], input.into(), spawn).await.map(drop)
}

pub async fn output(program: &Path, args: &[&str]) -> Result<String, Error> {
    run(program, args, Stdio::null(), Command::spawn).await
}

fn file_with(script: impl Display) -> io::Result<File> {
    let mut file = BufWriter::new(File::from(memfd_create("nft", MemfdFlags::CLOEXEC)?));
    write!(file, "{script}")?;
    let mut file = file.into_inner()?;
    file.rewind()?;
    Ok(file)
}

async fn run(
    program: &Path,
    args: &[&str],
    input: Stdio,
    spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
) -> Result<String, Error> {
    let mut command = Command::new(program);
    command.args(args).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = spawn(&mut command).map_err(cannot_run(program))?;
    let (output, complaint) = (head(child.stdout.take(), MAX_OUTPUT), head(child.stderr.take(), MAX_COMPLAINT));
    let ended = tokio::time::timeout(TIME_LIMIT, async { tokio::try_join!(output, complaint, child.wait()) }).await;
    let (output, complaint, status) = ended.map_err(|_| Error::TimedOut(TIME_LIMIT))?.map_err(cannot_run(program))?;
    if !status.success() {
        let lines: Vec<_> = complaint.lines().map(str::trim).filter(|line| !line.starts_with(['^', '~'])).collect();
        // In a user namespace nft cannot enlarge its socket's buffer.
        let fix = match complaint.contains("Message too long") {
            true => "; raise the machine's sysctls net.core.wmem_default and net.core.wmem_max",
            false => "",
        };
        return Err(Error::Refused(format!("{} ({status}){fix}", lines.join(" ").trim())));
    }
    if output.len() as u64 >= MAX_OUTPUT {
        return Err(Error::Refused("it printed more than 64 MiB".into()));
    }
    Ok(output)
}

/// Reads to the end, and keeps the start.
async fn head(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(limit).read_to_end(&mut bytes).await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

fn cannot_run(program: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::CannotRun { program: program.to_owned(), cause }
}

/// Any table, as `nft --json` prints it. Changes nothing.
pub async fn list_as_json(program: &Path, table: &TableId, with_elements: bool) -> Result<String, Error> {
    // nft joins its arguments and parses them as commands.
    if !table.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte)) {
        return Err(Error::Refused(format!("it cannot name the table {:?}", table.name)));
    }
    let args = ["--terse", "--json", "--numeric-protocol", "list", "table", table.family, &table.name];
    output(program, &args[usize::from(with_elements)..]).await
}
