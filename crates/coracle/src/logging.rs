//! What the long-running commands say, and where.

use std::fmt;
use std::io::IsTerminal;
use std::sync::Mutex;

use coracle_config::Logging;
use coracle_pki::clock;
use coracle_supervise::CappedLog;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

/// Logs to standard error.
pub fn init(debug: bool) {
    install(debug, true, None);
}

pub fn init_for_node(logging: &Logging) -> std::io::Result<()> {
    let file = logging.file.as_deref().map(CappedLog::open).transpose()?;
    install(logging.debug, file.is_none() || logging.also_to_stderr, file);
    Ok(())
}

fn install(debug: bool, to_stderr: bool, file: Option<CappedLog>) {
    // Libraries complain of each failed request; ours say it once, with the fix.
    let filter = match debug {
        true => Targets::new().with_target("coracle", Level::DEBUG).with_default(Level::INFO),
        false => Targets::new().with_target("coracle", Level::INFO).with_default(LevelFilter::OFF),
    };
    // A person needs no time on each line, and the journal adds its own.
    let dated = !std::io::stderr().is_terminal() && std::env::var_os("JOURNAL_STREAM").is_none();
    let stderr =
        tracing_subscriber::fmt::layer().with_ansi(false).event_format(Line { dated }).with_writer(std::io::stderr);
    let file = file.map(|file| {
        tracing_subscriber::fmt::layer()
            .with_ansi(false)
            .event_format(Line { dated: true })
            .with_writer(Mutex::new(file))
    });
    tracing_subscriber::registry()
        .with(filter)
        .with(to_stderr.then_some(stderr.log_internal_errors(false)))
        .with(file)
        .init();
}

struct Line {
    dated: bool,
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        if self.dated {
            let now = clock::now();
            write!(out, "{}.{:03}Z ", clock::format(now).trim_end_matches('Z'), now.millisecond())?;
        }
        out.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        })?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}
