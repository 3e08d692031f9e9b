//! `coracle man-pages`: a page for every command, for packagers.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;

pub fn run(root: Command, dir: &Path) -> Result<ExitCode> {
    let mut root = root.version(env!("CARGO_PKG_VERSION")).disable_help_subcommand(true);
    root.build();
    let written = std::fs::create_dir_all(dir).and_then(|()| write(&root, dir));
    written.with_context(|| format!("cannot write in {}", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}

fn write(command: &Command, dir: &Path) -> std::io::Result<()> {
    let source = concat!("Coracle ", env!("CARGO_PKG_VERSION"));
    clap_mangen::Man::new(command.clone()).source(source).manual("Coracle Manual").generate_to(dir)?;
    command.get_subcommands().filter(|inner| !inner.is_hide_set()).try_for_each(|inner| write(inner, dir))
}
