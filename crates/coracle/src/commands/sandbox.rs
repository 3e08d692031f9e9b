//! `coracle sandbox`: throwaway clusters on this machine.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use coracle_components::{Components, Minor, Offer, Program, Request};
use coracle_sandbox::{Host, Name, Plan, Report, Sandbox, StartOptions};

use crate::progress::FetchBars;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a cluster, and wait until it can run pods
    Up(Up),
    /// Print an admin kubeconfig that works from this machine
    Kubeconfig { name: Name },
    /// Run a command on a host
    Exec {
        #[command(flatten)]
        target: Target,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Import an image archive (tar, also gzip or zstd) on every host
    Load {
        name: Name,
        #[arg(value_name = "IMAGE.tar")]
        archive: PathBuf,
    },
    /// Stop coracle on a host, and leave its pods running
    Stop(Target),
    /// Start coracle on a host, booting the host if it is off
    Start(Start),
    /// Kill every process of a host, like a power cut
    Kill(Target),
    /// Silently drop all of a host's packets
    Cut(Target),
    /// Undo a cut
    Heal(Target),
    /// Give hosts other addresses, as a DHCP server might
    Move {
        name: Name,
        /// A host, and the last number of its new addresses
        #[arg(required = true, value_name = "HOST=NUMBER", value_parser = parse_move)]
        moves: Vec<(String, u8)>,
    },
    /// List sandboxes and their hosts
    List {
        #[arg(short, long, value_enum, default_value_t = Format::Table)]
        output: Format,
    },
    /// Print coracle's output on a host
    Logs(Target),
    /// Remove a sandbox and everything in it
    Down { name: Name },
    #[command(hide = true)]
    Init { directory: PathBuf, host: String },
    #[command(hide = true)]
    Router,
}

#[derive(clap::Args)]
struct Target {
    name: Name,
    /// server-1, server-2, …, agent-1, …
    host: String,
}

#[derive(clap::Args)]
struct Up {
    name: Name,
    /// How many servers
    #[arg(long, value_name = "N", default_value_t = 1)]
    servers: u8,
    /// How many agents
    #[arg(long, value_name = "N", default_value_t = 0)]
    agents: u8,
    /// One more argument for each `coracle server`
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    server_arg: Vec<String>,
    /// One more argument for each `coracle agent`
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    agent_arg: Vec<String>,
    /// Let hosts reach whatever this machine reaches
    #[arg(long)]
    internet: bool,
    /// Only boot the hosts; `start` runs coracle later
    #[arg(long)]
    no_start: bool,
}

#[derive(clap::Args)]
struct Start {
    #[command(flatten)]
    target: Target,
    /// Return once coracle is launched, without waiting until it is ready
    #[arg(long)]
    no_wait: bool,
    /// Set a variable for this run of coracle
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Replace the host's extra arguments, from now on
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.command {
        Command::Up(options) => up(options)?,
        Command::Kubeconfig { name } => print(Sandbox::open(&name)?.kubeconfig()?.as_bytes())?,
        Command::Exec { target, command } => {
            let (program, arguments) = command.split_first().context("no command was given")?;
            return target.with(|host| host.exec(program, arguments)).map(ExitCode::from);
        }
        Command::Load { name, archive } => Sandbox::open(&name)?.load(&archive, &say)?,
        Command::Stop(target) => target.with(|host| host.stop())?,
        Command::Start(options) => start(options)?,
        Command::Kill(target) => target.with(|host| host.kill())?,
        Command::Cut(target) => target.with(|host| host.set_cut(true))?,
        Command::Heal(target) => target.with(|host| host.set_cut(false))?,
        Command::Move { name, moves } => Sandbox::open(&name)?.renumber(&moves)?,
        Command::List { output } => list(output)?,
        Command::Logs(target) => print(target.with(|host| host.log())?)?,
        Command::Down { name } => {
            if !Sandbox::down(&name)? {
                say(&format!("There is no sandbox {name}, so nothing was removed."));
            }
        }
        Command::Init { directory, host } => coracle_sandbox::run_host(&directory, &host)?,
        Command::Router => coracle_sandbox::run_router()?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Target {
    fn with<T>(&self, action: impl FnOnce(Host<'_>) -> Result<T>) -> Result<T> {
        action(Sandbox::open(&self.name)?.host(&self.host)?)
    }
}

fn up(options: Up) -> Result<()> {
    let plan = Plan {
        name: options.name,
        servers: options.servers,
        agents: options.agents,
        server_arguments: options.server_arg,
        agent_arguments: options.agent_arg,
        internet: options.internet,
    };
    plan.check()?;
    let etcd = if plan.servers > 1 || asks_for_etcd(&plan.server_arguments) { Program::ETCD } else { &[] };
    let programs = find_programs([Program::SERVER, etcd].concat())?;
    let sandbox = Sandbox::create(&plan, |directory| export(&programs, directory))?;
    // A host cannot fetch it when the first chart comes. A cluster is of use without it.
    let helm = find_programs(vec![Program::Helm]);
    if let Err(error) = helm.and_then(|helm| sandbox.add_programs(|directory| export(&helm, directory))) {
        say(&format!("This sandbox cannot install a HelmChart: {error:#}"));
    }
    if let Err(error) = add_minors(&sandbox, &[&plan.server_arguments[..], &plan.agent_arguments].concat()) {
        return Err(sandbox.abandon(error));
    }
    let name = &plan.name;
    if options.no_start {
        say(&format!("The hosts are up. Run coracle with:\n  coracle sandbox start {name} server-1"));
        return Ok(());
    }
    if let Err(error) = sandbox.start_all(&say) {
        return Err(sandbox.abandon(error));
    }
    say(&format!(
        "\nThe cluster is ready. Next:\n  coracle sandbox kubeconfig {name} > {name}.yaml\n  \
         kubectl --kubeconfig {name}.yaml get nodes\n  coracle sandbox down {name}"
    ));
    Ok(())
}

fn start(options: Start) -> Result<()> {
    let sandbox = Sandbox::open(&options.target.name)?;
    let host = sandbox.host(&options.target.host)?;
    if asks_for_etcd(&options.arguments) {
        let programs = find_programs(Program::ETCD.to_vec())?;
        sandbox.add_programs(|directory| export(&programs, directory))?;
    }
    add_minors(&sandbox, &options.arguments)?;
    // A bare `--` clears the arguments, and clap does not report it.
    let replaces = std::env::args_os().any(|argument| argument == "--");
    host.start(&StartOptions { arguments: replaces.then_some(options.arguments), environment: options.env })?;
    if options.no_wait { Ok(()) } else { host.await_ready(&say) }
}

/// Gives the hosts the programs of each supported minor that `arguments` ask for, beside those of the newest.
fn add_minors(sandbox: &Sandbox, arguments: &[String]) -> Result<()> {
    let words: Vec<&str> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
    let asked =
        words.windows(2).filter(|pair| pair[0] == "--kubernetes-version").filter_map(|pair| pair[1].parse().ok());
    for minor in asked.filter(|minor| Minor::SUPPORTED.contains(minor) && *minor != Minor::NEWEST) {
        let programs = find_in(minor, Program::ALL.iter().copied().filter(|it| it.is_kubernetes()).collect())?;
        sandbox.add_programs(|directory| export(&programs, &directory.join(minor.folder())))?;
    }
    Ok(())
}

fn asks_for_etcd(arguments: &[String]) -> bool {
    arguments.iter().any(|argument| argument.starts_with("--cluster-init"))
}

fn find_programs(programs: Vec<Program>) -> Result<Components> {
    find_in(Minor::NEWEST, programs)
}

/// On the machine, since hosts have no way out.
fn find_in(minor: Minor, programs: Vec<Program>) -> Result<Components> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let source = variable("CORACLE_COMPONENTS_SOURCE").map(|source| source.to_string_lossy().parse()).transpose()?;
    let request = Request {
        programs,
        minor,
        components_dir: variable("CORACLE_COMPONENTS_DIR").map(PathBuf::from),
        source: source.unwrap_or_default(),
        ..Request::default()
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if minor != Minor::NEWEST {
        runtime.block_on(Offer::of(&request))?.check(minor)?;
    }
    Ok(runtime.block_on(coracle_components::resolve(&request, &FetchBars::new()))?)
}

fn export(programs: &Components, directory: &Path) -> Result<()> {
    Ok(programs.export(directory)?)
}

fn list(format: Format) -> Result<()> {
    let reports: Vec<Report> = Sandbox::all()?.iter().map(Sandbox::report).collect();
    let text = match format {
        Format::Json => serde_json::to_string_pretty(&reports)?,
        Format::Table if reports.is_empty() => "No sandboxes. Make one with `coracle sandbox up NAME`.".to_owned(),
        Format::Table => table(&reports),
    };
    print(format!("{text}\n").as_bytes())
}

fn table(reports: &[Report]) -> String {
    let width = reports.iter().map(|report| report.name.to_string().len()).fold("SANDBOX".len(), usize::max);
    let mut lines = vec![format!("{:width$}  {:10}  {:14}  STATE", "SANDBOX", "HOST", "ADDRESS")];
    for report in reports {
        lines.extend(report.hosts.iter().map(|host| {
            let cut = if host.cut { ", cut" } else { "" };
            format!("{:width$}  {:10}  {:14}  {}{cut}", report.name, host.name, host.address, host.state)
        }));
    }
    lines.join("\n")
}

fn parse_move(given: &str) -> Result<(String, u8), &'static str> {
    let parsed = given.split_once('=').and_then(|(host, number)| Some((host.to_owned(), number.parse().ok()?)));
    parsed.ok_or("expected a host and a number from 1 to 250, as in agent-1=50")
}

fn parse_variable(given: &str) -> Result<(String, String), &'static str> {
    let (name, value) = given.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(mut content: impl io::Read) -> Result<()> {
    match io::copy(&mut content, &mut io::stdout()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn say(line: &str) {
    // A closed standard error is no reason to leave a sandbox half made.
    let _ = writeln!(io::stderr(), "{line}");
}
